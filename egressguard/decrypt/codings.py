"""Undoing a body's compression as it arrives, in pieces that stay small whatever it expands to."""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence

import brotli  # type: ignore[import-untyped]

from egressguard.decrypt.checkpoints import checkpoint

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE = 128 * 1024
# RFC 9659's bound for HTTP, 8 MiB.
_ZSTD_WINDOW_BITS = 23
_MOST_CODINGS = 4
# The compressions in IANA's register of content codings. We decode those that `decoder_for` names.
COMPRESSIONS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress", "dcb", "dcz"})


# Told of each change in the memory that a decoder holds, and may raise. Thirty bytes can fill a decoder's
# window, which then stays for as long as the sender stalls.
type Charge = Callable[[int], None]


def _ignore(_change: int) -> None:
    """For a decoder whose caller bounds the memory in another way."""


class BadCoding(Exception):
    pass


class Decoder:
    """The identity coding, and the interface of the others."""

    # How much of its latest output it may keep in memory.
    _window = 0

    def __init__(self, charge: Charge = _ignore, *, lenient: bool = False) -> None:
        """A `lenient` decoder also reads what only some do: a second stream, or deflate with no header."""
        self._charge = charge
        self._lenient = lenient
        self._charged = self._output_size = 0

    @property
    def finished(self) -> bool:
        """Whether the body may end here."""
        return True

    def release(self) -> None:
        """Give back what was charged."""
        self._hold(0)

    def _hold(self, size: int) -> None:
        if size != self._charged:
            self._charge(size - self._charged)
            self._charged = size

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises BadCoding."""
        try:
            for piece in self._pieces(data):
                self._output_size += len(piece)
                self._hold(max(self._charged, min(self._output_size, self._window)))
                yield from (piece[start : start + _PIECE] for start in range(0, len(piece), _PIECE))
                checkpoint()
        except (zlib.error, brotli.error, zstd.ZstdError):
            raise BadCoding(
                "the compressed body is damaged, goes on after its end, or needs too large a window"
            ) from None

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        yield data


class _Gzip(Decoder):
    _window = 32 * 1024
    _stream: "zlib._Decompress | None" = None

    @property
    def finished(self) -> bool:
        return bool(self._stream and self._stream.eof)

    def _format(self, first_byte: int) -> int:
        return zlib.MAX_WBITS | 16

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (piece and not self.finished):
            if self.finished and not self._lenient:
                raise zlib.error
            if self.finished or not self._stream:
                self._stream = zlib.decompressobj(self._format(data[0]))
            yield (piece := self._stream.decompress(data, _PIECE))
            data = self._stream.unused_data or self._stream.unconsumed_tail


class _Deflate(_Gzip):
    def _format(self, first_byte: int) -> int:
        has_header = first_byte & 0x0F == zlib.DEFLATED
        return -zlib.MAX_WBITS if self._lenient and not has_header else zlib.MAX_WBITS


class _Brotli(Decoder):
    def __init__(self, charge: Charge) -> None:
        super().__init__(charge)
        self._stream = brotli.Decompressor()

    @property
    def finished(self) -> bool:
        return bool(self._stream.is_finished())

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        if data and not self._window:
            # The library may fill its whole window before it gives any output, and does not say how much of
            # it is in use. So half is charged at once. RFC 7932, section 9.1, has the window's size.
            large = data[0] >> 1 & 7 if data[0] & 1 else 0
            self._window = 1 << (17 + large)
            self._hold(self._window // 2)
        while piece := self._stream.process(data, output_buffer_limit=_PIECE):
            yield piece
            data = b""


class _Zstd(Decoder):
    _window = 1 << _ZSTD_WINDOW_BITS
    _stream: zstd.ZstdDecompressor | None = None

    @property
    def finished(self) -> bool:
        return bool(self._stream and self._stream.eof)

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        while data or (self._stream and not (self._stream.eof or self._stream.needs_input)):
            if self.finished and not self._lenient:
                raise zstd.ZstdError
            if self.finished or not self._stream:
                options = {zstd.DecompressionParameter.window_log_max.value: _ZSTD_WINDOW_BITS}
                self._stream = zstd.ZstdDecompressor(options=options)
            yield self._stream.decompress(data, _PIECE)
            data = self._stream.unused_data


class _Layers(Decoder):
    """A body that was compressed twice. The `outer` coding was applied last."""

    def __init__(self, outer: Decoder, inner: Decoder) -> None:
        super().__init__()
        self._outer = outer
        self._inner = inner

    @property
    def finished(self) -> bool:
        return self._outer.finished and self._inner.finished

    def release(self) -> None:
        self._outer.release()
        self._inner.release()

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        for piece in self._outer.feed(data):
            yield from self._inner.feed(piece)


class Messages(Decoder):
    """The messages of gRPC or Connect. Each has a flag that says whether it is compressed, and its length."""

    def __init__(self, coding: str, charge: Charge) -> None:
        super().__init__(charge)
        self._coding = coding
        self._prefix = b""
        self._left = 0
        self._message = Decoder()

    def release(self) -> None:
        self._message.release()

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        at = 0
        while at < len(data):
            part = data[at : at + (self._left or 5 - len(self._prefix))]
            at += len(part)
            if self._left:
                self._left -= len(part)
                yield from self._message.feed(part)
            elif len(prefix := self._prefix + part) == 5:
                self._message.release()
                coding = self._coding if prefix[0] & 1 else "identity"
                self._message = decoder_for(coding, self._charge, lenient=True)
                self._prefix, self._left = b"", int.from_bytes(prefix[1:])
                checkpoint()
            else:
                self._prefix = prefix


def decoder_for(coding: str, charge: Charge = _ignore, *, lenient: bool = False) -> Decoder:
    """Raises BadCoding for an unknown coding."""
    match coding.strip().lower():
        case "" | "identity":
            return Decoder()
        case "gzip" | "x-gzip":
            return _Gzip(charge, lenient=lenient)
        case "deflate":
            return _Deflate(charge, lenient=lenient)
        case "br":
            return _Brotli(charge)
        case "zstd":
            return _Zstd(charge, lenient=lenient)
    raise BadCoding("the body's Content-Encoding is unknown")


def decoder_for_all(codings: Sequence[str], charge: Charge) -> Decoder:
    """A lenient decoder for codings that were applied in this order. Raises BadCoding."""
    if len(codings) > _MOST_CODINGS:
        raise BadCoding(f"the body has more than {_MOST_CODINGS} codings")
    decoder = decoder_for(codings[0], charge, lenient=True)
    for coding in codings[1:]:
        decoder = _Layers(decoder_for(coding, charge, lenient=True), decoder)
    return decoder
