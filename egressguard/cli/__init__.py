"""The command line. Each command has a file that reads its arguments and prints its result."""
