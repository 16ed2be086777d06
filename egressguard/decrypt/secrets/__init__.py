"""Credentials and the policy's secrets: reading them, searching for them and masking them."""
