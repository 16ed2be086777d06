"""JSON that every parser reads in the same way."""

import json
import re
from collections.abc import Callable, Collection
from itertools import zip_longest
from typing import Any

from egressguard.core.policy.text import quoted
from egressguard.decrypt.checkpoints import checkpoint, with_checkpoints
from egressguard.decrypt.operations.reader import LONGEST_NAME, Head, Unreadable

# Parsed JSON can take forty times the memory of its text, so the number of values is bounded too.
_MOST_VALUES = 1_000_000
_COUNTED_AT_ONCE = 64 * 1024
_NOT_ALPHANUMERIC = re.compile(r"\0.*|[^a-z0-9]", re.DOTALL)

type Pairs = list[tuple[str, Any]]


def read_json(data: bytes | bytearray) -> Any:
    try:
        return parse_json(data, _object, _constant)
    except ValueError:
        raise Unreadable("the body is not JSON in UTF-8") from None


def parse_json(
    data: bytes | bytearray, make_object: Callable[[Pairs], Any], make_constant: Callable[[str], Any]
) -> Any:
    """Raises ValueError if it is not JSON, and Unreadable if it is too large."""
    if len(data) > 2 * _MOST_VALUES and _count_values(data) > _MOST_VALUES:
        raise Unreadable(f"the body has more than {_MOST_VALUES:,} values")
    return json.loads(
        data.decode(),
        object_pairs_hook=_after_checkpoint(make_object),
        parse_int=_after_checkpoint(int),
        parse_float=_after_checkpoint(float),
        parse_constant=make_constant,
    )


def _after_checkpoint[T](make: Callable[[T], Any]) -> Callable[[T], Any]:
    def hook(argument: T) -> Any:
        checkpoint()
        return make(argument)

    return hook


def _count_values(data: bytes | bytearray) -> int:
    """The commas and opening brackets outside strings."""
    count, in_string, backslash = 0, 0, b""
    for start in with_checkpoints(range(0, len(data), _COUNTED_AT_ONCE)):
        piece = (backslash + data[start : start + _COUNTED_AT_ONCE]).replace(b"\\\\", b"")
        backslash = b"\\" if piece.endswith(b"\\") else b""
        # Without the escaped quotation marks, the parts are in turn outside and inside a string.
        parts = piece.replace(b'\\"', b"").split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, b",[{"))
        in_string = (in_string + len(parts) - 1) % 2
    return count


def read_json_body(head: Head, body: bytearray) -> Any:
    """Under another type, a server could find form fields inside a JSON string."""
    if head.media_type() != "application/json":
        raise Unreadable("the Content-Type is not application/json in UTF-8")
    return read_json(body)


def _object(pairs: Pairs) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        # A dictionary keeps its keys in the order of their first use, so a repeat is out of step.
        both = with_checkpoints(zip_longest(pairs, members))
        repeated = next(key for (key, _), expected in both if key != expected)
        raise Unreadable(f"the JSON key {quoted(repeated)} is repeated")
    return members


def _constant(name: str) -> None:
    raise ValueError(name)


def folded(key: str) -> str:
    """What is left of a key in the most lenient parser.

    Go's ignores letter case, protobuf's takes fileData for file_data, and one in C may stop at a NUL.
    """
    checkpoint()
    if len(key) > LONGEST_NAME:
        raise Unreadable(f"the key {quoted(key)} has more than {LONGEST_NAME:,} characters")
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
