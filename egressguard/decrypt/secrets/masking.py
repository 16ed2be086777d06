"""Masking credentials in what comes back, as they are or in a common encoding. It works on a stream."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from string import ascii_letters, digits

from egressguard.core.policy.secrets import SHORTEST
from egressguard.decrypt.checkpoints import checkpoint
from egressguard.decrypt.secrets.search import base64_forms

_ROUNDED_TO = 256
# No encoder escapes letters and digits. Which other characters it escapes, and how, is its own choice.
_WORD = re.compile(rb"[A-Za-z0-9]+")
_LONGEST_ESCAPE = 8
# The escapes that only one character has. Each is followed by that character in the expression.
_OWN_ESCAPES = {
    ord('"'): rb"&quot;|\\{0,3}",
    ord("/"): rb"\\{0,3}",
    ord("\\"): rb"\\{0,3}",
    ord("&"): b"&amp;|",
    ord("<"): b"&lt;|",
    ord(">"): b"&gt;|",
    ord("'"): b"&apos;|",
    ord(" "): rb"\+|",
}
_TOKEN_BYTES = f"{ascii_letters}{digits}-_.~+/=:%\\&#;".encode()
_LINE_BYTES = bytes(byte for byte in range(256) if byte not in b"\r\n")


def _escapes_of(byte: int) -> bytes:
    """An expression for the byte as it is, or escaped for JSON (also twice), a URL or HTML."""
    itself = re.escape(bytes([byte]))
    if bytes([byte]).isalnum():
        return itself
    by_number = rb"(?i:\\{1,2}u%04x|%%%02x|&#x0{0,2}%x;|&#0{0,2}%d;)" % (byte, byte, byte, byte)
    return b"(?:%b|%b%b)" % (by_number, _OWN_ESCAPES.get(byte, b""), itself)


class _Form:
    """A secret, or its base64."""

    def __init__(self, text: bytes) -> None:
        words = _WORD.findall(text)
        self.text = text
        self.reach = len(text) + _LONGEST_ESCAPE * (len(text) - sum(map(len, words)))
        self._longest_word = max(words, key=len, default=b"")

    def found_in(self, data: bytes) -> Iterable[re.Match[bytes]]:
        # Looking for the one word is much faster than the expression, which is seldom even compiled.
        return self._expression.finditer(data) if self._longest_word in data else ()

    @cached_property
    def _expression(self) -> re.Pattern[bytes]:
        return re.compile(b"".join(map(_escapes_of, self.text)))


@lru_cache(maxsize=1024)
def _forms(secret: bytes) -> list[_Form]:
    return [_Form(text) for text in {secret, *(base64_forms(secret) if len(secret) >= SHORTEST else ())}]


class Masker:
    """Overwrites secrets with asterisks. The length stays, so a body's framing does too.

    The last word of each chunk waits for the next, as a secret may have begun there. Every word waits alike.
    If only a secret's true start did, a sandbox that has the origin repeat its guesses would learn the secret
    byte by byte from where the response is cut.
    """

    def __init__(self, secrets: Iterable[bytes], *, waits: bool = True) -> None:
        self._waits = waits
        self._forms = forms = [form for secret in secrets for form in _forms(secret)]
        is_token = not any(form.text.strip(_TOKEN_BYTES) for form in forms)
        self._word_bytes = _TOKEN_BYTES if is_token else _LINE_BYTES
        # Rounded up, so that it does not tell the secret's length.
        self._reach = (max((form.reach for form in forms), default=0) // _ROUNDED_TO + 1) * _ROUNDED_TO
        # The end of what has come, unmasked, and how much of that has not been passed on.
        self._recent = b""
        self._held = 0

    def mask(self, data: bytes) -> bytes:
        """For what is whole, such as a header's value."""
        masked = bytearray()
        for form in self._forms:
            # Each is looked for in the original, or masking one would uncover another that overlaps it.
            for found in form.found_in(data):
                masked = masked or bytearray(data)
                masked[found.start() : found.end()] = b"*" * len(found[0])
            checkpoint()
        return bytes(masked) or data

    def feed(self, chunk: bytes) -> bytes:
        """A finished line is never kept back, so an event stream is not delayed."""
        if not (self._waits and self._forms):
            return self.mask(chunk)
        data = self._recent + chunk
        start = len(self._recent) - self._held
        tail = data[-self._reach :]
        end = max(start, len(data) - len(tail) + len(tail.rstrip(self._word_bytes)))
        self._recent, self._held = data[max(0, end - self._reach) :], len(data) - end
        return self.mask(data)[start:end]

    def flush(self) -> bytes:
        held, self._held = self._held, 0
        return self.mask(self._recent)[len(self._recent) - held :]
