"""Undoing a body's Content-Encoding as it arrives, in pieces that stay small whatever it expands to."""

import zlib
from collections.abc import Iterator

import brotli  # type: ignore[import-untyped]
import zstandard

_PIECE = 256 * 1024
# Four bytes of zstd can stand for 128 KiB, and its decoder takes no limit on the output.
_ZSTD_STEP = 64
# RFC 9659's bound for HTTP.
_ZSTD_WINDOW = 8 * 1024 * 1024


class BadCoding(Exception):
    pass


class Decoder:
    """The identity coding, and the interface of the others."""

    # Whether a second compressed stream may follow the first. Some decoders read it and some do not.
    concatenated = False
    # How much of its latest output it may keep in memory.
    window = 0

    @property
    def finished(self) -> bool:
        """Whether the body may end here."""
        return True

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises BadCoding."""
        try:
            for piece in self._pieces(data):
                yield from (piece[start : start + _PIECE] for start in range(0, len(piece), _PIECE))
        except (zlib.error, brotli.error, zstandard.ZstdError):
            raise BadCoding("the compressed body is damaged, or goes on after its end") from None

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        yield data


class _Zlib(Decoder):
    window = 32 * 1024

    def __init__(self, window_bits: int) -> None:
        self._window_bits = window_bits
        self._stream = zlib.decompressobj(window_bits)

    @property
    def finished(self) -> bool:
        return self._stream.eof

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (piece and not self.finished):
            if self.finished:
                if not self.concatenated:
                    raise zlib.error
                self._stream = zlib.decompressobj(self._window_bits)
            yield (piece := self._stream.decompress(data, _PIECE))
            data = self._stream.unused_data or self._stream.unconsumed_tail


class _Brotli(Decoder):
    window = 16 * 1024 * 1024

    def __init__(self) -> None:
        self._stream = brotli.Decompressor()

    @property
    def finished(self) -> bool:
        return bool(self._stream.is_finished())

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        while piece := self._stream.process(data, output_buffer_limit=_PIECE):
            yield piece
            data = b""


class _Zstd(Decoder):
    window = _ZSTD_WINDOW

    def __init__(self) -> None:
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._stream = self._decompressor.decompressobj()

    @property
    def finished(self) -> bool:
        return self._stream.eof

    def _pieces(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), _ZSTD_STEP):
            step = data[start : start + _ZSTD_STEP]
            while step:
                if self.finished:
                    if not self.concatenated:
                        raise zstandard.ZstdError
                    self._stream = self._decompressor.decompressobj()
                yield self._stream.decompress(step)
                step = self._stream.unused_data


def decoder_for(content_encoding: str) -> Decoder:
    """Raises BadCoding for an unknown coding, or for several."""
    match content_encoding.strip().lower():
        case "" | "identity":
            return Decoder()
        case "gzip" | "x-gzip":
            return _Zlib(zlib.MAX_WBITS | 16)
        case "deflate":
            return _Zlib(zlib.MAX_WBITS)
        case "br":
            return _Brotli()
        case "zstd":
            return _Zstd()
    raise BadCoding("the body's Content-Encoding is unknown")
