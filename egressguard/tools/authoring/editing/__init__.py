"""Editing a policy file as the operator asks, and leaving the rest of it as it was."""
