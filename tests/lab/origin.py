"""A real HTTP and HTTPS server that remembers what reached it."""

import hashlib
import json
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from tests.lab.servers import TcpServer

HTTP_PORTS = (80, 8080)
HTTPS_PORTS = (443, 8443)
BLOCK = hashlib.shake_128(b"lab").digest(1024 * 1024)


def blob(size):
    """The pieces of the body that /bytes/SIZE sends."""
    for start in range(0, size, len(BLOCK)):
        yield BLOCK[: size - start]


def blob_sha256(size):
    digest = hashlib.sha256()
    for piece in blob(size):
        digest.update(piece)
    return digest.hexdigest()


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    address: str
    # Both grow as the body is read.
    body_size: int = 0
    trailers: bytes = b""


class Handler(BaseHTTPRequestHandler):
    """Given to each route. `server` is the Origin."""

    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._dispatch
        raise AttributeError(name)

    def _dispatch(self):
        self.seen = Seen(self.command, self.path, self.headers, self.connection.getsockname()[0])
        self.server.requests.append(self.seen)
        path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query))
        prefix = max(
            (each for each in list(self.server.routes) if path.startswith(each)), key=len, default=None
        )
        (self.server.routes[prefix] if prefix else _greet)(self)

    def body(self):
        """The request's body, piece by piece."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield from self._exactly(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline() or b"0", 16):
            yield from self._exactly(size)
            self.rfile.readline()
        while (line := self.rfile.readline()).strip():
            self.seen.trailers += line

    def _exactly(self, size):
        while size:
            piece = self.rfile.read1(min(size, len(BLOCK)))
            if not piece:
                raise ConnectionError("the body was cut")
            size -= len(piece)
            self.seen.body_size += len(piece)
            yield piece

    def reply(self, body=b"", status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _greet(handler):
    for _ in handler.body():
        pass
    handler.reply(handler.server.greeting)


def _bytes(handler):
    size = int(handler.path.rpartition("/")[2])
    handler.reply(headers={"Content-Length": size})
    if handler.command != "HEAD":
        for piece in blob(size):
            handler.wfile.write(piece)


def _upload(handler):
    digest = hashlib.sha256()
    for piece in handler.body():
        digest.update(piece)
    handler.reply(json.dumps({"size": handler.seen.body_size, "sha256": digest.hexdigest()}).encode())


def _redirect(handler):
    handler.reply(status=302, headers={"Location": handler.query["to"]})


def _websocket(handler):
    """Switches, then echoes bytes. The guard does not read frames, so there need be none."""
    handler.wfile.write(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    )
    handler.close_connection = True
    while data := handler.rfile.read1(len(BLOCK)):
        handler.wfile.write(data)


class Origin:
    """Listens on ports 80, 8080, 443 and 8443 of each address. `routes` maps a path prefix to a function."""

    def __init__(self, pki, addresses, greeting):
        self.greeting = greeting
        self._connections = []
        self.requests = []
        self.routes = {}
        self._tls = pki.server_context()
        self._servers = []
        self.reset()
        for address in addresses:
            for serve, ports in ((self.serve_http, HTTP_PORTS), (self.serve_https, HTTPS_PORTS)):
                self._servers += [TcpServer(serve, address, port, self._connections) for port in ports]

    @property
    def connections(self):
        for server in self._servers:
            server.catch_up()
        return self._connections

    def reset(self):
        self.connections.clear()
        self.requests.clear()
        self.routes = {
            "/bytes/": _bytes,
            "/upload": _upload,
            "/redirect": _redirect,
            "/websocket": _websocket,
        }

    def serve_http(self, connection):
        Handler(connection, ("client", 0), self)

    def serve_https(self, connection, context=None):
        with (context or self._tls).wrap_socket(connection, server_side=True) as secured:
            self.serve_http(secured)
