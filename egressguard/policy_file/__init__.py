"""Turning a YAML file into a Policy."""
