"""The guard's settings, and readers for them as flags and addon options spell them."""

from base64 import b64encode
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path
from urllib.parse import unquote_to_bytes

from egressguard.config.limits import Limits
from egressguard.config.places import default_log, default_state
from egressguard.policy.file.schema import Flags
from egressguard.policy.hosts import (
    Address,
    Host,
    authority,
    read_authority,
    read_host,
    read_port,
    split_authority,
)
from egressguard.policy.problems import BadValue
from egressguard.policy.text import quoted
from egressguard.policy.units import read_size

DEFAULT_ADMIN = "127.0.0.1:9750"
DEFAULT_LOG_BUDGET = "2GB"
DEFAULT_LOG_ROTATE = "100MB"

type Endpoint = tuple[Address, int]


class StartError(Exception):
    """The guard cannot start. The message says why and what to do."""


@dataclass(frozen=True, slots=True)
class Parent:
    """A proxy through which every connection must go."""

    host: Host
    port: int
    authorization: bytes | None = field(repr=False)

    def __str__(self) -> str:
        return authority(self.host, self.port)


@dataclass(frozen=True, slots=True)
class Settings:
    # None: the user's default file, or a policy that refuses everything until there is one.
    policy: Path | None = None
    flags: Flags = field(default_factory=Flags)
    admin: Endpoint | None = None
    # None: standard output.
    log: Path | None = field(default_factory=default_log)
    log_budget: int | None = read_size(DEFAULT_LOG_BUDGET)
    log_rotate: int = read_size(DEFAULT_LOG_ROTATE)
    dns: tuple[Endpoint, ...] = ()
    state: Path = field(default_factory=default_state)
    always_bundle: bool = False
    upstream_ca: Path | None = None
    upstream_proxy: Parent | None = None
    upstream_resolves: bool = False
    limits: Limits = field(default_factory=Limits)
    why: bool = True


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
    return None if text == "-" else Path(text).expanduser().absolute() if text else default_log()


def read_log_budget(text: str) -> int | None:
    return None if text.lower() == "none" else read_size(text)


def read_log_rotate(text: str) -> int:
    size = read_size(text)
    if size < 10_000:
        raise BadValue(f"{quoted(text)} is too small for a log file", "Give at least 10KB")
    return size


def read_parent(text: str) -> Parent:
    """No message repeats the URL: it may hold a password."""
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() != "http":
        raise BadValue(
            "the upstream proxy's URL does not start with http://", "Only HTTP parents are supported"
        )
    userinfo, _, location = (rest if separator else text).removesuffix("/").rpartition("@")
    try:
        host, port = read_authority(location)
    except BadValue:
        mend = "Write it like http://user:password@proxy.example.com:3128"
        raise BadValue("the upstream proxy's URL has no valid host and port", mend) from None
    login = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
    return Parent(host, port or 80, b"Basic " + b64encode(login) if userinfo else None)
