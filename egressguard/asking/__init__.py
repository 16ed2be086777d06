"""Asking a person about a host that the policy does not list."""
