"""The archive's format: a ZIP file whose comment, and so whose last bytes, are a signature over all the rest.

A changed byte is therefore noticed wherever it is, and before anything in the archive is unpacked or parsed.
"""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from egressguard.log.keys import has_signed
from egressguard.tools.evidence.integrity import Integrity

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# It also begins the signed message, so that no signature from the log can pass for an archive's.
_LABEL = b"egressguard evidence "
_SIGNATURE_DIGITS = 128
_COMMENT = re.compile(_LABEL + rb"([0-9a-f]{%d})" % _SIGNATURE_DIGITS)
_CHUNK = 1024 * 1024


class Manifest(msgspec.Struct):
    # The version of the archive's format, and that of the release which made it.
    v: int
    version: str
    created: str
    since: str | None
    # The key that signed the archive, and then the others that the log's check trusted.
    keys: list[str]
    sandboxes: int
    log: Integrity


@contextmanager
def signed_zip(file: IO[bytes], key: Ed25519PrivateKey) -> Iterator[ZipFile]:
    """`file` must be empty, and open for reading too."""
    with ZipFile(file, "w") as archive:
        archive.comment = _LABEL + b"0" * _SIGNATURE_DIGITS
        yield archive
    signature = key.sign(_message(file))
    file.seek(-_SIGNATURE_DIGITS, os.SEEK_END)
    file.write(signature.hex().encode())
    file.flush()


def member(name: str) -> ZipInfo:
    info = ZipInfo(name, time.gmtime()[:6])
    info.compress_type = ZIP_DEFLATED
    return info


def signature_of(file: IO[bytes]) -> bytes | None:
    """None if the file does not end as an archive does."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(_LABEL) - _SIGNATURE_DIGITS))
    comment = _COMMENT.fullmatch(file.read())
    return bytes.fromhex(comment[1].decode()) if comment else None


def is_signed_by(file: IO[bytes], keys: Collection[str]) -> bool:
    if not (signature := signature_of(file)):
        return False
    message = _message(file)
    return any(has_signed(key, message, signature) for key in keys)


def _message(file: IO[bytes]) -> bytes:
    digest, size = sha256(), file.seek(0, os.SEEK_END) - _SIGNATURE_DIGITS
    file.seek(0)
    for start in range(0, size, _CHUNK):
        digest.update(file.read(min(_CHUNK, size - start)))
    return _LABEL + digest.hexdigest().encode()
