"""Carrying connections: the listener, the ways in, the tunnel, and HTTP in both its versions."""
