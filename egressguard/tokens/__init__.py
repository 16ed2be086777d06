"""Signed tokens, which give each of a client's sandboxes a name and hosts of its own."""
