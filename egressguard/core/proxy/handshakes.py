"""Reading the destination from a SOCKS5 client, or from a connection that a firewall redirected to us."""

import time
from contextlib import suppress

from egressguard.core.net.stream import Stream
from egressguard.core.policy.hosts import Endpoint, read_host, split_authority
from egressguard.core.policy.request import Request
from egressguard.core.wire import socks5
from egressguard.core.wire.attempt import Attempt, RecordedRefusal, invalid, too_slow
from egressguard.core.wire.client_hello import HANDSHAKE, HelloReader
from egressguard.core.wire.http1 import HeadBuffer, read_request_head, starts_like_request
from egressguard.core.wire.refusals import TLS_ALERT, http1_response

# A redirected client that says nothing for this long may be waiting for the server to speak first.
_SILENCE_SECONDS = 1.0


class Socks5:
    def __init__(self, stream: Stream, attempt: Attempt) -> None:
        self.attempt = attempt
        self._stream = stream
        self.accepted = socks5.SUCCEEDED
        self._handshake = socks5.SocksHandshake(attempt)

    async def read_destination(self, deadline: float) -> bool:
        while not self._handshake.done:
            self._stream.write(self._handshake.feed(await _more(self._stream, deadline)))
        self._stream.unread(self._handshake.rest)
        return True

    def answer(self, refusal: RecordedRefusal | None) -> bytes:
        return self._handshake.answer(refusal) if refusal else b""


class Transparent:
    """The destination is the name in the SNI or the Host header. Without one, it is the original address."""

    accepted = b""

    def __init__(self, stream: Stream, attempt: Attempt, original: Endpoint, limit: int) -> None:
        self.attempt = attempt
        self._stream = stream
        self._original = original
        self._limit = limit
        self._data = b""

    async def read_destination(self, deadline: float) -> bool:
        attempt, (address, port) = self.attempt, self._original
        attempt.method, attempt.asked, attempt.request = "CONNECT", str(address), Request(address, port)
        with suppress(TimeoutError):
            self._data = await self._stream.read(min(deadline, time.monotonic() + _SILENCE_SECONDS))
        if self._data and (name := await self._read_name(deadline)):
            attempt.asked = name
            try:
                attempt.request = Request(read_host(name), port)
            except ValueError:
                raise invalid("its host is malformed") from None
        # The tunnel checks these bytes again, as it does after a CONNECT.
        self._stream.unread(self._data)
        return True

    async def _read_name(self, deadline: float) -> str | None:
        if self._data[:2] in (bytes([HANDSHAKE, 3]), bytes([HANDSHAKE])):
            hello = HelloReader(self._limit)
            while (names := hello.read(self._data)) is None:
                self._data += await _more(self._stream, deadline)
        elif starts_like_request(self._data) and b" HTTP/1." in self._data.partition(b"\n")[0]:
            buffer, data = HeadBuffer(self._limit), self._data
            while not (head := buffer.feed(data)):
                self._data += (data := await _more(self._stream, deadline))
            hosts = read_request_head(head).fields.get(b"host", [])
            return split_authority(hosts[0].decode(errors="backslashreplace"))[0] if hosts else None
        else:
            return None
        return names[0].decode(errors="backslashreplace") if names else None

    def answer(self, refusal: RecordedRefusal | None) -> bytes | None:
        if refusal and self._data.startswith(bytes([HANDSHAKE])):
            return TLS_ALERT
        return http1_response(refusal) if refusal and b" HTTP/1." in self._data else None


async def _more(stream: Stream, deadline: float) -> bytes:
    try:
        if data := await stream.read(deadline):
            return data
    except TimeoutError:
        raise too_slow() from None
    raise invalid("the client closed before it was complete")
