"""Uploads through several guards that share a store, counted where they arrive."""

from contextlib import suppress

from tests.lab import wire

PORT = 7000
LIMIT = 1_000_000
POLICY = f"""
allow:
  - {{host: free.test, ports: [80, {PORT}], protocol: tcp}}
  - {{host: raw.test, ports: [{PORT}], protocol: tcp, upload_limit: {LIMIT}/hour}}
  - {{host: http.test, upload_limit: {LIMIT}/hour}}
  - {{host: slow.test, rate_limit: 10/hour}}
"""


class Sink:
    def __init__(self, lab):
        self._lab = lab
        self._pieces = []
        lab.serve(self._read, port=PORT)

    def _read(self, connection):
        while data := connection.recv(65536):
            self._pieces.append(len(data))
        connection.sendall(b"end")

    @property
    def received(self):
        return sum(self._pieces) + sum(seen.body_size for seen in self._lab.origin.requests)


def sent(*guards):
    """By the guards' own count. Less may arrive: the reset that ends an upload drops what is on its way."""
    return sum(guard.metric("egressguard_bytes_total", direction="up") for guard in guards)


def start_upload(guard, host, sock=None):
    """A function that sends 10,000 bytes more, and its socket. `host` is raw.test or http.test."""
    sock = sock or guard.socket()
    if host == "raw.test":
        assert wire.ask(sock, "CONNECT", f"{host}:{PORT}", None).status == 200
        piece = bytes(10_000)
    else:
        piece = b"2710\r\n" + bytes(10_000) + b"\r\n"
        sock.sendall(wire.head("POST", f"http://{host}/upload", host, {"Transfer-Encoding": "chunked"}))
    return lambda: sock.sendall(piece), sock


def upload_until_refused(guard, host, sock=None):
    with suppress(OSError, AssertionError):
        send, sock = start_upload(guard, host, sock)
        for _ in range(2 * LIMIT // 10_000):
            send()
        wire.read_to_end(sock)
