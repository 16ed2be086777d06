"""Sockets, buffers and tasks. Nothing here knows the policy, and nothing here connects."""
