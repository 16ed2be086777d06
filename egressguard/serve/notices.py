"""What an operator should be told at start, because the guard will do less than they may think."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.policy_file.modes import reporting_clients
from egressguard.serve.control import Control


def notices(guard: Control, listener_names: Collection[str]) -> Iterator[str]:
    policy, settings, path = guard.policy, guard.settings, guard.policy_file.path
    if guard.policy_file.absent:
        if not settings.flags.allow and not settings.flags.report:
            yield f"there is no policy at {path}, so everything is refused. Begin with: egressguard init"
    elif _is_mounted_alone(path):
        yield f"{path} is mounted as a single file, so a save by rename will not be seen. Mount its folder."
    if reporting_clients(policy):
        yield "report mode: unlisted public hosts are let through, and logged as would_deny."
    if settings.upstream_resolves:
        yield (
            "the upstream proxy resolves names, so their addresses are not checked: an allowed name that "
            "points at a private or metadata address, or into a denied range, is not refused here."
        )
    for client in policy.clients.values():
        # The listener `run` is a jail's, so only a jail's guard has it.
        for name in sorted(client.listeners - {"run", *listener_names}):
            yield f"{client.place}: the client {client.name} names the listener {name}, and there is none."
    if (capacity := guard.capacity) < min(settings.limits.connections, 4096):
        yield f"the file limit leaves room for {capacity:,} connections. Raise `ulimit -n`."


def _is_mounted_alone(path: Path) -> bool:
    with suppress(OSError):
        wanted = os.fsencode(path.resolve()).replace(b" ", b"\\040")
        return any(
            line.split()[4] == wanted for line in Path("/proc/self/mountinfo").read_bytes().splitlines()
        )
    return False
