"""Bodies that are held back, searched for secrets, or rewritten on their way through."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from egressguard.core.net.quota import Share
from egressguard.core.policy.reasons import Reason
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.messages import Head, Headers, RequestHead
from egressguard.core.wire.refusals import unreadable_response, unsearchable
from egressguard.decrypt.codings import COMPRESSIONS, BadCoding, Charge, Decoder, Messages, decoder_for_all
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.secrets.search import Scanner, SecretSet
from egressguard.decrypt.work import Work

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

    def add(self, change: int) -> None:
        """Raises Refusal. A job that is being ended may still give back what `resize` has already freed."""
        self.resize(max(0, self._held + change))


class EarningBody(Body):
    """A body whose every piece raises the bound on the work that may be done on its message."""

    def __init__(self, body: Body, work: Work) -> None:
        super().__init__()
        self.size = body.size
        self._body = body
        self._work = work

    @property
    def ready(self) -> bool:
        return self._body.ready

    async def read(self) -> bytes:
        data = await self._body.read()
        self._work.earn(len(data))
        self.trailers = self._body.trailers
        return data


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

    def forget(self) -> None:
        self.held.clear()
        self._allowance.resize(0)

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


def whole_body(head: RequestHead, data: bytes) -> Body:
    """The body to send in place of one that has been read. It sets the length in `head`."""
    if data or b"content-length" in head.fields or head.method == "POST":
        head.drop(b"content-length")
        head.set_headers([*head.headers, (b"Content-Length", b"%d" % len(data))])
    return Body(data)


async def discard(body: Body) -> None:
    while await body.read():
        await asyncio.sleep(0)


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
        self, head: RequestHead, body: Body, secrets: SecretSet, work: Work, allowance: Allowance
    ) -> None:
        super().__init__()
        self.size = body.size
        self._body = body
        self._secrets = secrets
        self._work = work
        self._allowance = allowance
        self._decoder = decoder_to_search(head, allowance.add)
        # Clients also put other things there, such as aws-chunked, after which a body may well not decode.
        self._must_decode = COMPRESSIONS.issuperset(head.codings)
        self._as_sent, self._decoded = Scanner(secrets), Scanner(secrets)
        self._reach = 0 if head.is_message_stream else secrets.reach
        self._waiting = b""
        self._ended = False

    async def read(self) -> bytes:
        await self._work.finish()
        while not (self._data or self._ended):
            data = await self._body.read()
            await self._work.run(partial(self._take, data) if data else self._end)
        data, self._data = self._data, b""
        return data

    def _take(self, data: bytes) -> None:
        self._search(data)
        data = self._waiting + data
        # A finished line goes on, so that a stream of lines is not delayed.
        start = max(0, len(data) - self._reach)
        cut = max(start, data.rfind(b"\n", start) + 1)
        self._data, self._waiting = data[:cut], data[cut:]

    def _end(self) -> None:
        self._decoder = None
        self._allowance.resize(0)
        refuse_if_found(self._secrets.find(header_text(self._body.trailers)))
        self._data, self._waiting, self.trailers, self._ended = self._waiting, b"", self._body.trailers, True

    def _search(self, data: bytes) -> None:
        refuse_if_found(self._as_sent.find(data))
        if not (decoder := self._decoder):
            return
        try:
            for piece in decoder.feed(data):
                refuse_if_found(self._decoded.find(piece))
        except BadCoding as error:
            if self._must_decode:
                raise unsearchable(str(error)) from None
            self._decoder = None


def decoder_to_search(head: Head, charge: Charge) -> Decoder | None:
    """None if the body is not compressed. Raises Refusal."""
    try:
        if codings := [coding for coding in head.codings if coding in COMPRESSIONS]:
            return decoder_for_all(codings, charge)
    except BadCoding as error:
        raise unsearchable(str(error)) from None
    named = head.tokens(b"grpc-encoding") or head.tokens(b"connect-content-encoding")
    coding = named[0].decode("latin-1") if named and head.is_message_stream else ""
    return Messages(coding, charge) if coding in COMPRESSIONS else None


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
        work: Work,
    ) -> None:
        super().__init__()
        self.size = size
        self._body = body
        self._decoder = decoder
        self._filters = filters
        self._clean_trailers = clean_trailers
        self._work = work
        # What the latest chunk decodes to. It is decoded only as fast as the client reads.
        self._pieces: Iterator[bytes] | None = None
        self._started = self._ended = False

    async def read(self) -> bytes:
        try:
            await self._work.finish()
            while not (self._data or self._ended):
                if self._pieces is None and (chunk := await self._body.read()):
                    self._pieces, self._started = self._decoder.feed(chunk), True
                await self._work.run(self._end if self._pieces is None else self._filter_next)
        except (BadCoding, Unreadable) as error:
            raise unreadable_response(str(error)) from None
        data, self._data = self._data, b""
        return data

    def _filter_next(self) -> None:
        for data in self._pieces or ():
            for each in self._filters:
                data = each.feed(data)
            if data:
                self._data = data
                return
        self._pieces = None

    def _end(self) -> None:
        if self._started and not self._decoder.finished:
            raise BadCoding("its compressed body is cut short")
        data = b""
        for each in self._filters:
            data = each.feed(data) + each.flush()
        self._data, self._ended, self.trailers = data, True, self._clean_trailers(self._body.trailers)


class GeneratedBody(Body):
    """A body that is made only as fast as the client reads it."""

    def __init__(self, parts: Iterator[bytes], size: int, work: Work) -> None:
        super().__init__()
        self.size = size
        self._parts = parts
        self._work = work

    async def read(self) -> bytes:
        await self._work.finish()
        if not self._data:
            await self._work.run(self._make_piece)
        data, self._data = self._data, b""
        return data

    def _make_piece(self) -> None:
        piece = bytearray()
        for part in self._parts:
            piece += part
            if len(piece) >= _PIECE:
                break
        self._data = bytes(piece)
