"""One small file a command: arguments, wiring, printing."""
