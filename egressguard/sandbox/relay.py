#!/usr/bin/env python3
"""Pass a loopback port to the guard's Unix socket or vsock port, or pass ssh through the proxy."""

# This file is copied into images alone: standard library only, and Python 3.9 or later.

from __future__ import annotations

import argparse
import base64
import errno
import os
import resource
import selectors
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import unquote_to_bytes, urlsplit

DEFAULT_SOCKET = "/run/egressguard/proxy.sock"
DEFAULT_LISTEN = "127.0.0.1:3128"
PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")

_PIECE = 256 * 1024
_MOST_HEAD = 64 * 1024
# A guard that restarts within this many seconds fails no new connection.
_PATIENCE = 2.0
_TICK = 0.05
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


def escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def explain(error: OSError) -> str:
    return error.strerror or str(error)


def host_and_port(text: str) -> tuple[str, int]:
    """ssh writes an IPv6 address without brackets, so the last colon divides."""
    host, _, port = text.rpartition(":")
    host = host.strip("[]")
    if not (host and text.isprintable() and " " not in text and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"'{escaped(text)}' is not HOST:PORT")
    try:
        return host.encode("idna").decode(), int(port)
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"'{escaped(host)}' is not a valid host") from None


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Proxy:
    """The proxy that the environment names. Raises ValueError, whose text never holds the token."""

    def __init__(self) -> None:
        name = next((name for name in PROXY_VARIABLES if os.environ.get(name)), None)
        if not name:
            raise ValueError("HTTPS_PROXY is not set")
        text = os.environ[name].strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            self.address = host_and_port(f"{url.hostname or ''}:{url.port or 80}")
        except (ValueError, argparse.ArgumentTypeError):
            url = None
        if not url or url.scheme != "http":
            raise ValueError(f"{name} is not a URL like http://{DEFAULT_LISTEN}")
        self._login = ""
        if url.username or url.password:
            pair = unquote_to_bytes(os.fsencode(f"{url.username}:{url.password or ''}"))
            self._login = f"Proxy-Authorization: Basic {base64.b64encode(pair).decode()}\r\n"

    def __str__(self) -> str:
        return joined(*self.address)

    def send(self, method: str, target: str, host: str, timeout: float, more: str = "") -> socket.socket:
        """A new connection on which this request has been sent. `more` is whole header lines."""
        sock = socket.create_connection(self.address, timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n{self._login}{more}\r\n".encode())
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
            if len(data) > _MOST_HEAD or not b"HTTP/".startswith(data[:5]):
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


def _say(message: str, status: int = 1) -> int:
    with suppress(OSError):
        print(f"egressguard relay: {message}", file=sys.stderr, flush=True)
    return status


def pass_stdio(proxy: Proxy, target: str) -> int:
    """Join standard input and output to a tunnel, until the far end closes."""

    def upload() -> None:
        with suppress(OSError):
            while data := os.read(0, _PIECE):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    try:
        sock = proxy.send("CONNECT", target, target, timeout=60)
        head = Head(sock)
        if head.status // 100 != 2:
            return _say(f"the proxy did not open {target}: {head}")
        sock.settimeout(None)
        threading.Thread(target=upload, daemon=True).start()
        while rest := memoryview(sock.recv(_PIECE)):
            while rest:
                rest = rest[os.write(1, rest) :]
    except BrokenPipeError:
        pass
    except OSError as error:
        return _say(f"{target} through the proxy at {proxy}: {explain(error)}")
    return 0


class _End:
    """One of a link's two sockets, and the bytes that it has not yet taken."""

    __slots__ = ("deaf", "ended", "events", "owed", "sock")

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.owed = b""
        self.events = 0
        self.ended = self.deaf = False


class _Link:
    """One client's own connection to the guard. Neither side is read while the other is owed bytes."""

    def __init__(self, relay: Relay, client: socket.socket) -> None:
        self._relay = relay
        self._client = self._guard = _End(client)
        self._deadline = time.monotonic() + _PATIENCE
        self._dial()

    def _dial(self) -> None:
        try:
            self._guard = _End(socket.socket(self._relay.family))
            self._guard.sock.connect(self._relay.address)
        except OSError as error:
            self._dialled(error)
        else:
            self._dialled(None)

    def _dialled(self, error: OSError | None) -> None:
        if error is None:
            self._watch()
        elif error.errno == errno.EINPROGRESS:
            self._relay.watch(self._guard, _WRITE, self._connected)
        else:
            if self._guard is not self._client:
                self._relay.close(self._guard)
            self._guard = self._client
            if time.monotonic() < self._deadline:
                self._relay.later.append(self._dial)
            else:
                self._refuse(error)

    def _connected(self, end: _End, _events: int) -> None:
        self._relay.watch(end, 0, self._connected)
        code = end.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        self._dialled(OSError(code, os.strerror(code)) if code else None)

    def _refuse(self, error: OSError) -> None:
        summary = escaped(f"guard_unavailable: cannot reach {self._relay.name} ({explain(error)})")
        body = f"{summary}\nThe egress guard is down. This is not a refusal by policy: try again later.\n"
        with suppress(OSError):
            self._client.sock.send(
                f"HTTP/1.1 503 {summary}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
                f"Retry-After: 1\r\nConnection: close\r\n\r\n{body}".encode()
            )
            self._client.sock.shutdown(socket.SHUT_WR)
        self._linger()

    def _linger(self) -> None:
        """Closing with input unread sends a reset, and a client still uploading would miss the answer."""

        def discard(end: _End, _events: int) -> None:
            with suppress(OSError):
                if end.sock.recv(_PIECE):
                    return
            self._relay.close(end)

        def expire() -> None:
            if self._client.events and time.monotonic() < deadline:
                self._relay.later.append(expire)
            else:
                self._relay.close(self._client)

        deadline = time.monotonic() + _PATIENCE
        self._relay.watch(self._client, _READ, discard)
        expire()

    def _ready(self, end: _End, events: int) -> None:
        other = self._guard if end is self._client else self._client
        try:
            if events & _WRITE:
                self._pay(end)
            if events & _READ:
                with suppress(BlockingIOError):
                    other.owed = end.sock.recv(_PIECE)
                    end.ended = not other.owed
                    self._pay(other)
        except OSError:
            # Pass the break on as one, so that half a download does not look whole.
            with suppress(OSError):
                self._client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._client.ended = self._guard.ended = True
        self._watch()

    def _pay(self, end: _End) -> None:
        try:
            if not end.owed:
                end.sock.shutdown(socket.SHUT_WR)
            else:
                end.owed = end.owed[end.sock.send(end.owed) :]
        except BlockingIOError:
            pass
        except OSError:
            if end is self._client:
                raise
            # The guard may have stopped listening because it has answered. That must still arrive.
            end.deaf, end.owed = True, b""

    def _watch(self) -> None:
        client, guard = self._client, self._guard
        if guard.ended and (client.ended or guard.deaf):
            self._relay.close(guard)
            if client.ended:
                self._relay.close(client)
            else:
                self._linger()
            return
        for end, other in ((client, guard), (guard, client)):
            reading = 0 if end.ended or other.owed else _READ
            self._relay.watch(end, reading | (_WRITE if end.owed else 0), self._ready)


class Relay:
    """`guard` is a Unix socket's path, or a vsock port of the host. Listens at once; `run` serves."""

    def __init__(self, listen: tuple[str, int], guard: str | int) -> None:
        self.address: str | tuple[int, int]
        if isinstance(guard, int):
            self.family, self.address = socket.AF_VSOCK, (socket.VMADDR_CID_HOST, guard)
        else:
            self.family, self.address = socket.AF_UNIX, guard
        self.name = f"vsock port {guard}" if isinstance(guard, int) else guard
        self.later: list[Callable[[], None]] = []
        self._selector = selectors.DefaultSelector()
        family = socket.AF_INET6 if ":" in listen[0] else socket.AF_INET
        self._listener = _End(socket.create_server(listen, family=family, backlog=4096))
        self._listen()

    def watch(self, end: _End, events: int, ready: Callable[[_End, int], None]) -> None:
        if events:
            (self._selector.modify if end.events else self._selector.register)(end.sock, events, (end, ready))
        elif end.events:
            self._selector.unregister(end.sock)
        end.events = events

    def close(self, end: _End) -> None:
        if end.events:
            self._selector.unregister(end.sock)
        end.events = 0
        end.sock.close()

    def _listen(self) -> None:
        self.watch(self._listener, _READ, self._accept)

    def _accept(self, listener: _End, _events: int) -> None:
        try:
            # Accept only while there is a descriptor for the guard's side too.
            with listener.sock.dup():
                client, _ = listener.sock.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self.watch(listener, 0, self._accept)
            self.later.append(self._listen)
            return
        with suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _Link(self, client)

    def run(self) -> None:
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        due = 0.0
        while True:
            for key, events in self._selector.select(_TICK if self.later else None):
                end, ready = key.data
                # An earlier event of this round may have closed or paused it.
                if events & end.events:
                    ready(end, events & end.events)
            if self.later and time.monotonic() >= due:
                jobs, self.later, due = self.later, [], time.monotonic() + _TICK
                for job in jobs:
                    job()


def _vsock_port(text: str) -> int:
    if not hasattr(socket, "AF_VSOCK"):
        raise argparse.ArgumentTypeError("this Python was built without vsock")
    if not (text.isdecimal() and int(text) < 2**32 - 1):
        raise argparse.ArgumentTypeError(f"'{escaped(text)}' is not a port")
    return int(text)


def main(arguments: Sequence[str] | None = None, name: str | None = None) -> int:
    parser = argparse.ArgumentParser(name, description=__doc__, allow_abbrev=False)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--socket", metavar="PATH", default=DEFAULT_SOCKET, help="the guard's socket (%(default)s)")
    add("--vsock", metavar="PORT", type=_vsock_port, help="a vsock port of this microVM's host")
    add("--stdio", metavar="HOST:PORT", type=host_and_port, help="be ssh's ProxyCommand, through HTTPS_PROXY")
    add("--export", metavar="FILE", help="write this command as one file, for Python 3.9 or later")
    parser.add_argument("--listen", metavar="HOST:PORT", type=host_and_port, help=f"({DEFAULT_LISTEN})")
    options = parser.parse_args(arguments)
    if options.listen and (options.stdio or options.export):
        parser.error("--listen goes with --socket or --vsock")
    listen = options.listen or host_and_port(DEFAULT_LISTEN)
    # As a container's first process, the relay would ignore a signal that has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        if options.stdio:
            return pass_stdio(Proxy(), joined(*options.stdio))
        if options.export:
            with open(__file__, "rb") as source:
                program = source.read()
            with open(options.export, "wb", opener=lambda path, flags: os.open(path, flags, 0o755)) as copy:
                copy.write(program)
            return 0
        Relay(listen, options.socket if options.vsock is None else options.vsock).run()
    except ValueError as error:
        return _say(str(error), 2)
    except OSError as error:
        action = f"write {options.export}" if options.export else f"listen on {joined(*listen)}"
        return _say(f"cannot {action}: {explain(error)}", 2)
    except KeyboardInterrupt:
        pass
    return 0


if __name__ == "__main__":
    sys.exit(main())
