"""Both carriers give generated requests the same answers and write the same records."""

import random
import re
import socket
from contextlib import suppress

from tests.lab import network, wire
from tests.lab.guard import CARRIERS

POLICY = f"""
allow:
  - "*.example.com"
  - {{host: raw.test, protocol: tcp}}
  - {{host: read.test, methods: [GET], paths: [/pub/**]}}
  - {network.PUBLIC}
deny: [ci.example.com]
"""
LISTED = ["a.example.com", "A.Example.com.", "raw.test", "read.test", network.PUBLIC, "0xb000001"]
OTHERS = [
    "ci.example.com",
    "example.com",
    "private.example.com",
    "2852039166",
    "[::ffff:10.0.0.1]",
    "[a.test]",
    "a\0",
    "",
]
COMPARED = (
    "decision",
    "reason",
    "method",
    "asked",
    "host",
    "port",
    "path",
    "addresses",
    "address_class",
    "rule",
)


def generate(chance):
    """A client's whole stream. Origins are reached only on port 80, where they answer and close."""
    host = chance.choice(LISTED if chance.random() < 0.7 else OTHERS)
    port = chance.choice([":80"] * 6 + [":22", ":0", ""])

    def claimed():
        return host if chance.random() < 0.7 else chance.choice(LISTED + OTHERS)

    def request(prefix):
        headers = chance.choice(
            [{}, {}, {}, {"Content-Length": "x"}, {"Upgrade": "websocket"}, {"Bad Name": 1}]
        )
        method, path = (
            chance.choice(["GET", "GET", "POST"]),
            chance.choice(["/pub/a", "/pub/%2e%2e/a", "/x?y"]),
        )
        return wire.head(method, prefix + path, claimed(), headers | {"Connection": "close"})

    if chance.random() < 0.3:
        stream = request(f"http://{host}{port}")
    else:
        foreign_hello = wire.built_hello(wire.server_names(b"bad.test"), record_size=chance.choice([7, 999]))
        inside = chance.choice(
            [request(""), request(""), foreign_hello, foreign_hello[:20], b"\0raw", b"GE", b""]
        )
        stream = wire.head("CONNECT", host + port, claimed()) + chance.choice([b"", b"", b"\r\n"]) + inside
    if chance.random() < 0.15:
        position = chance.randrange(len(stream))
        stream = stream[:position] + chance.choice([b"", b" ", b"\n", b"\xff", b":"]) + stream[position + 1 :]
    return stream


def observe(guard, stream, cut):
    with wire.connect(guard.port) as sock:
        with suppress(OSError):
            sock.sendall(stream[:cut])
            sock.sendall(stream[cut:])
            sock.shutdown(socket.SHUT_WR)
        answer = wire.read_to_end(sock)
    return re.findall(rb"HTTP/1\.1 [0-9]{3} \w+|\x15\x03\x03", answer)


def test_both_carriers_agree(start_guard, lab):
    lab.dns.records["private.example.com"] = [network.PRIVATE]
    guards = [start_guard(POLICY, carrier) for carrier in CARRIERS]
    chance = random.Random(11)
    for _ in range(600):
        stream = generate(chance)
        first, second = (observe(guard, stream, chance.randrange(len(stream))) for guard in guards)
        assert first == second, stream
    first, second = ([[record[name] for name in COMPARED] for record in guard.records()] for guard in guards)
    assert first == second
    assert len({record[1] for record in first}) >= 10
    assert lab.decoy.connections == []
