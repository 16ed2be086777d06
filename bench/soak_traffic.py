"""The kinds of traffic in the soak. Each makes one exchange, and raises unless it went as it should."""

import hashlib
import json
import random
import socket
import ssl
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

from tests.lab import http2, wire
from tests.lab.guard import Guard
from tests.lab.lab import HELLO, Lab
from tests.lab.origin import blob_sha256

ECHO_PORT = 7000
HTTP2_PORT = 7001
# Every other policy lists it.
FICKLE_HOST = "fickle.test"
_PATIENCE_SECONDS = 60
_MALFORMED = [
    b"\x00\x01\x02 not a request\r\n\r\n",
    b"CONNECT plain.test HTTP/1.1\r\n\r\n",
    b"GET http://plain.test/ HTTP/1.1\r\nHost: plain.test\r\nBroken header\r\n\r\n",
    b"POST http://plain.test/ HTTP/1.1\r\nHost: plain.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
    b"GET http://plain.test/ HTTP/1.1\r\nX: " + b"x" * 70_000,
]


def policy(generation: int) -> str:
    entries = [
        "plain.test",
        f"{{host: decrypted.test, ports: [443, {HTTP2_PORT}], methods: [GET, POST], websocket: true}}",
        f'{{host: "*.echo.test", ports: [{ECHO_PORT}], protocol: tcp}}',
        *(f"host{number}.g{generation}.test" for number in range(200)),
    ]
    if generation % 2:
        entries.append(f"{{host: {FICKLE_HOST}, ports: [{ECHO_PORT}], protocol: tcp}}")
    return "allow:\n" + "".join(f"  - {entry}\n" for entry in entries)


def roots(lab: Lab, guard: Guard) -> dict[str, ssl.SSLContext]:
    """One for each host, so that TLS fails if the guard decrypts the wrong one."""
    decrypted = ssl.create_default_context(cafile=guard.bundle.with_name("ca.pem"))
    decrypted.set_alpn_protocols(["h2", "http/1.1"])
    return {"plain.test": lab.pki.client_context(), "decrypted.test": decrypted}


class Wrong(Exception):
    pass


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise Wrong(f"{what} was {found!r}, not {wanted!r}")


class Client:
    def __init__(self, port: int, roots: dict[str, ssl.SSLContext], seed: int) -> None:
        self.chance = random.Random(seed)
        self.verified_bytes = 0
        self.refusal_ids: list[str] = []
        self.sockets = ExitStack()
        self._port = port
        self._roots = roots

    def connect(self) -> socket.socket:
        return self.sockets.enter_context(wire.connect(self._port, _PATIENCE_SECONDS))

    def tunnel(self, target: str) -> socket.socket:
        sock = self.connect()
        expect(wire.ask(sock, "CONNECT", target, target).outcome, (200, None), "the answer to CONNECT")
        return sock

    def tls(self, host: str) -> socket.socket:
        secured = self._roots[host].wrap_socket(self.tunnel(f"{host}:443"), server_hostname=host)
        return self.sockets.enter_context(secured)

    def http2(self) -> http2.Peer:
        sock = self.tunnel(f"decrypted.test:{HTTP2_PORT}")
        return http2.Peer(
            self.sockets.enter_context(
                self._roots["decrypted.test"].wrap_socket(sock, server_hostname="decrypted.test")
            )
        )

    def any_http(self) -> tuple[socket.socket, str, str]:
        """A connection of any kind that carries HTTP, its host, and what comes before a path."""
        if host := self.chance.choice([None, *self._roots]):
            return self.tls(host), host, ""
        return self.connect(), "plain.test", "http://plain.test"

    def socks(self, host: str, port: int) -> tuple[socket.socket, int]:
        sock = self.connect()
        sock.sendall(b"\x05\x01\x00\x05\x01\x00\x03" + bytes([len(host)]) + host.encode() + port.to_bytes(2))
        return sock, wire.read_exactly(sock, 12)[3]

    def new_name(self, domain: str) -> str:
        """Never the same twice, so that a cache without a bound shows as growth."""
        return f"n{self.chance.getrandbits(48):x}.{domain}"

    def size(self) -> int:
        """From a byte to 2 MiB, with as many small ones as large."""
        return int(2 ** self.chance.uniform(0, 21))

    def verify(self, digest: str, wanted: str, size: int) -> None:
        expect(digest, wanted, f"the hash of {size} bytes")
        self.verified_bytes += size

    def echo(self, sock: socket.socket) -> None:
        # No two payloads are alike, so bytes from another tunnel cannot pass. The dot is not TLS.
        payload = b"." + self.chance.randbytes(self.size())
        for start in range(0, len(payload), 32_768):
            piece = payload[start : start + 32_768]
            sock.sendall(piece)
            self.verify(_sha256(wire.read_exactly(sock, len(piece))), _sha256(piece), len(piece))

    def exchange(self, sock: socket.socket, host: str, prefix: str = "") -> None:
        """A few downloads and uploads on one connection."""
        for _ in range(self.chance.randint(1, 3)):
            size = self.size()
            if self.chance.random() < 0.5:
                reply = wire.ask(sock, "GET", f"{prefix}/bytes/{size}", host)
                self.verify(_sha256(reply.body), blob_sha256(size), size)
                continue
            body = self.chance.randbytes(size)
            if self.chance.random() < 0.5:
                reply = wire.ask(sock, "POST", f"{prefix}/upload", host, body=body)
            else:
                head = wire.head("POST", f"{prefix}/upload", host, {"Transfer-Encoding": "chunked"})
                sock.sendall(head + b"%x\r\n%b\r\n0\r\n\r\n" % (size, body))
                reply = wire.read_reply(sock)
            self.verify(json.loads(reply.body)["sha256"], _sha256(body), size)

    def refused(self, reply: wire.Reply, reason: str) -> None:
        expect(reply.reason, reason, "the reason")
        self.refusal_ids.append(reply.id)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def raw_tunnel(client: Client) -> None:
    """Both directions at once, then a half-close."""
    sock = client.tunnel(f"{client.new_name('echo.test')}:{ECHO_PORT}")
    payload = b"." + client.chance.randbytes(client.size())
    with ThreadPoolExecutor(1) as reader:
        echoed = reader.submit(wire.read_to_end, sock)
        sock.sendall(payload)
        sock.shutdown(socket.SHUT_WR)
        client.verify(_sha256(echoed.result()), _sha256(payload), len(payload))


def unseen_name(client: Client) -> None:
    client.tunnel(f"{client.new_name('echo.test')}:{ECHO_PORT}")


def tls_tunnel(client: Client) -> None:
    client.exchange(client.tls("plain.test"), "plain.test")


def socks5(client: Client) -> None:
    sock, code = client.socks("socks.echo.test", ECHO_PORT)
    expect(code, 0, "the SOCKS5 reply")
    client.echo(sock)
    expect(client.socks(client.new_name("refused.test"), 443)[1], 2, "the SOCKS5 reply")


def plain_http(client: Client) -> None:
    client.exchange(client.connect(), "plain.test", "http://plain.test")


def http_in_tunnel(client: Client) -> None:
    client.exchange(client.tunnel("plain.test:80"), "plain.test")


def decrypted(client: Client) -> None:
    client.exchange(client.tls("decrypted.test"), "decrypted.test")


def websocket(client: Client) -> None:
    sock, host, prefix = client.any_http()
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    expect(wire.ask(sock, "GET", f"{prefix}/websocket", host, upgrade).status, 101, "the status")
    client.echo(sock)


def refused_host(client: Client) -> None:
    host = client.new_name("refused.test")
    client.refused(wire.ask(client.connect(), "CONNECT", f"{host}:443", host), "host_not_allowed")
    client.refused(wire.ask(client.connect(), "GET", f"http://{host}/", host), "host_not_allowed")


def refused_inside(client: Client) -> None:
    sock = client.tunnel("plain.test:443")
    sock.sendall(wire.built_hello(wire.server_names(b"other.test")))
    expect(wire.read_to_end(sock), wire.ACCESS_DENIED_ALERT, "the answer to a foreign SNI")
    reply = wire.ask(client.tls("decrypted.test"), "DELETE", "/", "decrypted.test")
    client.refused(reply, "method_not_allowed")


def malformed(client: Client) -> None:
    sock = client.connect()
    sock.sendall(client.chance.choice(_MALFORMED))
    client.refused(wire.read_reply(sock), "invalid_request")


def aborted(client: Client) -> None:
    """Leaves at any stage, with a close or a reset. What it leaves behind shows in the descriptors."""
    stage = client.chance.randrange(5)
    if stage == 0:
        sock, data = client.connect(), wire.head("CONNECT", "plain.test:443", "plain.test")
        sock.sendall(data[: client.chance.choice([0, 9, len(data)])])
    elif stage == 1:
        sock = client.tunnel(f"{client.chance.choice(['plain', 'decrypted'])}.test:443")
        sock.sendall(wire.built_hello(wire.server_names(b"plain.test"))[: client.chance.randrange(40)])
    else:
        sock, host, prefix = client.any_http()
        if stage == 2:
            sock.sendall(wire.head("POST", f"{prefix}/upload", host, {"Content-Length": 10**7}) + bytes(9999))
        else:
            sock.sendall(wire.head("GET", f"{prefix}/bytes/{10**8}", host))
            wire.read_exactly(sock, 9999)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", client.chance.randrange(2), 0))


def slow_reader(client: Client) -> None:
    """More than the kernel's buffers hold, so that the guard has to wait."""
    sock, host, prefix = client.any_http()
    size, digest = 12_000_000, hashlib.sha256()
    sock.sendall(wire.head("GET", f"{prefix}/bytes/{size}", host))
    with HTTPResponse(sock) as response:
        response.begin()
        time.sleep(0.3)
        while piece := response.read(500_000):
            digest.update(piece)
            time.sleep(0.01)
    client.verify(digest.hexdigest(), blob_sha256(size), size)


def http2_streams(client: Client) -> None:
    """Side by side: an upload, a refusal, and a download that stalls and is then reset or abandoned."""
    peer, host = client.http2(), f"decrypted.test:{HTTP2_PORT}"
    peer.stalled.add(stalled := peer.request(host, "/endless"))
    upload, data = peer.request(host, "/", "POST", end=False), bytes(client.size())
    while data := data[peer.send(upload, data) :]:
        peer.step()
    peer.h2.end_stream(upload)
    refused = peer.fetch(host, "/", "DELETE")
    expect(refused.outcome, (403, "method_not_allowed"), "the refusal")
    client.refusal_ids.append(refused.headers["x-egressguard-id"])
    expect(peer.finished(upload).body, HELLO, "the answer")
    if client.chance.random() < 0.5:
        peer.h2.reset_stream(stalled)
        peer.flush()


def revoked(client: Client) -> None:
    """A tunnel that a reload may refuse or cut. What does come back must be right."""
    sock, target = client.connect(), f"{FICKLE_HOST}:{ECHO_PORT}"
    reply = wire.ask(sock, "CONNECT", target, target)
    if reply.status != 200:
        client.refused(reply, "host_not_allowed")
        return
    with suppress(ConnectionError):
        for count in range(30):
            sock.sendall(bytes([128 + count]))
            if not (echo := sock.recv(1)):
                return
            expect(echo[0], 128 + count, "the echo")
            time.sleep(0.02)


# How often each is chosen.
MIX: dict[Callable[[Client], None], int] = {
    raw_tunnel: 12,
    tls_tunnel: 8,
    socks5: 10,
    plain_http: 12,
    http_in_tunnel: 6,
    decrypted: 8,
    http2_streams: 5,
    websocket: 6,
    refused_host: 12,
    refused_inside: 4,
    malformed: 8,
    aborted: 12,
    slow_reader: 1,
    revoked: 1,
}
