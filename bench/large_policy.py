"""Loading a policy in which 2,000 clients share 10,000 hosts. Alone: `python -m bench.large_policy`."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from bench.results import Row, Target
from egressguard.config.loading import policy_from

if TYPE_CHECKING:
    from bench.stage import Stage

CLIENTS = 2000
HOSTS = 10_000
_ONLY = "egressguard"


def policy_text() -> str:
    """Each client is known by its address, and adds an entry and a denial of its own."""
    hosts = (f"  - host{number}.shared.test" for number in range(HOSTS))
    clients = (
        f"  c{n}: {{from: [10.{n // 256}.{n % 256}.0/24], allow: [own{n}.test], deny: [host{n}.shared.test]}}"
        for n in range(CLIENTS)
    )
    return "\n".join(["allow:", *hosts, "clients:", *clients, ""])


def large_policy(_stage: "Stage", rounds: int) -> Iterator[Row]:
    what = f"{CLIENTS:,} clients over {HOSTS:,} shared hosts"
    seconds = Row("many-clients", f"Loading {what}", "s", [Target(_ONLY, "under", 3)])
    memory = Row("many-clients-memory", f"Peak memory to load {what}", "MB", [Target(_ONLY, "under", 200)])
    for _ in range(rounds):
        # In a process of its own, so that the peak is this load's.
        command = [sys.executable, "-m", "bench.large_policy"]
        words = subprocess.check_output(
            command, cwd=Path(__file__).parent.parent, text=True, timeout=60
        ).split()
        seconds.series(_ONLY).add(float(words[0]), 0)
        memory.series(_ONLY).add(float(words[2]), 0)
    yield from (seconds, memory)


def _peak_bytes() -> int:
    """getrusage would give the parent's peak, if that is higher."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def main() -> None:
    data = policy_text().encode()
    began = time.monotonic()
    policy = policy_from(data, "large.yaml")
    took = time.monotonic() - began
    assert (len(policy.clients), len(policy.rules)) == (CLIENTS, HOSTS + CLIENTS)
    print(f"{took:.2f} s {_peak_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
