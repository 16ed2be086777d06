"""The files that make up a decision log, and their bytes, however they were rotated, packed or saved."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.log.rotation import rotated_files
from egressguard.policy_file.encoding import encoding_of

CHUNK = 256 * 1024
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)

PACKED = (".gz", ".bz2", ".xz", ".zst")
# logrotate's numbers and its `dateext`.
_LOGROTATED = re.compile(
    r"(?:\.(?P<number>[0-9]{1,5})|[-.](?P<date>[0-9][0-9_T-]{7,}))(?:\.(?:gz|bz2|xz|zst))?"
)
_ZSTD = b"\x28\xb5\x2f\xfd"


def older_files(log: Path) -> list[Path]:
    """What the guard or logrotate has moved aside, oldest first, and each once."""
    try:
        own, beside = rotated_files(log), list(log.parent.iterdir())
    except OSError:
        return []
    others = {
        path: (-int(match["number"] or 0), match["date"] or "")
        for path in beside
        if path.name.startswith(log.name) and (match := _LOGROTATED.fullmatch(path.name, len(log.name)))
    }
    found = [*sorted(others, key=others.__getitem__), *own]
    # While a file is being compressed both forms exist, and only the plain one is surely whole.
    present = set(found)
    return [path for path in found if path.suffix not in PACKED or path.with_suffix("") not in present]


def open_older(path: Path) -> io.BufferedReader:
    """Opens a rotated file, which may have been compressed since it was listed."""
    with suppress(FileNotFoundError):
        return path.open("rb")
    return path.with_name(f"{path.name}.gz").open("rb")


def chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """The rest of a file, unpacked and in UTF-8. Raises one of DAMAGE.

    The format is told from the content, because a pipe has no name.
    """
    start = file.peek(6)
    stream: io.BufferedIOBase = file
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif start.startswith(b"BZh"):
        stream = bz2.BZ2File(file)
    elif start.startswith(b"\xfd7zXZ"):
        stream = lzma.LZMAFile(file)  # noqa: SIM115
    elif start.startswith(_ZSTD):
        raise OSError("it is compressed with zstd: pipe it through zstdcat into --log -")
    # read1 hands over what a pipe has so far, and what a cut archive holds before the cut.
    pieces = iter(lambda: stream.read1(CHUNK), b"")
    if encoding_of(start) == "utf-16":
        # PowerShell saves `docker logs > file` in this way. The byte order mark is required, because the
        # zeros that a crash leaves would otherwise look like UTF-16.
        return (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces
