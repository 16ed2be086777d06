"""A client that sends exactly the bytes that a test gives it."""

import io
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPResponse

ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"


@dataclass
class Reply:
    status: int
    phrase: str
    headers: Message
    body: bytes

    @property
    def reason(self):
        return self.headers.get("X-Deny-Reason")

    @property
    def id(self):
        return self.headers.get("X-Egressguard-Id")

    @property
    def outcome(self):
        return self.status, self.reason


class _Unbuffered:
    """Leaves in the socket whatever follows the reply."""

    def __init__(self, sock):
        self._sock = sock

    def makefile(self, mode):
        return io.BufferedReader(self._sock.makefile(mode, buffering=0), 1)


def read_reply(sock, method="GET"):
    response = HTTPResponse(_Unbuffered(sock), method=method)
    response.begin()
    tunnel = method == "CONNECT" and response.status == 200
    body = b"" if tunnel or response.status == 101 else response.read()
    response.close()
    return Reply(response.status, response.reason, response.headers, body)


def head(method, target, host, headers=None):
    lines = [f"{method} {target} HTTP/1.1", *([f"Host: {host}"] if host else [])]
    lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
    return "\r\n".join([*lines, "", ""]).encode()


def ask(sock, method, target, host, headers=None, body=None):
    length = {} if body is None else {"Content-Length": len(body)}
    sock.sendall(head(method, target, host, length | (headers or {})) + (body or b""))
    return read_reply(sock, method)


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        piece = sock.recv(size - len(data))
        assert piece, f"the stream ended after {len(data)} of {size} bytes"
        data += piece
    return bytes(data)


def read_until(sock, mark):
    data = b""
    while not data.endswith(mark):
        data += read_exactly(sock, 1)
    return data


def read_to_end(sock):
    """All that comes before a close or a reset. A timeout is an error."""
    data = bytearray()
    with suppress(ConnectionError, ssl.SSLError):
        while piece := sock.recv(256 * 1024):
            data += piece
    return bytes(data)


def connect(address, timeout=10):
    """`address` is a port on loopback, a (host, port) pair or a Unix socket's path."""
    if isinstance(address, int | tuple):
        sock = socket.create_connection(
            ("127.0.0.1", address) if isinstance(address, int) else address, timeout
        )
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(timeout)
    sock.connect(str(address))
    return sock


@contextmanager
def forwarded(open_other_end):
    """A port on loopback whose first connection is joined to the socket that `open_other_end()` gives."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve():
        with suppress(OSError), listener.accept()[0] as near:
            far = open_other_end()
            threading.Thread(target=copy, args=(near, far), daemon=True).start()
            copy(far, near)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def real_hello(name):
    """The ClientHello that this machine's OpenSSL sends."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def _vector(data, width):
    return len(data).to_bytes(width) + data


def extension(kind, data):
    return kind.to_bytes(2) + _vector(data, 2)


def server_names(*names):
    return extension(0, _vector(b"".join(b"\0" + _vector(name, 2) for name in names), 2))


def built_hello(*extensions, record_size=16384, record_version=b"\x03\x01"):
    """A ClientHello with these extensions, in records of at most `record_size` bytes."""
    body = (
        b"\x03\x03"
        + bytes(32)
        + b"\0"
        + _vector(b"\x13\x01", 2)
        + b"\x01\0"
        + _vector(b"".join(extensions), 2)
    )
    message = b"\x01" + _vector(body, 3)
    pieces = (message[start : start + record_size] for start in range(0, len(message), record_size))
    return b"".join(b"\x16" + record_version + _vector(piece, 2) for piece in pieces)


def wait_for(condition, seconds=15, what="the condition"):
    """Returns the first true value of `condition()`. The limit is generous: no test measures time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value
