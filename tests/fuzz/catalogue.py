"""Each target, with inputs to start from and words for the fuzzer to try."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.fuzz import (
    flow_targets,
    handshake_targets,
    http_targets,
    name_targets,
    operation_targets,
    package_targets,
)
from tests.lab.wire import built_hello, extension, real_hello, server_names


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], None]
    longest: int
    seeds: list[bytes]
    words: tuple[bytes, ...] = ()


_HTTP_WORDS = (
    *(b"\r\n", b"\n", b"\r\n\r\n", b"\r\n ", b"HTTP/1.0", b"HTTP/1.1", b"CONNECT", b"HEAD", b"OPTIONS *"),
    *(b"http://", b"https://", b"a.test", b"[::1]", b"close", b"chunked", b"websocket", b"h2c", b"json"),
    *(b"\r\nHost: a.test", b"\r\nContent-Length: 5", b"\r\nTransfer-Encoding: chunked", b"\r\nUpgrade: "),
    *(b"\r\nConnection: ", b"\r\nAuthorization: x", b"\r\nX_Api_Key: x", b"\r\nProxy-Authorization: Basic "),
    *(b"content-length", b"transfer_encoding", b"host", b"101", b"204", b"304", b"x" * 100),
)
_REQUESTS = [
    b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\nProxy-Authorization: Basic dTpw\r\n\r\n\x16\x03",
    b"GET http://a.test/x?y=1 HTTP/1.1\r\nHost: a.test\r\nAccept: application/json\r\n\r\n",
    b"POST http://a.test:8080/ HTTP/1.1\r\nHost: a.test:8080\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"PUT /caf\xc3\xa9 HTTP/1.1\r\nHost: A.test.\r\nContent-Length: 2\r\nAuthorization: mine\r\n\r\nhi",
    b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade, x-a\r\nUpgrade: websocket\r\nX-A: b\r\n\r\n",
    b"\r\nHEAD http://0x7f.1 HTTP/1.0\n\n",
    b"GET http://user:word@[::1]:80/ HTTP/1.1\r\n\r\n",
]
_RESPONSES = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nX-Long: a\r\n b\r\n\r\nhi",
    b"HTTP/1.1 200\r\nTransfer-Encoding: chunked\r\nConnection: transfer-encoding\r\n\r\n",
    b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
    b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    b"HTTP/1.0 404 No\n\n",
]
_HTTP2_HEAD = b":method\xffPOST\xff:scheme\xffhttps\xff:authority\xffa.test\xff:path\xff/x?y"
_HTTP2_BLOCKS = [
    _HTTP2_HEAD,
    _HTTP2_HEAD + b"\xffhost\xffa.test\xffte\xfftrailers\xffcontent-length\xff2\xff",
]
_BODIES = [
    b"5\r\nhello\r\n0\r\n\r\nGET",
    b"A;name=value\r\n0123456789\r\n1 \r\nx\r\n000\r\nDigest: a\r\n b\r\nX_Api_Key: c\r\n\r\n",
]
_SOCKS = [
    b"\x01\x00\x05\x01\x00\x03\x06a.test\x01\xbbrest",
    b"\x02\x00\x02\x01\x01u\x02pw\x05\x01\x00\x01\xc0\x00\x02\x01\x00\x50",
    b"\x01\x00\x05\x02\x00\x04" + bytes(15) + b"\x01\x00\x50",
]
_HELLOS = [
    real_hello("a.test"),
    real_hello(None),
    built_hello(server_names(b"a.test")),
    built_hello(extension(21, bytes(9)), server_names(b"A.TEST."), record_size=20),
    built_hello(server_names(b"a.test", b"b.test")),
    built_hello(server_names(b"b\r\nX: y")),
]
_HOSTS = [
    "API.example.com.:0443",
    "bücher.example",
    "0x7f.1",
    "0300.0.2.1:80",
    "[::ffff:192.0.2.1]:1",
    "①。②",
]
_HOST_WORDS = tuple(
    word.encode() for word in ("xn--", "0x", "::", "。", "\u00ad", "ß", "０", "\u200d", "%25")
)
_PATHS = ["/acme/a/b.git", "/acme/%252e%252e/x", "/acme/a;v=1/%2f", "/acme/\\..", "/acme/*/caf%C3%A9/**"]
_PATH_WORDS = tuple(word.encode() for word in ("..", "%2e", "%25", "%2f", "%5c", "%3b", "%c0%ae", "‥", "／"))

TARGETS = {
    "request": Target(http_targets.request, 400, _REQUESTS, _HTTP_WORDS),
    "http2_request": Target(
        http_targets.http2_request, 400, _HTTP2_BLOCKS, (*_HTTP_WORDS, b"\xff", b":path")
    ),
    "response": Target(http_targets.response, 400, _RESPONSES, _HTTP_WORDS),
    "flow": Target(flow_targets.flow, 400, _REQUESTS, _HTTP_WORDS),
    "edited_flow": Target(flow_targets.edited_flow, 200, flow_targets.EDITS, (*_HTTP_WORDS, b"\xff")),
    "chunked": Target(http_targets.chunked, 128, _BODIES, (*_HTTP_WORDS, b"0\r\n", b";", b"f" * 16)),
    "socks": Target(handshake_targets.socks, 800, _SOCKS, _HOST_WORDS),
    "client_hello": Target(handshake_targets.client_hello, 2500, _HELLOS, (server_names(b"b.test"),)),
    "opening": Target(handshake_targets.opening, 2500, [*_HELLOS, *_REQUESTS[:2], b"PRI * ", b"SSH-2.0-x"]),
    "host": Target(name_targets.host, 1100, [text.encode() for text in _HOSTS], _HOST_WORDS),
    "path": Target(name_targets.path, 200, [text.encode() for text in _PATHS], _PATH_WORDS),
    "git": Target(operation_targets.git, 400, operation_targets.PUSHES, operation_targets.WORDS),
    "graphql": Target(operation_targets.graphql, 200, operation_targets.QUERIES, operation_targets.WORDS),
    "mcp": Target(operation_targets.mcp, 200, operation_targets.CALLS, operation_targets.WORDS),
    "model_api": Target(
        operation_targets.model_api, 300, operation_targets.MODEL_REQUESTS, operation_targets.WORDS
    ),
    "package_path": Target(package_targets.package_path, 120, package_targets.PATHS, package_targets.WORDS),
    "json_stream": Target(
        package_targets.json_stream, 200, package_targets.NPM_DOCUMENTS, package_targets.WORDS
    ),
    "python_index": Target(
        package_targets.python_index, 300, package_targets.PYTHON_INDEXES, package_targets.WORDS
    ),
    "npm_index": Target(package_targets.npm_index, 250, package_targets.NPM_DOCUMENTS, package_targets.WORDS),
    "cargo_index": Target(
        package_targets.cargo_index, 200, package_targets.CARGO_INDEXES, package_targets.WORDS
    ),
    "secrets": Target(operation_targets.secrets, 200, operation_targets.LEAKS, operation_targets.WORDS),
}
