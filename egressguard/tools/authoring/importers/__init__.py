"""Converting other tools' lists. Whatever cannot be converted stays refused, and is reported."""
