"""The arguments of `verify`, and the order of its checks."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence

from egressguard.guest.relay.proxy import Proxy, host_and_port
from egressguard.guest.relay.text import explain
from egressguard.guest.verify import findings, probes, system
from egressguard.guest.verify.boundary import check_boundary
from egressguard.guest.verify.files import check_files
from egressguard.guest.verify.findings import FAIL, WARN, Finding
from egressguard.guest.verify.mounts import visible_mounts
from egressguard.guest.verify.sockets import reachable_sockets
from egressguard.guest.verify.ways_round import check_ways_round

_DESCRIPTION = """From inside a sandbox: check that the proxy at HTTPS_PROXY is the only way out.
It speaks only to that proxy, a capturing relay and a --canary, and writes nothing.
Exits with 1 if a check fails."""


def _parser(name: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=_DESCRIPTION, allow_abbrev=False)
    for flag, value, read, text in (
        ("--allowed", "URL", probes.read_url, "a URL that must work through the proxy"),
        ("--canary", "HOST:PORT", host_and_port, "a listening server of yours that must be out of reach"),
        ("--protect", "PATH", os.path.expanduser, "a path that must not be writable (EGRESSGUARD_PROTECT)"),
    ):
        parser.add_argument(flag, metavar=value, type=read, action="append", default=[], help=text)
    parser.add_argument("--metadata", action="store_true", help="also ask for the cloud metadata address")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--export", metavar="FILE", help="write this command as one file, for Python 3.9+")
    return parser


def _unknown(error: Exception) -> Finding:
    return Finding("not checked", FAIL, str(error), "Run verify on Linux, with /proc mounted.")


def _finished(check: Iterator[Finding]) -> list[Finding]:
    """Runs a check to its end. A check that cannot be carried out counts as failed."""
    found: list[Finding] = []
    try:
        found.extend(check)
    except (OSError, ValueError) as error:
        found.append(_unknown(error))
    return found


def _ask_proxy(
    allowed: Sequence[probes.Url], metadata: bool
) -> tuple[int | None, list[Finding], list[Finding]]:
    """The proxy's port, and the findings of Allowlist and of Addresses."""
    evidence = "not tried, as no proxy has refused an unlisted name"
    addresses = [Finding("metadata", WARN, evidence, "Fix the allowlist first.")]
    try:
        proxy = Proxy()
    except ValueError as error:
        return None, [Finding("proxy", FAIL, str(error), "Set what `egressguard env` prints.")], addresses
    unlisted = probes.check_unlisted(proxy)
    if unlisted.status != FAIL:
        addresses = list(probes.check_addresses(proxy, allowed, metadata))
    return proxy.address[1], [unlisted, *(probes.check_allowed(proxy, url) for url in allowed)], addresses


def _run_checks(options: argparse.Namespace) -> dict[str, list[Finding]]:
    port, allowlist, addresses = _ask_proxy(options.allowed, options.metadata)
    inherited = [path for path in os.environ.get("EGRESSGUARD_PROTECT", "").split(":") if path]
    try:
        isolation, mounts = system.isolation(), visible_mounts()
        sockets = reachable_sockets(mounts)
    except (OSError, ValueError) as error:
        boundary = ways_round = files = [_unknown(error)]
    else:
        boundary = _finished(check_boundary(isolation, sockets))
        ways_round = _finished(check_ways_round(isolation, sockets, port, options.canary))
        files = _finished(check_files(isolation, mounts, options.protect, inherited))
    return {
        "boundary": boundary,
        "allowlist": allowlist,
        "addresses": addresses,
        "ways_round": ways_round,
        "files": files,
    }


def main(
    export: Callable[[str, str], None], arguments: Sequence[str] | None = None, name: str | None = None
) -> int:
    """`export` carries out --export. It is passed in because guest/ imports nothing else of ours."""
    parser = _parser(name)
    options = parser.parse_args(arguments)
    if "" in options.protect:
        parser.error("--protect needs a path")
    if options.export is not None:
        try:
            export("verify", options.export)
        except OSError as error:
            parser.exit(2, f"{parser.prog}: cannot write {options.export}: {explain(error)}\n")
        return 0
    try:
        report = _run_checks(options)
    except KeyboardInterrupt:
        return 130
    colour = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    width = shutil.get_terminal_size((110, 0)).columns
    text = findings.as_json(report) if options.json else findings.as_table(report, width, colour)
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if findings.count(report, FAIL) else 0
