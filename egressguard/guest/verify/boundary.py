"""The Boundary checks: which user the agent is, and what separates it from the host."""

from __future__ import annotations

import os
from collections.abc import Iterator

from egressguard.guest.verify import system
from egressguard.guest.verify.findings import FAIL, PASS, WARN, Finding, listed
from egressguard.guest.verify.sockets import CONTROL, OTHER, UnixSocket
from egressguard.guest.verify.system import Isolation

# Any one of these, held over the host's kernel, is a known way out of a container.
_TAKEOVER = ("SYS_ADMIN", "SYS_MODULE", "SYS_RAWIO", "DAC_READ_SEARCH")


def check_boundary(isolation: Isolation, sockets: list[UnixSocket]) -> Iterator[Finding]:
    yield _isolation(isolation)
    yield _user()
    yield _capabilities(isolation)
    yield from _sockets(isolation, sockets)


def _isolation(isolation: Isolation) -> Finding:
    what = f"{isolation.kind} ({isolation.sign})"
    if isolation.kind == system.NOTHING:
        return Finding("isolation", WARN, what, "Use `egressguard run`, a container or a microVM.")
    if not isolation.shares_kernel:
        extent = ", and all of this machine counts as inside the sandbox" if isolation.is_machine else ""
        return Finding("isolation", PASS, f"{what}: it has its own kernel{extent}")
    if not system.has_own_namespace("pid"):
        evidence = f"{what}, which shares the host's kernel and sees the host's processes"
        return Finding("isolation", WARN, evidence, "Give it a PID namespace: drop --pid=host or hostPID.")
    fix = "If a kernel exploit is a threat to you, use a microVM, or gVisor with --host-uds=open."
    return Finding("isolation", WARN, f"{what}, which shares the host's kernel", fix)


def _user() -> Finding:
    if 0 not in os.getresuid():
        return Finding("user", PASS, f"uid {os.geteuid()}")
    evidence = "root of a user namespace" if system.has_own_namespace("user") else "root"
    return Finding("user", WARN, evidence, "Run the agent as an ordinary user.")


def _capabilities(isolation: Isolation) -> Finding:
    held = system.capabilities()
    if not held:
        if system.status("NoNewPrivs") == "1" or not int(system.status("CapBnd"), 16):
            return Finding("capabilities", PASS, "none, and none can be gained")
        return Finding("capabilities", PASS, "none, though a setuid program such as sudo could gain some")
    fix = "Drop them: --cap-drop ALL, and no --privileged."
    takeover = [name for name in _TAKEOVER if name in held]
    if takeover and isolation.shares_kernel and not system.has_own_namespace("user"):
        return Finding("capabilities", FAIL, f"{listed(takeover)} over the host's kernel", fix)
    return Finding("capabilities", WARN, listed(held, 5), fix)


def _sockets(isolation: Isolation, sockets: list[UnixSocket]) -> Iterator[Finding]:
    fix = "Keep it out of the sandbox. A read-only mount does not stop a connection."
    controlling = [each for each in sockets if each.power == CONTROL]
    # A guest's own systemd or Docker controls only the guest.
    guests = [each for each in controlling if each.local and isolation.is_machine]
    hosts = [each for each in controlling if each not in guests]
    others = [each for each in sockets if each.power == OTHER and not each.local]
    if hosts:
        yield Finding("host sockets", FAIL, f"can run commands on the host through {listed(hosts)}", fix)
    if guests:
        yield Finding("host sockets", WARN, f"can control this machine through {listed(guests)}", fix)
    if others:
        yield Finding("host sockets", WARN, f"not served from inside the sandbox: {listed(others)}", fix)
    if not (controlling or others):
        yield Finding("host sockets", PASS, "none found but the guard's")
