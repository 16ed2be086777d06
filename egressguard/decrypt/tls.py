"""TLS over a stream, with the same calls as the stream."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from OpenSSL import SSL

from egressguard.core.net.stream import LARGE_READ, ByteStream, Disconnected, Stream
from egressguard.core.policy.reasons import Reason
from egressguard.core.wire.attempt import Refusal

# OpenSSL's buffers never shrink, so data goes through them in pieces.
_PIECE: Final = 32 * 1024
_RECORD: Final = 16 * 1024
# A peer that does not read can still make us write to it, by asking for key updates.
_MOST_UNSENT: Final = 1024 * 1024

# pyOpenSSL's `recv` and `send` take longer than the cipher, so data goes through the calls beneath them.
_openssl: Final = SSL._lib  # type: ignore[attr-defined]
# Every stream reads into this. Only the loop's thread uses it, and never across a wait.
_BUFFER_SIZE: Final = 2 * _PIECE
_BUFFER: Final = SSL._ffi.new("char[]", _BUFFER_SIZE)  # type: ignore[attr-defined]
_BUFFER_BYTES: Final = SSL._ffi.buffer(_BUFFER)  # type: ignore[attr-defined]


class TlsStream(ByteStream):
    def __init__(self, raw: Stream, connection: SSL.Connection, *, to_client: bool) -> None:
        self._raw = raw
        self._tls = connection
        # These live as long as `connection` does.
        self._ssl: object = connection._ssl
        self._into_ssl: object = connection._into_ssl
        self._from_ssl: object = connection._from_ssl
        self._to_client = to_client
        # The peer has sent data, so it has accepted the handshake.
        self.heard = False
        self._unread = b""
        self._ended = False
        self._broken = False

    @property
    def raw(self) -> Stream:
        return self._raw

    async def handshake(self, deadline: float) -> None:
        """Raises SSL.Error, Disconnected or TimeoutError."""
        while not self._shake():
            if not (data := await self._raw.read(deadline, _PIECE)):
                raise Disconnected
            self._tls.bio_write(data)
        self._unread = self._decrypt_pending()

    def _shake(self) -> bool:
        try:
            self._tls.do_handshake()
        except SSL.WantReadError:
            return False
        finally:
            self._flush()
        return True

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
            self._take(await self._raw.read(deadline, most))
        return self._next()

    def read_now(self, most: int = LARGE_READ) -> bytes | None:
        if not self.has_unread and (data := self._raw.read_now(most)) is not None:
            self._take(data)
        return self._next() if self.has_unread else None

    def _next(self) -> bytes:
        data, self._unread = self._unread, b""
        self.heard |= bool(data)
        # An origin's alert may follow a whole response, so there it counts as the end.
        if self._broken and self._to_client and not data:
            raise Refusal(Reason.CLIENT_TLS_FAILURE, "the client's TLS stream is broken")
        return data

    def _take(self, data: bytes) -> None:
        pieces = []
        for start in range(0, len(data), _PIECE):
            if not self._ended:
                piece = data[start : start + _PIECE]
                if _openssl.BIO_write(self._into_ssl, piece, len(piece)) != len(piece):
                    raise MemoryError
                pieces.append(self._decrypt_pending())
        self._unread = b"".join(pieces)
        if not data:
            self._ended = self._raw.truncated = True
        if not self._unread:
            self._flush()
        if len(self._raw.unsent) > _MOST_UNSENT:
            raise Disconnected

    def _decrypt_pending(self) -> bytes:
        data, result = _read_all(_openssl.SSL_read, self._ssl)
        if (error := _openssl.SSL_get_error(self._ssl, result)) != _openssl.SSL_ERROR_WANT_READ:
            # Left in the thread's queue, this error would be taken for the next connection's.
            _openssl.ERR_clear_error()
            self._ended = True
            if error != _openssl.SSL_ERROR_ZERO_RETURN:
                self._broken = self._raw.truncated = True
        return data

    def write(self, data: bytes) -> None:
        pieces, at = [], 0
        while at < len(data):
            record = data[at : at + _RECORD]
            written: int = _openssl.SSL_write(self._ssl, record, len(record))
            if written <= 0:
                _openssl.ERR_clear_error()
                self._raw.write_failed = True
                break
            at += written
            if at == len(data) or at % _PIECE == 0:
                pieces.append(self._encrypted())
        self._raw.write(b"".join(pieces))

    async def drain(self) -> None:
        await self._raw.drain()

    def notify_close(self) -> None:
        """close_notify tells a whole stream from a cut one, so it is not sent if the other side was cut."""
        if not (self._raw.partner and self._raw.partner.truncated):
            with suppress(SSL.Error):
                self._tls.shutdown()
            self._flush()

    def write_eof(self) -> None:
        self.notify_close()
        self._raw.write_eof()

    def _flush(self) -> None:
        if data := self._encrypted():
            self._raw.write(data)

    def _encrypted(self) -> bytes:
        return _read_all(_openssl.BIO_read, self._from_ssl)[0]


def _read_all(read: Callable[[object, object, int], int], source: object) -> tuple[bytes, int]:
    """What one of OpenSSL's read calls has to give, and the result of the call that gave nothing."""
    data, size = b"", 0
    while (result := read(source, _BUFFER + size, _BUFFER_SIZE - size)) > 0:
        size += result
        if size == _BUFFER_SIZE:
            data, size = data + _BUFFER_BYTES[:size], 0
    return data + _BUFFER_BYTES[:size], result
