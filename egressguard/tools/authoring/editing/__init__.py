"""Changing a policy file on the operator's word, and leaving the rest of it as it was."""
