"""Writing a first policy."""
