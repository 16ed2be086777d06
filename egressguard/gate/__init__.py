"""The only place that says yes, and the only place that dials."""
