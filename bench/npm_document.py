"""What it costs to take the young releases out of a large npm document, and who waits meanwhile."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import closing

from bench import processes
from bench.proxies import GUARD, route_of, running_guard
from bench.results import Row, Target
from bench.stage import DECRYPTED_HOST, ECHO, HOST, SPARE, Stage
from tests.lab.origin import Origin
from tests.lab.servers import TcpServer

_VERSIONS = 14_000
_POLICY = f"""
allow:
  - {{host: {HOST}, ports: [{ECHO}], protocol: tcp}}
  - {{host: {DECRYPTED_HOST}, ports: [{SPARE}], packages: {{kind: npm, min_age: 7d}}}}
"""


def document() -> bytes:
    """About 50 MB, of which a seventh is hashes that do not compress. Only the last release is young."""
    versions = {}
    for number in range(_VERSIONS):
        version, digest = f"1.{number}.0", hashlib.shake_128(b"%d" % number).hexdigest(500)
        needs = {f"dependency-number-{each}": f"^{each}.{number // 50}.0" for each in range(67)}
        versions[version] = {
            "name": "large",
            "version": version,
            "dependencies": needs,
            "dist": {"sig": digest},
        }
    times = dict.fromkeys(versions, "2020-01-01T00:00:00.000Z") | {
        version: time.strftime("%Y-%m-%dT%H:%M:%SZ")
    }
    return json.dumps({"dist-tags": {"latest": version}, "versions": versions, "time": times}).encode()


def large_document(stage: Stage, rounds: int) -> Iterator[Row]:
    body, origin = document(), Origin(stage.pki, [], b"")
    origin.routes["/large"] = lambda handler: handler.reply(body)
    title = f"a {len(body) / 1e6:.0f} MB npm document is filtered"
    memory = Row(
        "npm-document", f"Memory added while {title}", "MB", [Target(GUARD, "under", 32, every_round=True)]
    )
    stall = Row(
        "npm-document-stall",
        "Longest stall of a tunnel meanwhile",
        "ms",
        [Target(GUARD, "at most", 100, every_round=True)],
    )
    taken = Row("npm-document-time", "Time until the client has that document", "s")
    with closing(TcpServer(origin.serve_https, port=SPARE)):
        for _ in range(min(rounds, 3)):
            with running_guard(stage, _POLICY) as guard:
                ping = stage.start("ping", route_of(guard), ECHO)
                ping.ready()
                processes.reset_peak(pid := guard.process.pid)
                before, code = processes.resident_bytes(pid), processes.file_bytes(pid)
                began = time.monotonic()
                reply = guard.fetch(f"https://{DECRYPTED_HOST}:{SPARE}/large")
                taken.series(GUARD).add(time.monotonic() - began)
                outcome = ping.finish()
                # The libraries' pages that a worker maps as it first runs them take no memory.
                added = processes.peak_bytes(pid) - before - (processes.file_bytes(pid) - code)
            wrong = reply.status != 200 or len(json.loads(reply.body)["versions"]) != _VERSIONS - 1
            memory.series(GUARD).add(added / 1e6, wrong)
            stall.series(GUARD).add(outcome.longest_us / 1000, outcome.failed)
    yield from (memory, stall, taken)
