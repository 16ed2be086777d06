"""Values as policy text. Whatever they hold, they stay one value on one line."""

import json
import re
from datetime import UTC, datetime

from egressguard.core.policy.patterns import Pattern, show
from egressguard.core.policy.text import printable

type Fields = dict[str, object]

_PLAIN = re.compile(r"(?!(?i:null)$)[\w/][\w./-]*(?::[\w.-]+)*", re.ASCII)


def value_text(value: object) -> str:
    """Flow-style YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {value_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(value_text, value)) + "]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else json.dumps(printable(value), ensure_ascii=False)
    return json.dumps(value)


def shortest(fields: Fields) -> object:
    """An entry that has only a host is written as that host."""
    return fields["host"] if len(fields) == 1 else fields


def entry_text(fields: Fields) -> str:
    return value_text(shortest(fields))


def target_fields(pattern: Pattern, port: int | None = None) -> Fields:
    host = show(pattern)
    if port is None:
        return {"host": host}
    return {"host": host, "ports": [port]} if ":" in host or "/" in host else {"host": f"{host}:{port}"}


def time_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")
