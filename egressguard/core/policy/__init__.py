"""What a policy is, and the decision. Nothing here does I/O or reads a clock."""
