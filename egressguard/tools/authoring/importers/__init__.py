"""Converting other tools' lists. What cannot be carried over is left shut, and reported."""
