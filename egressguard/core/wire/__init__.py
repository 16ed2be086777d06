"""Readers and writers of wire formats. They do no I/O."""
