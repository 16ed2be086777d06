"""How long `egressguard log` takes over large logs, and its peak memory: python -m bench.log_reading"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import batched, chain, islice
from pathlib import Path

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.request import Request
from egressguard.core.policy.verdict import Verdict
from egressguard.log import rotation
from egressguard.log.parsing import stamp
from egressguard.log.record import Record, close_record, decision_record, encode

MILLION = 1_000_000
MOST_SECONDS, MOST_MEGABYTES = 5, 200
_ROTATE_AT = 100_000_000
_METADATA = "169.254.169.254"
_DECISION = decision_record(
    Verdict(),
    Request(read_host("example.com"), 443),
    record_id=None,
    policy=hashlib.sha256().hexdigest(),
    client="default",
    peer="10.1.0.7:40312",
)


def _decision(number: int, host: str, **fields: object) -> Record:
    return _DECISION | {"id": f"{number:016x}", "asked": host, "host": host, **fields}


def _refusal(number: int, host: str, **fields: object) -> Record:
    return _decision(number, host, decision="deny", reason="host_not_allowed", **fields)


def ordinary(chance: random.Random) -> Iterator[Record]:
    """Tunnels to 200 hosts with their close records, and one in five refused among 2,000 hosts."""
    passed = {"decision": "allow", "reason": None, "addresses": ["192.0.2.1"], "address_class": "public"}
    for number in range(sys.maxsize):
        if number % 5 == 0:
            yield _refusal(number, f"cdn.site{chance.randrange(2000)}.test")
            continue
        host = f"api.service{chance.randrange(200)}.test"
        yield _decision(number, host, rule=host, **passed)
        yield close_record(f"{number:016x}", None, chance.randrange(50_000), chance.randrange(MILLION), 0.25)


def subdomain_flood(chance: random.Random) -> Iterator[Record]:
    """Every record is a refusal of a new name under one domain."""
    for number in range(sys.maxsize):
        yield _refusal(number, f"{chance.randbytes(16).hex()}.flood.test")


def domain_flood(chance: random.Random) -> Iterator[Record]:
    """Every record is a refusal of a new domain."""
    for number in range(sys.maxsize):
        yield _refusal(number, f"www.{chance.randbytes(16).hex()}.test")


def write_log(log: Path, traffic: Callable[[random.Random], Iterator[Record]], count: int) -> None:
    """Twenty records a second up to now, rotated as the guard would. The first is an attempt on metadata."""
    attempt = _refusal(0, _METADATA, addresses=[_METADATA], address_class="metadata")
    records, began = islice(chain([attempt], traffic(random.Random(1))), count), time.time() - count / 20
    for thousand, many in enumerate(batched(batched(records, 20), 1000)):
        if log.exists() and log.stat().st_size >= _ROTATE_AT:
            log.rename(rotation.rotated_name(log))
            rotation.compress(log)
        with log.open("ab") as file:
            for second, batch in enumerate(many, 1000 * thousand):
                now = {"time": stamp(datetime.fromtimestamp(began + second, UTC))}
                file.writelines(encode(record | now) for record in batch)


def measure(log: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes of the whole command."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "egressguard", "log", "--log", str(log), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds, report = time.perf_counter() - began, json.loads(output)
    if report["hosts"][0]["host"] != _METADATA or report["bad_lines"]:
        sys.exit("The summary is wrong: it has bad lines, or the attempt on metadata is not on top.")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MILLION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the log of ten million records")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is shown")
    options = parser.parse_args()
    cases = [(ordinary, MILLION), (subdomain_flood, MILLION), (domain_flood, MILLION)]
    cases += [] if options.quick else [(ordinary, 10 * MILLION)]
    print(f"Target: under {MOST_SECONDS} s a million records, and under {MOST_MEGABYTES} MB.\n")
    print("| Log | Records | Seconds | CPU seconds | Peak MB | Target |\n|---|---|---|---|---|---|")
    for traffic, count in cases:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            log = Path(folder) / "decisions.jsonl"
            write_log(log, traffic, count)
            seconds, cpu, peak = sorted(measure(log) for _ in range(options.rounds))[options.rounds // 2]
        met = seconds < MOST_SECONDS * count / MILLION and peak < MOST_MEGABYTES
        name, verdict = traffic.__name__.replace("_", " "), "met" if met else "MISSED"
        print(f"| {name} | {count:,} | {seconds:.2f} | {cpu:.2f} | {peak:.0f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
