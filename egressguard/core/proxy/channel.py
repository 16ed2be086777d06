"""The interfaces through which an exchange uses HTTP/1, HTTP/2 and mitmproxy in the same way."""

from collections.abc import Callable
from typing import Protocol

from egressguard.core.net.stream import Disconnected
from egressguard.core.wire.attempt import Attempt
from egressguard.core.wire.messages import Headers, RequestHead, ResponseHead


class Body:
    """A message's body, read piece by piece. This base class has all of it at hand."""

    def __init__(self, data: bytes = b"") -> None:
        self._data = data
        # The whole size, UNKNOWN_SIZE or UNTIL_CLOSE.
        self.size = len(data)
        # Set once `read` has returned nothing.
        self.trailers: Headers = []

    @property
    def ready(self) -> bool:
        """Whether `read` has bytes at hand, which can then go out in one packet with the head."""
        return bool(self._data)

    async def read(self) -> bytes:
        """The next piece, or nothing at the end. A cancelled call loses no data."""
        data, self._data = self._data, b""
        return data


class Client(Protocol):
    """The client's end of one exchange. Its methods raise Disconnected."""

    def body(self, size: int) -> Body: ...

    async def send(self, head: ResponseHead, body: Body) -> None: ...

    def when_closed(self, callback: Callable[[bool], None]) -> None:
        """Call back when the client stops sending. The argument says if it might still be listening."""


class Origin(Protocol):
    """The origin's end of one exchange. Its failures are Refusals, since the client is to be told."""

    # The connection is TLS, and the origin's certificate is valid for the host.
    verified: bool

    async def send(self, head: RequestHead | None, body: Body) -> None:
        """It returns early if the origin stops reading, as an answer may still come.

        There is no `head` for the bytes of a WebSocket.
        """

    async def receive(self, method: str) -> tuple[ResponseHead, Body]: ...

    def when_closed(self, callback: Callable[[], object]) -> None: ...

    def half_close(self) -> None: ...

    def release(self) -> None:
        """Called when the exchange is over, whether or not it was completed."""


class Killed(Disconnected):
    """Another addon has ended the flow. For a CONNECT, it may have left a response."""

    def __init__(self, response: bytes = b"") -> None:
        self.response = response


class Flow(Protocol):
    """One request or CONNECT as other mitmproxy addons see it. Their changes are judged again."""

    async def connect(self) -> RequestHead | None:
        """The CONNECT, if an addon changed it. Raises Killed."""

    async def request(self, head: RequestHead, body: Body) -> tuple[RequestHead | None, Body]:
        """The head, if an addon changed it, and the body to send. Raises Killed."""

    def answer(self) -> tuple[ResponseHead, Body] | None:
        """The response that an addon gave in the origin's place."""

    async def response(self, head: ResponseHead, body: Body) -> tuple[ResponseHead, Body]:
        """Raises Killed."""

    def end(self, error: BaseException | None) -> None: ...


# Makes the flow for an attempt, given its head if that could be read. Only the addon has one.
type Flows = Callable[[Attempt, RequestHead | None], Flow]
