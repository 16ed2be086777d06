"""Writing, reading and verifying the decision log, and counting its records as metrics."""
