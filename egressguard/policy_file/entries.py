"""Reading one `allow` or `deny` entry."""

import re
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial

from egressguard.core.policy.hosts import read_host, read_port
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.paths import PathSet, read_path_pattern
from egressguard.core.policy.patterns import Pattern, Wildcard, read_network, read_pattern
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.rules import WEB_PORTS, DenyRule, Limit, Origin, Rule
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node, Pairs
from egressguard.policy_file.fields import Reader, one_of, read_boolean
from egressguard.policy_file.operations import OPERATION_KEYS, read_model_api, read_protocols
from egressguard.policy_file.packages import package_fields
from egressguard.policy_file.secrets import read_credentials
from egressguard.policy_file.units import read_size

_ALLOW_KEYS = (
    *("host", "ports", "protocol", "addresses", "expires", "note", "override", "ask"),
    *("methods", "paths", "websocket", "inspect", "credential", "upload_limit", "rate_limit"),
    *OPERATION_KEYS,
)
_FILES_KEYS = ("host", "ports", "addresses", "credential")
_DENY_KEYS = ("host", "ports", "methods", "paths", "note")
_WINDOWS = {"minute": 60, "hour": 3600, "day": 86400}
_METHOD = re.compile(r"[A-Za-z_-]{1,32}")


def read_entry(reader: Reader, node: Node, origin: Origin) -> list[Rule]:
    """An entry's own rule, and one for each host under its `packages.files`."""
    rule = read_allow(reader, node, origin)
    if not (rule and (registries := package_rules(rule.protocols))):
        return [rule] if rule else []
    packages = registries[0]
    listed = package_fields(reader, _fields(reader, node, "an allow entry", _ALLOW_KEYS)["packages"]).get(
        "files"
    )
    hosts = [each for item in reader.items(listed) if (each := _read_files_host(reader, item, origin))]
    same = [each for each in hosts if each.pattern == rule.pattern and each.ports <= rule.ports]
    if any(each.credentials or each.addresses for each in same):
        message = "`files` gives the entry's own host a `credential` or `addresses`"
        reader.complain(node, message, "Move that key to the entry itself")
    hosts = [each for each in hosts if each not in same]
    if not hosts:
        return [rule]
    try:
        index_at = read_host(rule.label), 443 if 443 in rule.ports else min(rule.ports)
    except BadValue:
        reader.complain(node, "`files` on a wildcard or a range has no one index to ask", "Name the one host")
        return []
    named = replace(packages, files=tuple(sorted({each.label for each in hosts})))
    own = replace(rule, protocols=tuple(named if each is packages else each for each in rule.protocols))
    downloads = replace(rule, protocols=(replace(packages, index_at=index_at),))
    return [own] + [
        replace(
            downloads,
            pattern=each.pattern,
            ports=each.ports,
            addresses=each.addresses,
            credentials=each.credentials,
        )
        for each in hosts
    ]


def _read_files_host(reader: Reader, node: Node, origin: Origin) -> Rule | None:
    before = reader.complaints
    if not isinstance(node.value, str):
        _fields(reader, node, "a host under `files`", _FILES_KEYS)
    return read_allow(reader, node, origin) if reader.complaints == before else None


def read_allow(reader: Reader, node: Node, origin: Origin) -> Rule | None:
    if isinstance(node.value, str):
        raw_tcp = node.value.lower().startswith("tcp://")
        if (target := reader.value(node, lambda text: read_pattern(text[6:] if raw_tcp else text))) is None:
            return None
        listed = frozenset({target[1]}) if target[1] else WEB_PORTS
        return Rule(target[0], reader.place(node), origin, listed, raw_tcp=raw_tcp)

    fields = _fields(reader, node, "an allow entry", _ALLOW_KEYS)
    pattern, ports = _target(reader, fields)
    addresses = reader.some(fields, "addresses", read_network)
    methods, paths = _methods_and_paths(reader, fields)
    rule = Rule(
        pattern or Wildcard(),
        reader.place(node),
        origin,
        ports or WEB_PORTS,
        raw_tcp=reader.value(fields.get("protocol"), one_of("protocol", "tcp", "http")) == "tcp",
        addresses=None if addresses is None else tuple(addresses),
        expires=reader.value(fields.get("expires"), read_time),
        methods=methods,
        paths=paths,
        ask=bool(reader.value(fields.get("ask"), read_boolean)),
        websocket=bool(reader.value(fields.get("websocket"), read_boolean)),
        inspect=bool(reader.value(fields.get("inspect"), read_boolean)),
        credentials=read_credentials(reader, fields["credential"]) if "credential" in fields else (),
        upload_limit=reader.value(fields.get("upload_limit"), read_upload_limit),
        rate_limit=reader.value(fields.get("rate_limit"), read_rate_limit),
        override=bool(reader.value(fields.get("override"), read_boolean)),
        note=reader.value(fields.get("note"), str),
        protocols=read_protocols(reader, fields),
        model_api=read_model_api(reader, fields.get("model_api")),
    )
    if pattern is None:
        return None
    _check_keys_fit(reader, node, rule, fields)
    return rule


def _check_keys_fit(reader: Reader, node: Node, rule: Rule, fields: dict[str, Node]) -> None:
    pattern = rule.pattern
    if rule.raw_tcp and rule.decrypts:
        fix = "Remove `protocol`, or remove `methods`, `paths`, `credential`, `inspect` and the like"
        reader.complain(node, "`protocol: tcp` cannot be combined with a key that needs decryption", fix)
    if rule.credentials and (
        isinstance(pattern, Wildcard) or (not isinstance(pattern, str) and pattern.num_addresses > 1)
    ):
        message = "`credential` on a wildcard or a range would send the secret to any host under it"
        reader.complain(node, message, "Name the one host")
    if rule.addresses is not None and not isinstance(pattern, str):
        reader.complain(node, "`addresses` applies to names, and this entry is an address", "Remove it")
    if rule.override and rule.origin is Origin.MAY_GRANT:
        reader.complain(node, "`override` in `may_grant` would let a token loosen a restriction", "Remove it")
    if rule.ask and not rule.limits_requests:
        message = "`ask` holds the requests that an entry would refuse, and this entry refuses none"
        reader.complain(node, message, "Say what passes without a question, as in `methods: [GET, HEAD]`")
    if "websocket" in fields and not rule.websocket and not rule.decrypts:
        reader.complain(
            node, "`websocket: false` cannot be enforced without decryption", "Add `inspect: true`"
        )


def read_deny(reader: Reader, node: Node) -> DenyRule | None:
    fields = (
        {"host": node} if isinstance(node.value, str) else _fields(reader, node, "a deny entry", _DENY_KEYS)
    )
    # Denying https://host/ must not leave http://host/ open.
    pattern, ports = _target(reader, fields, port_of_scheme=False)
    note = reader.value(fields.get("note"), str)
    methods, paths = _methods_and_paths(reader, fields)
    return None if pattern is None else DenyRule(pattern, reader.place(node), ports, note, methods, paths)


def _methods_and_paths(
    reader: Reader, fields: dict[str, Node]
) -> tuple[frozenset[str] | None, PathSet | None]:
    methods = reader.some(fields, "methods", _read_method)
    paths = reader.some(fields, "paths", read_path_pattern)
    return None if methods is None else frozenset(methods), None if paths is None else PathSet(paths)


def _fields(reader: Reader, node: Node, what: str, known: Collection[str]) -> dict[str, Node]:
    if isinstance(node.value, Pairs) and len(node.value) == 1:
        key = node.value[0][0].value
        if isinstance(key, str) and ("." in key or ":" in key):
            fix = "Write host:port with no space, quote an IPv6 address, or start the entry with `host:`"
            reader.complain(node, f"{quoted(key)} is followed by a colon, so YAML reads it as a key", fix)
            return {}
    before = reader.complaints
    fields = reader.mapping(node, what, known)
    if "host" not in fields and reader.complaints == before:
        reader.complain(node, f"{what} has no `host`", "Add one")
    return fields


def _target(
    reader: Reader, fields: dict[str, Node], *, port_of_scheme: bool = True
) -> tuple[Pattern | None, frozenset[int] | None]:
    pattern, port = reader.value(
        fields.get("host"), partial(read_pattern, port_of_scheme=port_of_scheme)
    ) or (None, None)
    ports = reader.some(fields, "ports", read_port)
    if port and ports and ports != [port]:
        reader.complain(fields["ports"], "`host` already names a port", "Give ports in one place only")
    return pattern, frozenset([port] if port else ports or ()) or None


def read_time(text: str) -> float:
    """RFC 3339. A bare date is the start of that day in UTC."""
    fix = "Write it like 2027-01-31T12:00:00Z"
    try:
        if len(text) == len("2027-01-31"):
            return datetime.combine(date.fromisoformat(text), datetime.min.time(), UTC).timestamp()
        moment = datetime.fromisoformat(text.upper())
        if moment.tzinfo is not None:
            return moment.astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise BadValue(f"{quoted(text)} is not a date and time", fix) from None
    raise BadValue(f"{quoted(text)} has no time zone", fix)


def _read_method(text: str) -> str:
    if not _METHOD.fullmatch(text) or text.upper() == "CONNECT":
        raise BadValue(f"{quoted(text)} is not a method that can be listed", "Write a list like [GET, HEAD]")
    return text.upper()


def read_upload_limit(text: str) -> Limit:
    size, seconds = _split_window(text, "5MB/hour")
    return Limit(read_size(size), seconds)


def read_rate_limit(text: str) -> Limit:
    count, seconds = _split_window(text, "600/minute")
    if not re.fullmatch("[1-9][0-9]{0,11}", count):
        raise BadValue(f"{quoted(count)} is not a number of requests, from 1 up", "Write it like 600/minute")
    return Limit(int(count), seconds)


def _split_window(text: str, example: str) -> tuple[str, int]:
    amount, _, window = text.partition("/")
    if window.strip().lower() not in _WINDOWS:
        raise BadValue(
            f"{quoted(text)} has no window", f"End it with /minute, /hour or /day, as in {example}"
        )
    return amount.strip(), _WINDOWS[window.strip().lower()]
