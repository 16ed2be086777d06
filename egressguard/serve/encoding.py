"""Typed structs as lines of JSON, for what the guard's processes tell each other.

msgspec checks the types, and `json` handles the text. msgspec's own encoder refuses the lone surrogates that
stand for a file name which is not UTF-8, and such a name must not end a worker.
"""

import json

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True):
    """It is sent with the name of its class, so that a reader can tell the members of a union apart."""


def encode(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_plain_text)).encode() + b"\n"


def decode[T](line: bytes, kind: type[T]) -> T:
    """Raises ValueError if the line does not hold a value of that type."""
    return msgspec.convert(json.loads(line), kind)


def _plain_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return str(value)
