"""The addon's `egressguard_*` options, and which of mitmdump's own it can run beside."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mitmproxy.addonmanager import Loader
from mitmproxy.options import Options

from egressguard.config import settings
from egressguard.config.limits import read_limits
from egressguard.config.places import default_state
from egressguard.policy.file.schema import Flags

PREFIX = "egressguard_"
_OURS: dict[str, tuple[Any, Any, str]] = {
    "policy": (str, "", "The policy file."),
    "allow": (Sequence[str], [], "A host to allow beside the policy's."),
    "report": (bool, False, "Let unlisted public hosts through, and log them as would_deny."),
    "admin": (str, settings.DEFAULT_ADMIN, "HOST:PORT for /metrics and /healthz, or off."),
    "log": (str, "", "The decision log, or - for standard output."),
    "log_budget": (
        str,
        settings.DEFAULT_LOG_BUDGET,
        "Disk space for the log and its rotated files, or none.",
    ),
    "log_rotate": (str, settings.DEFAULT_LOG_ROTATE, "The size at which the log is rotated."),
    "dns": (Sequence[str], [], "IP[:PORT] of a DNS server."),
    "state": (str, "", "The folder of the CA."),
    "always_bundle": (bool, False, "Write the trust bundles even while nothing is decrypted."),
    "upstream_ca": (str, "", "More roots for verifying origins."),
    "upstream_proxy": (str, "", "The URL of a parent proxy."),
    "upstream_resolves": (bool, False, "Pass names to the parent proxy. Their addresses go unchecked."),
    "limit": (Sequence[str], [], "NAME=VALUE."),
    "no_why": (bool, False, "Do not answer egressguard.internal/why."),
}
# Any other option asks for something that would silently not happen, or for a way round the gate.
_HARMLESS = re.compile(
    r"listen_host|listen_port|mode|server|scripts|confdir|block_global|block_private|keepserving|showhost"
    r"|flow_detail|command_history|onboarding|termlog_.*|dumper_.*|console_.*|view_.*|web_.*"
)
_REGULAR_MODE = re.compile(r"regular(@.*)?", re.IGNORECASE)


def declare(loader: Loader) -> None:
    for name, (kind, default, meaning) in _OURS.items():
        loader.add_option(PREFIX + name, kind, default, meaning)


def objections(options: Options, theirs: Iterable[str]) -> list[str]:
    """Why the guard cannot run with these options. `theirs` names mitmproxy's own."""
    found = [
        f"the mode {mode} cannot be enforced" for mode in options.mode if not _REGULAR_MODE.fullmatch(mode)
    ]
    for name in theirs:
        # Releases 12.3.0 to 12.3.2 keep a compromised CA key behind the emudhra options.
        on = bool(getattr(options, name)) if name.startswith("emudhra") else options.has_changed(name)
        if on and not _HARMLESS.fullmatch(name):
            found.append(f"the option {name} cannot be used with the guard")
    return found + [
        f"there is no option {name}" for name in options.deferred if name.startswith("egressguard")
    ]


def read_settings(options: Options) -> settings.Settings:
    """Raises BadValue."""

    def get(name: str) -> Any:
        return getattr(options, PREFIX + name)

    def path(name: str) -> Path | None:
        return Path(get(name)).expanduser().absolute() if get(name) else None

    return settings.Settings(
        policy=path("policy"),
        flags=Flags(tuple(get("allow")), get("report")),
        admin=settings.read_admin(get("admin")),
        log=settings.read_log_path(get("log")),
        log_budget=settings.read_log_budget(get("log_budget")),
        log_rotate=settings.read_log_rotate(get("log_rotate")),
        dns=tuple(map(settings.read_dns_server, get("dns"))),
        state=path("state") or default_state(),
        always_bundle=get("always_bundle"),
        upstream_ca=path("upstream_ca"),
        upstream_proxy=settings.read_parent(get("upstream_proxy")) if get("upstream_proxy") else None,
        upstream_resolves=get("upstream_resolves"),
        limits=read_limits(get("limit")),
        why=not get("no_why"),
    )
