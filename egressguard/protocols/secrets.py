"""Finding secrets in what leaves, and masking them in what comes back. Both work on a stream of chunks."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator
from string import ascii_letters, digits, hexdigits
from urllib.parse import quote_from_bytes, unquote_to_bytes

from ahocorasick_rs import BytesAhoCorasick, Implementation

from egressguard.policy.secrets import SHORTEST

# Several times as fast as a regular expression.
_ESCAPES = BytesAhoCorasick([f"%{high}{low}".encode() for high in hexdigits for low in hexdigits])
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
# Of a long secret, such as a key file, this much of the start, the middle and the end is looked for.
_PART = 256
_TOKEN_BYTES = f"{ascii_letters}{digits}-_.~+/=:%\\".encode()
_LINE_BYTES = bytes(byte for byte in range(256) if byte not in b"\r\n")


def _base64_forms(secret: bytes) -> Iterator[bytes]:
    """The characters that the secret alone decides, at each of its three offsets in a longer text."""
    for offset in range(3):
        encoded = b64encode(bytes(offset) + secret)
        yield encoded[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]


def _json_forms(secret: bytes) -> Iterator[bytes]:
    escaped = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    yield from (escaped, escaped.replace(b"/", b"\\/"))


def _spellings(secret: bytes) -> set[bytes]:
    """Without line breaks, as the text that is searched."""
    encoded = list(_base64_forms(secret))
    forms = [secret, secret.replace(b" ", b"+"), secret.hex().encode(), secret.hex().upper().encode()]
    forms += [*_json_forms(secret), *encoded, *(form.translate(_URL_SAFE) for form in encoded)]
    return {part for form in forms for part in _parts(_unwrapped(form))}


def _parts(form: bytes) -> Iterator[bytes]:
    middle = max(0, (len(form) - _PART) // 2)
    yield from (form[:_PART], form[middle : middle + _PART], form[-_PART:])


def _unwrapped(data: bytes) -> bytes:
    """`base64` and `xxd -p` break their output into lines."""
    return data.replace(b"\n", b"").replace(b"\r", b"")


def _around_escapes(data: bytes, reach: int) -> Iterator[bytes]:
    """The stretches within `reach` of a percent escape. None overlap, so no byte is decoded twice."""
    start = end = 0
    for _, position, _ in _ESCAPES.find_matches_as_indexes(data):
        if position - reach > end:
            yield data[start:end]
            start = position - reach
        end = position + reach
    yield data[start:end]


class SecretSet:
    """Secrets, each with the name of its source, ready to be searched for."""

    def __init__(self, secrets: Iterable[tuple[str, bytes]]) -> None:
        sources = {form: source for source, secret in secrets for form in _spellings(secret) if form}
        self._sources = list(sources.values())
        self._exact = BytesAhoCorasick(list(sources))
        self._names = {form.lower().replace(b".", b""): source for form, source in sources.items()}
        # The longest stretch of a request that one spelling can take, with every byte percent-encoded.
        self.reach = 3 * max(map(len, sources), default=0)
        # A first pass reads only every nth byte, which is n times as fast. It sees at least three bytes
        # of each spelling, and the exact search looks only where they match.
        self._step = max(1, min(8, min(map(len, sources), default=0) // 3))
        samples = {form[start :: self._step][:6] for form in sources for start in range(self._step)}
        self._sampled = BytesAhoCorasick(list(samples), implementation=Implementation.DFA)

    def find(self, data: bytes) -> str | None:
        """The source of a secret that is in `data`."""
        if not self._sources:
            return None
        if source := self._find_literal(data):
            return source
        escaped = b"\0".join(_around_escapes(data, self.reach))
        return self._find_literal(unquote_to_bytes(escaped)) if escaped else None

    def find_in_name(self, host: str) -> str | None:
        """A host name has no letter case, and a long secret would be spread over several labels."""
        name = host.lower().replace(".", "").encode()
        return next((source for form, source in self._names.items() if form and form in name), None)

    def _find_literal(self, data: bytes) -> str | None:
        data = _unwrapped(data)
        hints = self._sampled.find_matches_as_indexes(data[:: self._step])
        if len(hints) * self.reach < len(data):
            near = ((start * self._step - _PART, end * self._step + _PART) for _, start, end in hints)
            data = b"\n".join(data[max(0, start) : end] for start, end in near)
        matches = self._exact.find_matches_as_indexes(data)
        return self._sources[matches[0][0]] if matches else None


class Scanner:
    """Searches one body, also across the borders of its chunks."""

    def __init__(self, secrets: SecretSet) -> None:
        self._secrets = secrets
        self._recent = b""

    def find(self, chunk: bytes) -> str | None:
        text = self._recent + chunk
        self._recent = text[max(0, len(text) - self._secrets.reach) :]
        return self._secrets.find(text)


class Masker:
    """Overwrites secrets with asterisks. The length stays, so a body's framing does too.

    The last word of each chunk waits for the next, as a secret may have begun there. Every word waits alike.
    If only a secret's true start did, a sandbox that has the origin repeat its guesses would learn the secret
    byte by byte from where the response is cut.
    """

    def __init__(self, secrets: Iterable[bytes], *, waits: bool = True) -> None:
        self._waits = waits
        forms = set()
        for secret in secrets:
            forms |= {secret, *_json_forms(secret), quote_from_bytes(secret, "").encode()}
            if len(secret) >= SHORTEST:
                forms.update(_base64_forms(secret))
        self._forms = sorted(forms, key=len, reverse=True)
        self._word_bytes = _LINE_BYTES if b"".join(forms).strip(_TOKEN_BYTES) else _TOKEN_BYTES
        # Rounded up, so that it does not tell the secret's length.
        self._reach = (max(map(len, forms), default=0) // _PART + 1) * _PART
        # The end of what has come, unmasked, and how much of that has not been passed on.
        self._recent = b""
        self._held = 0

    def mask(self, data: bytes) -> bytes:
        """For what is whole, such as a header's value."""
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data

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
