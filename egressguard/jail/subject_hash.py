"""The name under which OpenSSL looks for a root in a folder, as `openssl x509 -hash` prints it.

Starting that program, or loading a library for certificates, would slow every start of a jail.
"""

import hashlib
from base64 import b64decode

_VERSION, _UTF8, _SEQUENCE, _SET = 0xA0, 0x0C, 0x30, 0x31
# By DER tag. OpenSSL makes each of these kinds of text UTF-8, in lower case and with single spaces.
_TEXTS = {_UTF8: "utf-8", 0x1C: "utf-32-be", 0x1E: "utf-16-be"} | dict.fromkeys((0x13, 0x14, 0x16), "latin-1")


def subject_hash(pem: bytes) -> str:
    """Raises ValueError or IndexError if the certificate is garbled."""
    certificate = _parts(b64decode(pem.split(b"-----")[2]))[0][1]
    fields = [content for tag, content in _parts(_parts(certificate)[0][1]) if tag != _VERSION]
    # It follows the serial number, the algorithm, the issuer and the dates.
    subject = fields[4]
    groups = (sorted(_canonical(pair) for _, pair in _parts(group)) for _, group in _parts(subject))
    canonical = b"".join(_encoded(_SET, b"".join(group)) for group in groups)
    return hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()


def _canonical(pair: bytes) -> bytes:
    name, (tag, value) = _parts(pair)
    if tag in _TEXTS:
        tag, value = _UTF8, b" ".join(value.decode(_TEXTS[tag]).encode().lower().split())
    return _encoded(_SEQUENCE, _encoded(*name) + _encoded(tag, value))


def _parts(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and the content of each value in a row of them."""
    parts = []
    while der:
        length, start = der[1], 2
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(der[2:start])
        parts.append((der[0], der[start : start + length]))
        der = der[start + length :]
    return parts


def _encoded(tag: int, content: bytes) -> bytes:
    if (length := len(content)) < 0x80:
        return bytes([tag, length]) + content
    size = (length.bit_length() + 7) // 8
    return bytes([tag, 0x80 | size]) + length.to_bytes(size) + content
