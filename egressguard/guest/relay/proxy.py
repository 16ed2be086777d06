"""Speaking to the proxy as a client."""

from __future__ import annotations

import argparse
import base64
import os
import socket
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

from egressguard.guest.relay.text import MOST_HEAD, escaped, joined

DEFAULT_SOCKET = "/run/egressguard/proxy.sock"
DEFAULT_LISTEN = "127.0.0.1:3128"
PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")


def host_and_port(text: str) -> tuple[str, int]:
    """Splits HOST:PORT at the last colon, because ssh writes an IPv6 address without brackets."""
    host, _, port = text.rpartition(":")
    host = host.strip("[]")
    if not (host and text.isprintable() and " " not in text and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"'{escaped(text)}' is not HOST:PORT")
    try:
        return host.encode("idna").decode(), int(port)
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"'{escaped(host)}' is not a valid host") from None


def login_header(name_and_password: bytes) -> str:
    return f"Proxy-Authorization: Basic {base64.b64encode(name_and_password).decode()}\r\n"


def _is_captured() -> bool:
    """Whether a capturing relay has the usual port, which its resolver then has too."""
    with suppress(OSError), open("/proc/net/udp") as table:
        return any(line.split()[1] in ("0100007F:0C38", "7F000001:0C38") for line in table)
    return False


class Proxy:
    """The environment's proxy, or a capturing relay. Raises ValueError, whose text never holds the token."""

    def __init__(self) -> None:
        name = next((name for name in PROXY_VARIABLES if os.environ.get(name)), None)
        if not name and not _is_captured():
            raise ValueError("HTTPS_PROXY is not set")
        text = os.environ[name].strip() if name else DEFAULT_LISTEN
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            self.address = host_and_port(f"{url.hostname or ''}:{url.port or 80}")
        except (ValueError, argparse.ArgumentTypeError):
            url = None
        if not url or url.scheme != "http":
            raise ValueError(f"{name} is not a URL like http://{DEFAULT_LISTEN}")
        self.login = ""
        if url.username or url.password:
            self.login = login_header(unquote_to_bytes(os.fsencode(f"{url.username}:{url.password or ''}")))

    def __str__(self) -> str:
        return joined(*self.address)

    def send(self, method: str, target: str, host: str, timeout: float, more: str = "") -> socket.socket:
        """A new connection on which this request has been sent. `more` is whole header lines."""
        sock = socket.create_connection(self.address, timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{self.login}{more}\r\n".encode())
        except OSError:
            sock.close()
            raise
        return sock


class Head:
    """A reply's head, read a byte at a time so that nothing after it is taken. Raises OSError."""

    def __init__(self, sock: socket.socket) -> None:
        data = bytearray()
        while not data.endswith((b"\n\r\n", b"\n\n")):
            if not (byte := sock.recv(1)):
                raise OSError("the connection closed without a reply")
            data += byte
            if len(data) > MOST_HEAD or not b"HTTP/".startswith(data[:5]):
                raise OSError("the reply is not HTTP")
        first, *lines = (line.strip() for line in data.decode("latin-1").split("\n"))
        status, _, phrase = first.partition(" ")[2].partition(" ")
        if not (len(status) == 3 and status.isdecimal()):
            raise OSError("the reply is not HTTP")
        self.status, self.phrase = int(status), escaped(phrase[:400])
        fields = (line.partition(":") for line in lines)
        self.headers = {name.lower(): escaped(value.strip()[:400]) for name, _, value in fields}

    def __str__(self) -> str:
        return f"{self.status} {self.phrase}".strip()
