"""The decision log, the metrics and the admin address."""
