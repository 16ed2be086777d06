"""The admin address: a small HTTP server. It is read-only, but for the page's answers under --ask."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from egressguard.core.policy.hosts import Host, read_authority, socket_address
from egressguard.core.policy.problems import BadValue

if TYPE_CHECKING:
    import h11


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
    """For a liveness probe: the serving loop answers, which is all that a restart could mend."""
    return AdminResponse(b"ok\n")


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
        server = await asyncio.start_server(self._converse, sock=listener)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            for writer in self._waiting:
                writer.transport.abort()

    async def finish(self) -> None:
        """Give those who have connected a moment to get their answers."""
        for _ in range(_STEPS_TO_FINISH):
            await asyncio.sleep(_STEP_SECONDS)
            if not self._waiting:
                return

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        import h11

        # The oldest gives way, so that idle connections cannot lock the scraper out.
        if len(self._waiting) >= MOST_CONNECTIONS:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.transport.abort()
        self._waiting[writer] = None
        try:
            with suppress(OSError, h11.ProtocolError):
                await self._answer(reader, writer)
        finally:
            self._waiting.pop(writer, None)
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        import h11

        connection = h11.Connection(h11.SERVER, _LONGEST_HEAD)
        async with asyncio.timeout(_SECONDS_TO_ASK):
            while (request := connection.next_event()) is h11.NEED_DATA:
                connection.receive_data(await reader.read(_LONGEST_HEAD))
        if not isinstance(request, h11.Request):
            return
        host = dict(request.headers).get(b"host", b"").decode("latin-1")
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
        phrase = HTTPStatus(response.status).phrase
        head = h11.Response(status_code=response.status, reason=phrase, headers=list(headers.items()))
        writer.write((connection.send(head) or b"") + (b"" if request.method == b"HEAD" else response.body))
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

    async def _route(self, request: "h11.Request") -> AdminResponse:
        path, _, query = request.target.decode("latin-1").partition("?")
        route = self.actions.get(path) or self.routes.get(path)
        if path in self.actions:
            if request.method != b"POST":
                return AdminResponse(b"This takes only POST.\n", 405, headers={"Allow": "POST"})
        elif request.method not in (b"GET", b"HEAD"):
            return AdminResponse(b"This address is read-only.\n", 405, headers={"Allow": "GET, HEAD"})
        if not route:
            return AdminResponse(b"Not found. Try /metrics or /healthz.\n", 404)
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        try:
            return await route(AdminRequest(path, dict(parse_qsl(query)), headers))
        except Exception:
            logger.exception("the admin route %s failed", path)
            return AdminResponse(b"Internal error.\n", 500)
