"""Making untrusted text safe to show."""

# Stands in a message for text that may be a secret.
MASKED = "'***'"
# Ends a quotation that was cut short.
SHORTENED = "...'"


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide: controls, direction overrides, odd spaces."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str, limit: int = 80) -> str:
    """Someone's text, shortened and set off for use in a message."""
    return "'" + printable(text[:limit]) + (SHORTENED if len(text) > limit else "'")
