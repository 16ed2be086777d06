"""Origins, DNS, disks and signals that fail."""

import gzip
import json
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import pytest

from egressguard.log.rotation import rotated_files
from tests.lab import dns_server, network, wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

POLICY = (
    'allow: [good.test, "*.example.com", {host: "*.example.com", ports: [7004, 7005, 7006], protocol: tcp}]'
)


def reset(connection):
    connection.recv(1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize("carrier", CARRIERS)
def test_origins_and_dns_that_fail_leave_nothing_behind(start_guard, bystander, descriptors, lab, carrier):
    lab.serve(reset, port=7004)
    lab.serve(lambda _: time.sleep(30), port=7005)
    lab.dns.records.update(
        {
            "dropped.example.com": [network.BLACK_HOLE, network.BLACK_HOLE_V6],
            "dead.example.com": dns_server.SILENCE,
            "garbage.example.com": dns_server.GARBAGE,
            "slow.example.com": lambda _: time.sleep(0.3) or [network.PUBLIC],
        }
    )
    guard = start_guard(POLICY, carrier, limit=["idle_timeout=2s", "connect_timeout=2s", "dns_timeout=3s"])
    # The first reload opens the descriptors that are kept for all later ones.
    guard.set_policy(POLICY + "\n")
    at_rest = descriptors(guard)
    expected = {
        "a.example.com:7004": (200, 502),
        "a.example.com:7005": (200, 504),
        "a.example.com:7006": (502, 502),
        "dropped.example.com:80": (504, 504),
        "dead.example.com:80": (504, 504),
        "garbage.example.com:80": (504, 504),
        "slow.example.com:7004": (200, 502),
    }

    def attempt(target):
        with wire.connect(guard.port) as tunnel, wire.connect(guard.port) as plain:
            plain.sendall(wire.head("GET", f"http://{target}/", target))
            tunnel.sendall(wire.head("CONNECT", target, None) + b"\0")
            statuses = (wire.read_reply(tunnel, "CONNECT").status, wire.read_reply(plain).status)
            assert wire.read_to_end(tunnel) == b""
            return statuses

    with bystander(guard), ThreadPoolExecutor(70) as pool:
        assert list(pool.map(attempt, [*expected] * 10)) == [*expected.values()] * 10
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0)
    wire.wait_for(lambda: descriptors(guard) <= at_rest, what="the descriptors to be closed")


@pytest.fixture
def small_disk(lab, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_with_a_full_disk_nothing_new_passes_until_there_is_room(
    start_guard, bystander, small_disk, lab, carrier
):
    guard = start_guard(POLICY, carrier, log=small_disk / "log")
    with bystander(guard, new_connections=False):
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(1_000_000))
        replies = [guard.fetch(f"http://a.example.com/{number}") for number in range(30)]
        passed = [reply for reply in replies if reply.status == 200]
        assert [reply.outcome for reply in replies[len(passed) :]] == [(503, "log_unavailable")] * (
            30 - len(passed)
        )
        assert guard.connect("a.example.com:443").outcome == (503, "log_unavailable")
        assert len([seen for seen in lab.origin.requests if seen.target != "/"]) == len(passed)
        assert guard.admin("/healthz")[0] == 503
        assert guard.metric("egressguard_log_writable") == 0
        assert guard.metric("egressguard_decisions_total", reason="log_unavailable") == 31 - len(passed)

        (small_disk / "filler").unlink()
        wire.wait_for(lambda: guard.admin("/healthz")[0] == 200)
        assert guard.fetch("http://a.example.com/after").body == HELLO
    wire.wait_for(lambda: any(record.get("lost") for record in readable_records(guard.log_file)))
    paths = [record.get("path") for record in readable_records(guard.log_file)]
    assert set(paths) >= {"/after", *(f"/{number}" for number in range(len(passed)))}


def readable_records(log):
    records = []
    for file in [*rotated_files(log), log]:
        with suppress(FileNotFoundError):
            content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            for line in content.splitlines():
                with suppress(ValueError):
                    records.append(json.loads(line))
    return records


def test_no_answered_request_lacks_its_record_through_rotation_and_kill_9(
    start_guard, bystander, egressguard
):
    guard = start_guard(POLICY, log_rotate="50KB")
    answered = []

    def load(worker):
        with suppress(OSError, HTTPException):
            for number in range(100_000):
                host = ("a.example.com", "bad.test")[number % 2]
                with wire.connect(guard.port) as sock:
                    wire.ask(sock, "GET", f"http://{host}/{worker}/{number}", host)
                answered.append(f"/{worker}/{number}")

    workers = [threading.Thread(target=load, args=(worker,)) for worker in range(4)]
    with bystander(guard):
        for worker in workers:
            worker.start()
        wire.wait_for(lambda: len(list(guard.log_file.parent.glob("*.gz"))) >= 5, 60)
    guard.stop()
    for worker in workers:
        worker.join()
    with guard.log_file.open("ab") as log:
        log.write(b'{"v":1,"time":"20')

    assert guard.start().fetch("http://torn.test/after").status == 403
    wire.wait_for(lambda: all(file.suffix == ".gz" for file in rotated_files(guard.log_file)))
    assert {record.get("path") for record in readable_records(guard.log_file)} >= {*answered, "/after"}
    result = egressguard("log", "--log", guard.log_file)
    assert result.returncode == 0 and "torn.test" in result.stdout and "bad.test" in result.stdout
