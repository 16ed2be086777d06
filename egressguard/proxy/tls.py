"""TLS over a stream, with the same calls as the stream."""

import math
from contextlib import suppress

from OpenSSL import SSL

from egressguard.net.stream import LARGE_READ, Disconnected, Stream
from egressguard.policy.reasons import Reason
from egressguard.protocols.attempt import Refusal

# OpenSSL's buffers never shrink, so data goes through them in pieces.
_PIECE = 32 * 1024
_RECORD = 16 * 1024
# A peer that does not read can still make us write to it, by asking for key updates.
_MOST_UNSENT = 1024 * 1024


class TlsStream:
    def __init__(self, raw: Stream, connection: SSL.Connection, *, to_client: bool) -> None:
        self.raw = raw
        self._tls = connection
        self._to_client = to_client
        self._unread = b""
        self._ended = False
        self._broken = False

    async def handshake(self, deadline: float) -> None:
        """Raises SSL.Error, Disconnected or TimeoutError."""
        while True:
            try:
                self._tls.do_handshake()
                break
            except SSL.WantReadError:
                pass
            finally:
                self._flush()
            if not (data := await self.raw.read(deadline, _PIECE)):
                raise Disconnected
            self._tls.bio_write(data)
        self._unread = self._decrypt_pending()

    @property
    def protocol(self) -> bytes:
        """What ALPN agreed on, or nothing."""
        return self._tls.get_alpn_proto_negotiated()

    @property
    def has_unread(self) -> bool:
        return bool(self._unread) or self._ended

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def read(self, deadline: float = math.inf, most: int = LARGE_READ) -> bytes:
        while not self.has_unread:
            self._take(await self.raw.read(deadline, most))
        return self._next()

    def read_now(self) -> bytes | None:
        if not self.has_unread and (data := self.raw.read_now()) is not None:
            self._take(data)
        return self._next() if self.has_unread else None

    def _next(self) -> bytes:
        data, self._unread = self._unread, b""
        # An origin's alert may follow a whole response, so there it counts as the end.
        if self._broken and self._to_client and not data:
            raise Refusal(Reason.CLIENT_TLS_FAILURE, "the client's TLS stream is broken")
        return data

    def _take(self, data: bytes) -> None:
        pieces = []
        for start in range(0, len(data), _PIECE):
            if not self._ended:
                self._tls.bio_write(data[start : start + _PIECE])
                pieces.append(self._decrypt_pending())
        self._unread = b"".join(pieces)
        if not data:
            self._ended = self.raw.truncated = True
        if not self._unread:
            self._flush()
        if len(self.raw.unsent) > _MOST_UNSENT:
            raise Disconnected

    def _decrypt_pending(self) -> bytes:
        records = []
        try:
            while True:
                records.append(self._tls.recv(_RECORD))
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            self._ended = True
        except SSL.Error:
            self._ended = self._broken = self.raw.truncated = True
        return b"".join(records)

    def write(self, data: bytes) -> None:
        pieces = []
        try:
            for start in range(0, len(data), _PIECE):
                self._tls.sendall(data[start : start + _PIECE])
                pieces.append(self._encrypted())
        except SSL.Error:
            self.raw.write_failed = True
        self.raw.write(b"".join(pieces))

    async def drain(self) -> None:
        await self.raw.drain()

    def notify_close(self) -> None:
        """close_notify tells a whole stream from a cut one, so it is not sent if the other side was cut."""
        if not (self.raw.partner and self.raw.partner.truncated):
            with suppress(SSL.Error):
                self._tls.shutdown()
            self._flush()

    def write_eof(self) -> None:
        self.notify_close()
        self.raw.write_eof()

    def _flush(self) -> None:
        if data := self._encrypted():
            self.raw.write(data)

    def _encrypted(self) -> bytes:
        data = b""
        with suppress(SSL.WantReadError):
            while len(piece := self._tls.bio_read(2 * _PIECE)) == 2 * _PIECE:
                data += piece
            data += piece
        return data
