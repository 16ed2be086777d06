"""The wire: the listener, readers for what clients send, and the plain tunnel."""
