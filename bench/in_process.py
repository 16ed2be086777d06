"""Costs that cannot be seen from outside. The measured build's Python runs this, for two numbers.

It imports nothing from bench, since the checkout on the path would hide an installed build.
"""

import sys
import time
import timeit
from pathlib import Path

from egressguard.core.policy.by_name import judge_name
from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.request import Request
from egressguard.log.chain import Chain
from egressguard.policy_file.loading import policy_from


def decide(policy: Path, names: Path) -> tuple[float, int]:
    """Processor seconds for one decision, and how many of the names pass."""
    scope = policy_from(policy.read_bytes(), policy.name).scope()
    requests = [Request(read_host(name), 443) for name in names.read_text().split()]

    def passing() -> int:
        return sum(judge_name(scope, request, 0).passes for request in requests)

    return min(timeit.repeat(passing, timer=time.process_time, number=1, repeat=9)) / len(requests), passing()


def load(policy: Path) -> tuple[float, int]:
    """Seconds, and the peak of memory in bytes."""
    began = time.monotonic()
    policy_from(policy.read_bytes(), policy.name)
    took = time.monotonic() - began
    # getrusage would give the parent's peak, if that is higher.
    return took, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def link(log: Path) -> tuple[float, int]:
    """Processor seconds to chain one of a log's records, and how many there are."""
    chain, lines = Chain(), log.read_bytes().splitlines()
    records = [line.partition(b',"writer":')[0] + b"}\n" for line in lines]
    began = time.process_time()
    for record in records:
        chain.advance(chain.link(record))
    return (time.process_time() - began) / len(records), len(records)


if __name__ == "__main__":
    print(*{"decide": decide, "load": load, "link": link}[sys.argv[1]](*map(Path, sys.argv[2:])))
