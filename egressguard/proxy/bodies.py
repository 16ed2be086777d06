"""Bodies that are held back, searched for secrets, or rewritten on their way through."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from egressguard.net.quota import Share
from egressguard.policy.reasons import Reason
from egressguard.protocols.attempt import Refusal
from egressguard.protocols.codings import BadCoding, Decoder
from egressguard.protocols.messages import Headers
from egressguard.protocols.refusals import unreadable_response
from egressguard.protocols.secrets import Scanner, SecretSet
from egressguard.proxy.channel import Body

_PIECE = 256 * 1024


class Allowance:
    """What one exchange holds in memory, drawn from its client's share of the bound on all held bodies."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._held = 0

    def resize(self, size: int) -> None:
        """Raises Refusal if there is no room to grow."""
        if size <= self._held:
            self._share.add(size - self._held)
        elif not self._share.take(size - self._held):
            advice = "Send fewer large requests at once, and try again."
            raise Refusal(Reason.TOO_MANY_CONNECTIONS, "too many bodies are being held", advice=advice)
        self._held = size


class HeldBody(Body):
    """A body whose start is read ahead with `hold`, and then given out again by `read`."""

    def __init__(self, body: Body, allowance: Allowance) -> None:
        super().__init__()
        self.size = body.size
        self.held = bytearray()
        self._body = body
        self._allowance = allowance

    async def hold(self) -> bytes:
        """The next piece, or nothing at the end."""
        data = await self._body.read()
        self._allowance.resize(len(self.held) + len(data))
        self.held += data
        return data

    async def discard(self) -> None:
        self.held.clear()
        self._allowance.resize(0)
        while await self._body.read():
            await asyncio.sleep(0)

    @property
    def ready(self) -> bool:
        return bool(self.held) or self._body.ready

    async def read(self) -> bytes:
        if self.held:
            data = bytes(self.held[:_PIECE])
            del self.held[:_PIECE]
            self._allowance.resize(len(self.held))
            return data
        data = await self._body.read()
        self.trailers = self._body.trailers
        return data


def refuse_if_found(source: str | None) -> None:
    if source:
        raise Refusal(Reason.SECRET_IN_REQUEST, source)


def header_text(headers: Headers) -> bytes:
    return b"\0".join([b"%b: %b" % header for header in headers])


class WatchedBody(Body):
    """A request's body, which raises Refusal in place of a piece that holds a secret.

    The end of each piece waits for the next, as a secret may have begun there. How much waits does not
    depend on the secrets, or the sandbox could guess one byte by byte from what arrives.
    """

    def __init__(
        self, body: Body, secrets: SecretSet, decoder: Decoder | None, allowance: Allowance, *, waits: bool
    ) -> None:
        super().__init__()
        self.size = body.size
        self._body = body
        self._secrets = secrets
        self._decoder = decoder
        self._allowance = allowance
        self._decoded_size = 0
        self._as_sent, self._decoded = Scanner(secrets), Scanner(secrets)
        self._reach = secrets.reach if waits else 0
        self._waiting = b""

    async def read(self) -> bytes:
        while data := await self._body.read():
            await self._search(data)
            data = self._waiting + data
            # A finished line goes on, so that a stream of lines is not delayed.
            start = max(0, len(data) - self._reach)
            cut = max(start, data.rfind(b"\n", start) + 1)
            self._waiting = data[cut:]
            if cut:
                return data[:cut]
        self._decoder = None
        self._allowance.resize(0)
        refuse_if_found(self._secrets.find(header_text(self._body.trailers)))
        data, self._waiting, self.trailers = self._waiting, b"", self._body.trailers
        return data

    async def _search(self, data: bytes) -> None:
        refuse_if_found(self._as_sent.find(data))
        decoder, self._decoder = self._decoder, None
        if not decoder:
            return
        # What cannot be decoded is still searched as it is.
        with suppress(BadCoding):
            for piece in decoder.feed(data):
                # Thirty bytes can fill the decoder's window, which stays for as long as the client stalls.
                self._decoded_size += len(piece)
                self._allowance.resize(min(self._decoded_size, decoder.window))
                refuse_if_found(self._decoded.find(piece))
                # A few bytes can expand to gigabytes, and other clients must not wait for that.
                await asyncio.sleep(0)
            self._decoder = decoder


class Filter(Protocol):
    def feed(self, chunk: bytes) -> bytes: ...

    def flush(self) -> bytes: ...


class FilteredBody(Body):
    """A response's body, decoded and passed through each filter in turn."""

    def __init__(
        self,
        body: Body,
        size: int,
        decoder: Decoder,
        filters: Sequence[Filter],
        clean_trailers: Callable[[Headers], Headers],
    ) -> None:
        super().__init__()
        self.size = size
        self._body = body
        self._decoder = decoder
        self._filters = filters
        self._clean_trailers = clean_trailers
        self._pieces: Iterator[bytes] = iter(())
        self._started = self._ended = False

    async def read(self) -> bytes:
        while not self._ended:
            try:
                data = next(self._pieces, None)
            except BadCoding as error:
                raise unreadable_response(str(error)) from None
            if data is not None:
                for each in self._filters:
                    data = each.feed(data)
                if data:
                    return data
            elif chunk := await self._body.read():
                self._pieces, self._started = self._decoder.feed(chunk), True
            else:
                return self._end()
        return b""

    def _end(self) -> bytes:
        if self._started and not self._decoder.finished:
            raise unreadable_response("its compressed body is cut short")
        self._ended, self.trailers = True, self._clean_trailers(self._body.trailers)
        data = b""
        for each in self._filters:
            data = each.feed(data) + each.flush()
        return data
