"""The one place that turns a user's text file into text."""

import json


def encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. YAML and JSON share this rule."""
    return json.detect_encoding(data)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """The file's text, without its byte order mark. `errors` is as in `bytes.decode`."""
    return data.decode(encoding_of(data), errors)
