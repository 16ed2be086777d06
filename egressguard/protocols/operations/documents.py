"""JSON that every parser reads in the same way."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any

import orjson

from egressguard.policy.text import quoted
from egressguard.protocols.operations.reader import Head, Unreadable

# Parsed JSON can take thirty times the memory of its text, so the number of values is bounded too.
_MOST_VALUES = 1_000_000
_NOT_ALPHANUMERIC = re.compile(r"\0.*|[^a-z0-9]", re.DOTALL)


def read_json(data: bytes | bytearray) -> Any:
    if len(data) > 2 * _MOST_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise Unreadable(f"the body has more than {_MOST_VALUES:,} commas and brackets")
    # orjson is twice as fast, but silently keeps the last of two equal keys. That loses a colon, which shows
    # when the document is written out again, unless an escaped colon (\u003a) makes up for it.
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        document = orjson.loads(data)
        if b"u003" not in data and orjson.dumps(document).count(b":") == data.count(b":"):
            return document
        del document
    try:
        return json.loads(data.decode(), object_pairs_hook=_object, parse_constant=_constant)
    except ValueError:
        raise Unreadable("the body is not JSON in UTF-8") from None


def read_json_body(head: Head, body: bytearray) -> Any:
    """Under another type, a server could find form fields inside a JSON string."""
    if head.media_type() != "application/json":
        raise Unreadable("the Content-Type is not application/json in UTF-8")
    return read_json(body)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise Unreadable(f"the JSON key {quoted(repeated)} is repeated")
    return members


def _constant(name: str) -> None:
    raise ValueError(name)


def folded(key: str) -> str:
    """What is left of a key in the most lenient parser.

    Go's ignores letter case, protobuf's takes fileData for file_data, and one in C may stop at a NUL.
    """
    bare = key.replace("_", "")
    if bare.isascii() and bare.isalnum():
        return bare.lower()
    return _NOT_ALPHANUMERIC.sub("", key.upper().casefold())


def only_keys(value: Any, known: Collection[str], what: str) -> dict[str, Any]:
    """An object whose keys are all known, in their exact spelling."""
    if not isinstance(value, dict):
        raise Unreadable(f"{what} is not a JSON object")
    for key in value:
        if key not in known:
            raise Unreadable(f"{what} has the unknown key {quoted(key)}")
    return value
