"""The guard's settings. Each is declared once, in `Settings`.

From that come `serve`'s flag (--log-budget), its variable (EGRESSGUARD_LOG_BUDGET) and the addon's option
(egressguard_log_budget).
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, get_type_hints
from urllib.parse import unquote_to_bytes

from egressguard.config.limits import read_limits
from egressguard.config.places import default_log, default_state
from egressguard.core.policy.hosts import (
    Endpoint,
    Host,
    read_authority,
    read_host,
    read_port,
    split_authority,
)
from egressguard.core.policy.patterns import Pattern, read_pattern
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.core.settings import Limits, Parent, Upstream
from egressguard.policy_file.flags import PRESET
from egressguard.policy_file.loading import read_preset
from egressguard.policy_file.schema import Flags
from egressguard.policy_file.units import read_size

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MOST_WORKERS = 256
_OF_A_RUN = ("profile_rules", "login_owners", "unasked")


class StartError(Exception):
    """The guard cannot start. The message says why and what to do."""


@dataclass(frozen=True, slots=True)
class StoreUrl:
    """A Valkey or Redis server. It is shown without its login and options, which may hold a password."""

    url: str = field(repr=False)

    def __str__(self) -> str:
        scheme, _, rest = self.url.partition("://")
        return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def read_endpoint(text: str) -> Endpoint:
    """`ADDRESS:PORT` to listen on. A bare port means loopback, and port 0 any free one."""
    host, port = split_authority(text) if ":" in text else ("", text)
    address = IPv4Address("127.0.0.1") if host.lower() in ("", "localhost") else read_host(host)
    if isinstance(address, str) or port is None:
        raise BadValue(
            f"{quoted(text)} is not an address and a port", "Write it like 127.0.0.1:3128 or [::1]:3128"
        )
    return address, 0 if port == "0" else read_port(port)


def read_admin(text: str) -> Endpoint | None:
    return None if text.lower() == "off" else read_endpoint(text)


def read_dns_server(text: str) -> Endpoint:
    bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    host, port = (read_host(text), None) if bare_ipv6 else read_authority(text)
    if isinstance(host, str):
        raise BadValue(f"{quoted(text)} is not the address of a DNS server", "Write it like 192.0.2.53:53")
    return host, port or 53


def read_log_path(text: str) -> Path | None:
    if _URL.match(text):
        raise BadValue("the log cannot be a URL", "Give a file, or - and pipe the output to your log shipper")
    return None if text == "-" else Path(text).expanduser().absolute() if text else default_log()


def read_log_budget(text: str) -> int | None:
    return None if text.lower() == "none" else read_size(text)


def read_log_rotate(text: str) -> int:
    size = read_size(text)
    if size < 10_000:
        raise BadValue(f"{quoted(text)} is too small for a log file", "Give at least 10KB")
    return size


def read_parent(text: str) -> Parent:
    """Reads the parent proxy's URL. No message repeats the URL, because it may hold a password."""
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() != "http":
        raise BadValue(
            "the upstream proxy's URL does not start with http://", "Only HTTP parents are supported"
        )
    userinfo, _, location = (rest if separator else text).removesuffix("/").rpartition("@")
    try:
        host, port = read_authority(location)
    except BadValue:
        fix = "Write it like http://user:password@proxy.example.com:3128"
        raise BadValue("the upstream proxy's URL has no valid host and port", fix) from None
    login = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
    return Parent(host, port or 80, login if userinfo else None)


def read_direct(text: str) -> Pattern:
    pattern, port = read_pattern(text, port_of_scheme=False)
    if port is not None:
        raise BadValue(
            f"{quoted(text)} has a port", "Give a host, a wildcard or a range; it covers every port"
        )
    return pattern


def read_run_name(text: str) -> str:
    if not _RUN_NAME.fullmatch(text):
        raise BadValue(f"{quoted(text)} cannot name a run", "Use up to 64 letters, digits, dots and hyphens")
    return text


def read_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def read_store(text: str) -> Path | StoreUrl:
    """Reads where budgets are stored. No message repeats a URL, because it may hold a password."""
    scheme, separator, rest = text.partition("://")
    if not separator and not re.fullmatch(r"[^/]*:[0-9]+(/[0-9]+)?", text):
        return read_path(text)
    fix = "Write it like redis://:PASSWORD@store.example.com:6379/0, with the password percent-encoded"
    if not (known := re.fullmatch("(?:redis|valkey)(s?)", scheme.lower())):
        raise BadValue("this is neither a file nor a redis:// or rediss:// URL", fix)
    # The client would read a database that is not a number as 0, and part of a password as the host.
    if not re.fullmatch(r"([^/?#]*@)?[^/?#@]+(/[0-9]*)?(\?[^#@]*)?", rest):
        raise BadValue("the URL's host or database cannot be read", fix)
    return StoreUrl(f"redis{known[1]}://{rest}")


def read_workers(text: str) -> int:
    if text.lower() == "auto":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_WORKERS)
    if not (re.fullmatch("[0-9]{1,3}", text) and int(text) <= _MOST_WORKERS):
        fix = f"Give a number up to {_MOST_WORKERS}, or auto for one for each core"
        raise BadValue(f"--workers: {quoted(text)} is not a number of workers", fix)
    return int(text)


def read_state(text: str) -> Path:
    return read_path(text) if text else default_state()


@dataclass(frozen=True, slots=True)
class Setting:
    """How a setting is written and read. A setting without `read` is an on-off switch."""

    meaning: str
    metavar: str = ""
    read: Callable[[str], Any] | None = None
    # The default as a user would write it. It is read like any other value.
    default: str | None = None
    repeatable: bool = False


def _value(metavar: str, read: Callable[[str], Any], meaning: str, default: str | None = None) -> Setting:
    return Setting(meaning, metavar, read, default)


def _values(metavar: str, read: Callable[[str], Any], meaning: str) -> Setting:
    return Setting(f"{meaning} Repeatable.", metavar, read, repeatable=True)


@dataclass(frozen=True)
class Settings:
    """Made by `read_settings`."""

    policy: Annotated[Path | None, _value("FILE", read_path, "The policy file.")]
    policy_shown_as: Annotated[
        str | None,
        _value("PATH", str, "The policy's path outside a container, for the commands that we print."),
    ]
    allow: Annotated[tuple[str, ...], _values("HOST", str, "Allow a host beside the policy's.")]
    preset: Annotated[
        tuple[str, ...], _values("NAME", read_preset, "Allow a preset's hosts, unless the policy lists them.")
    ]
    report: Annotated[bool, Setting("Let unlisted public hosts through, and log them as would_deny.")]
    ask: Annotated[
        bool, Setting("Hold an unlisted host, or what `ask: true` covers, until a person answers.")
    ]
    ask_command: Annotated[
        str | None,
        _value("CMD", str, "Ask by running this, with the question on standard input. Exit 0 is yes, 1 no."),
    ]
    admin: Annotated[
        Endpoint | None,
        _value(
            "ADDRESS",
            read_admin,
            "HOST:PORT for /metrics, /healthz and the review page, or off.",
            "127.0.0.1:9750",
        ),
    ]
    admin_host: Annotated[
        tuple[Host, ...],
        _values("NAME", read_host, "A name that the admin address answers to, beside localhost."),
    ]
    # None means standard output.
    log: Annotated[
        Path | None,
        _value(
            "FILE",
            read_log_path,
            "The decision log, or - for standard output. By default in your state folder.",
            "",
        ),
    ]
    log_budget: Annotated[
        int | None,
        _value("SIZE", read_log_budget, "Disk space for the log and its rotated files, or none.", "2GB"),
    ]
    log_rotate: Annotated[
        int, _value("SIZE", read_log_rotate, "The size at which the log is rotated.", "100MB")
    ]
    run: Annotated[str | None, _value("NAME", read_run_name, "Put this name in each record, as `run`.")]
    dns: Annotated[tuple[Endpoint, ...], _values("IP[:PORT]", read_dns_server, "A DNS server to use.")]
    state: Annotated[
        Path,
        _value(
            "DIR",
            read_state,
            "Where the CA and the log's signing key are kept. Only DIR/public may be shown to a sandbox.",
            "",
        ),
    ]
    store: Annotated[
        Path | StoreUrl | None,
        _value(
            "FILE_OR_URL", read_store, "Keep upload and rate budgets in an SQLite file, or at redis://HOST."
        ),
    ]
    always_bundle: Annotated[
        bool, Setting("Write the trust bundles in DIR/public even while nothing is decrypted.")
    ]
    upstream_ca: Annotated[
        Path | None, _value("FILE", read_path, "More roots for verifying decrypted origins.")
    ]
    upstream_proxy: Annotated[
        Parent | None, _value("URL", read_parent, "Send everything through this HTTP proxy.")
    ]
    upstream_resolves: Annotated[
        bool, Setting("Pass names to the upstream proxy. Their addresses go unchecked.")
    ]
    upstream_direct: Annotated[
        tuple[Pattern, ...], _values("HOST_OR_RANGE", read_direct, "Reach this without the upstream proxy.")
    ]
    limit: Annotated[tuple[str, ...], _values("NAME=VALUE", str, "Change a limit.")]
    no_why: Annotated[bool, Setting("Do not answer http://egressguard.internal/why.")]
    # Only `run` gives these: its profiles' `logins`, `deny` and `unasked`, and whose sign-ins it may use.
    profile_rules: tuple[str, ...] = ()
    login_owners: tuple[str, ...] = ()
    unasked: tuple[str, ...] = ()

    @cached_property
    def limits(self) -> Limits:
        return read_limits(self.limit)

    @property
    def flags(self) -> Flags:
        allowed = (*(f"{PRESET}{name}" for name in self.preset), *self.allow)
        return Flags(allowed, self.report, self.profile_rules)

    @property
    def upstream(self) -> Upstream:
        return Upstream(self.upstream_proxy, self.upstream_direct)


def declared() -> Iterator[tuple[str, Setting]]:
    hints = get_type_hints(Settings, include_extras=True)
    return ((name, hint.__metadata__[0]) for name, hint in hints.items() if name not in _OF_A_RUN)


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Builds the settings from their values as the user gave them. Raises BadValue, which names the flag."""
    values: dict[str, Any] = {name: tuple(given.get(name, ())) for name in _OF_A_RUN}
    for name, setting in declared():
        text = given.get(name) or setting.default
        try:
            if not setting.read:
                values[name] = bool(text)
            elif setting.repeatable:
                values[name] = tuple(map(setting.read, text or ()))
            else:
                values[name] = None if text is None else setting.read(str(text))
        except BadValue as error:
            raise BadValue(f"--{name.replace('_', '-')}: {error.message}", error.fix) from None
    if parent := values["upstream_proxy"]:
        values["upstream_proxy"] = replace(parent, resolves=values["upstream_resolves"])
    elif values["upstream_resolves"] or values["upstream_direct"]:
        flag = "--upstream-resolves" if values["upstream_resolves"] else "--upstream-direct"
        raise StartError(f"{flag} needs --upstream-proxy.")
    values["ask"] |= bool(values["ask_command"])
    read_limits(values["limit"])
    return Settings(**values)
