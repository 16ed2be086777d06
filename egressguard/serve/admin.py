"""The admin address: a small HTTP server. It is read-only, except for the page's answers under --ask."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import parse_qsl

from egressguard.core.policy.hosts import Host, read_authority, socket_address
from egressguard.core.policy.problems import BadValue
from egressguard.core.wire.attempt import Refusal, invalid
from egressguard.core.wire.http1 import HeadBuffer, read_request_head, write_response_head
from egressguard.core.wire.messages import RequestHead, ResponseHead

logger = logging.getLogger(__name__)

MOST_CONNECTIONS = 64
_LONGEST_HEAD = 16 * 1024
_SECONDS_TO_ASK = 5
_SECONDS_TO_READ = 30
_STEPS_TO_FINISH, _STEP_SECONDS = 50, 0.02


@dataclass(frozen=True, slots=True)
class AdminRequest:
    path: str
    query: Mapping[str, str]
    # Names in lower case.
    headers: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class AdminResponse:
    body: bytes
    status: int = 200
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = field(default_factory=dict)


_FOREIGN_HOST = AdminResponse(
    b"The guard does not answer to this host name. Ask by its address or as localhost,\n"
    b"or give the guard the name with --admin-host or EGRESSGUARD_ADMIN_HOST.\n",
    421,
)

type Route = Callable[[AdminRequest], Awaitable[AdminResponse]]


async def _alive(_request: AdminRequest) -> AdminResponse:
    """For a liveness probe: the serving loop answers, which is all that a restart could fix."""
    return AdminResponse(b"ok\n")


async def _read_request(reader: asyncio.StreamReader) -> RequestHead:
    """Raises Refusal. No route takes a body, and the connection closes after one response."""
    buffer, head = HeadBuffer(_LONGEST_HEAD), None
    while head is None:
        if not (data := await reader.read(_LONGEST_HEAD)):
            raise invalid("it ended early")
        head = buffer.feed(data)
    request = read_request_head(head)
    # With two Host headers, the check against DNS rebinding could read one and a route the other.
    hosts = request.fields.get(b"host", [])
    if len(hosts) > 1 or (not hosts and request.version == "1.1"):
        raise invalid("it needs exactly one Host header")
    return request


class AdminServer:
    def __init__(self, names: Collection[Host] = ()) -> None:
        """`names` are those of --admin-host."""
        self._names = names
        self.routes: dict[str, Route] = {"/livez": _alive}
        # These take POST and nothing else, so that no link or image can set them off.
        self.actions: dict[str, Route] = {}
        self._waiting: dict[asyncio.StreamWriter, None] = {}

    async def serve(self, listener: socket.socket) -> None:
        """Until cancelled."""
        server = await asyncio.start_server(self._serve_connection, sock=listener)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            for writer in self._waiting:
                writer.transport.abort()

    async def finish(self) -> None:
        """Gives open connections a moment to get their responses."""
        for _ in range(_STEPS_TO_FINISH):
            await asyncio.sleep(_STEP_SECONDS)
            if not self._waiting:
                return

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest connection is closed, so that idle connections cannot lock the scraper out.
        if len(self._waiting) >= MOST_CONNECTIONS:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.transport.abort()
        self._waiting[writer] = None
        try:
            with suppress(OSError, Refusal):
                await self._answer(reader, writer)
        finally:
            self._waiting.pop(writer, None)
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with asyncio.timeout(_SECONDS_TO_ASK):
            request = await _read_request(reader)
        host = request.fields.get(b"host", [b""])[0].decode("latin-1")
        expected = self._is_expected(host, writer.get_extra_info("sockname")[0])
        response = await self._route(request) if expected else _FOREIGN_HOST
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "Connection": "close",
            **response.headers,
        }
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        head = ResponseHead("1.1", fields, response.status, HTTPStatus(response.status).phrase.encode())
        writer.write(write_response_head(head) + (b"" if request.method == "HEAD" else response.body))
        writer.close()
        async with asyncio.timeout(_SECONDS_TO_READ):
            await writer.wait_closed()

    def _is_expected(self, host_header: str, local_address: str) -> bool:
        """A web page can point its own name at this address (DNS rebinding), and then read the answers.

        Its requests still carry that name. Beyond loopback, only the operator can tell us our own names.
        """
        if not host_header or not (self._names or socket_address(local_address).is_loopback):
            return True
        try:
            host, _ = read_authority(host_header)
        except BadValue:
            return False
        return not isinstance(host, str) or host == "localhost" or host in self._names

    async def _route(self, request: RequestHead) -> AdminResponse:
        path, _, query = request.target.decode("latin-1").partition("?")
        route = self.actions.get(path) or self.routes.get(path)
        if path in self.actions:
            if request.method != "POST":
                return AdminResponse(b"This takes only POST.\n", 405, headers={"Allow": "POST"})
        elif request.method not in ("GET", "HEAD"):
            return AdminResponse(b"This address is read-only.\n", 405, headers={"Allow": "GET, HEAD"})
        if not route:
            return AdminResponse(b"Not found. Try /metrics or /healthz.\n", 404)
        headers = {name.decode().lower(): value.decode("latin-1") for name, value in request.headers}
        try:
            return await route(AdminRequest(path, dict(parse_qsl(query)), headers))
        except Exception:
            logger.exception("the admin route %s failed", path)
            return AdminResponse(b"Internal error.\n", 500)
