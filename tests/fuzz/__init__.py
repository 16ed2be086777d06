"""Fuzzing the readers of untrusted bytes. `make fuzz` runs it; the tests replay seeds and findings."""
