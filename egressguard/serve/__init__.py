"""`serve` and `egressguard.Guard`: the guard as a process, with its listeners, signals and workers."""

# Begins the one line from embedded.py that is not a message.
ANSWER = "egressguard-answer "
