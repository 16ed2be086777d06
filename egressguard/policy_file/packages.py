"""Reading an entry's `packages` key."""

import re
from datetime import UTC, date, datetime, time
from functools import partial

from egressguard.core.policy.ecosystems import ECOSYSTEMS, Ecosystem
from egressguard.core.policy.packages import PackageRule
from egressguard.core.policy.paths import PathSet, read_path_pattern, readings
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node
from egressguard.policy_file.fields import Reader, one_of
from egressguard.policy_file.units import read_duration

_KEYS = ("kind", "path", "min_age", "as_of", "except", "deny", "files", "downloads")
_NAME = re.compile(r"(?:@[\w*~.-]+/)?[\w*~.-]+", re.ASCII)
_LONGEST_AGE = 100 * 365 * 86400


def package_fields(reader: Reader, node: Node) -> dict[str, Node]:
    return reader.mapping(node, "`packages`", _KEYS)


def read_packages(reader: Reader, node: Node) -> PackageRule | None:
    """The hosts under `files` are entries of their own, so they are read with the entries."""
    before = reader.complaints
    fields = package_fields(reader, node)
    if not (kind := reader.value(fields.get("kind"), one_of("kind of registry", *ECOSYSTEMS))):
        if reader.complaints == before:
            reader.complain(node, "`packages` has no `kind`", f"Add one of {', '.join(ECOSYSTEMS)}")
        return None
    for host in reader.items(fields.get("files")):
        if isinstance(host.value, str) and host.value.lower().startswith("tcp://"):
            reader.complain(host, "a host under `files` serves downloads over HTTP", "Remove tcp://")
    ecosystem = ECOSYSTEMS[kind]
    path = reader.value(fields.get("path"), _read_path)
    downloads = reader.some(fields, "downloads", read_path_pattern)
    return PackageRule(
        ecosystem,
        ecosystem.usual_index if path is None else path,
        reader.value(fields.get("min_age"), read_min_age) or None,
        reader.value(fields.get("as_of"), _read_as_of),
        tuple(sorted(set(reader.values(fields.get("except"), partial(_read_name, ecosystem))))),
        tuple(sorted(set(reader.values(fields.get("deny"), partial(_read_denied, ecosystem))))),
        downloads=None if downloads is None else PathSet(downloads),
    )


def read_min_age(text: str) -> float:
    if (seconds := read_duration(text)) > _LONGEST_AGE:
        raise BadValue(f"{quoted(text)} is longer than any registry has existed", "Write it like 7d")
    return seconds


def split_version(text: str) -> tuple[str, str | None]:
    """NAME==VERSION, or NAME@VERSION as npm and cargo write it."""
    name, *version = re.split(r"\s*==\s*|(?<=.)@", text, maxsplit=1)
    return name, version[0] if version else None


def _read_path(text: str) -> str:
    path = text.rstrip("/")
    if "*" in path or "?" in path or "%" in path or readings(path or text) != {path or "/"}:
        # The value is left out because the URL of a mirror may hold a token.
        raise BadValue("`path` is not one plain path", "Write what follows the host in the index's URL")
    return path


def _read_as_of(text: str) -> float:
    """A bare date takes in the whole of that day, in UTC."""
    try:
        if len(text) == len("2027-01-31"):
            return datetime.combine(date.fromisoformat(text), time(23, 59, 59, 999_000), UTC).timestamp()
        if (moment := datetime.fromisoformat(text.upper())).tzinfo:
            return moment.astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    raise BadValue(f"{quoted(text)} is not a date", "Write it like 2027-01-31 or 2027-01-31T12:00:00Z")


def _read_name(ecosystem: Ecosystem, text: str) -> str:
    if not _NAME.fullmatch(text) or ("/" in text and ecosystem.kind != "npm"):
        fix = 'Write it like acme-tools, "acme-*" or, for npm, "@acme/*". Only `deny` takes ==VERSION'
        raise BadValue(f"{quoted(text)} is not the name of a package", fix)
    return ecosystem.plain_name(text)


def _read_denied(ecosystem: Ecosystem, text: str) -> tuple[str, str]:
    name, version = split_version(text)
    plain = "" if version is None else ecosystem.plain_version(version)
    if plain is None:
        raise BadValue(
            f"{quoted(text)} does not name one version", "Write it like NAME==1.2.3, with no range"
        )
    return _read_name(ecosystem, name), plain
