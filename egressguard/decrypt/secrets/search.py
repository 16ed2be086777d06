"""Finding secrets in what leaves, as they are or in a common encoding, also across the chunks of a body."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from string import hexdigits
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from ahocorasick_rs import BytesAhoCorasick, Implementation

from egressguard.decrypt.checkpoints import checkpoint

_URL_SAFE = bytes.maketrans(b"+/", b"-_")
# Of a long secret, such as a key file, this much of the start, the middle and the end is looked for.
_PART = 256
# Escaped for JSON, one byte can take six.
_LONGEST_ESCAPE = 6
_UNICODE_ESCAPES = re.compile(rb"\\u[0-9a-fA-F]{4}(?:\\{1,4}u[0-9a-fA-F]{4})*+")


def base64_forms(secret: bytes) -> Iterator[bytes]:
    """The characters that the secret alone decides, at each of its three offsets and in both alphabets."""
    for offset in range(3):
        encoded = b64encode(bytes(offset) + secret)[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        yield from (encoded, encoded.translate(_URL_SAFE))


def _without_json_escapes(data: bytes) -> bytes:
    """Encoders differ in what they escape, so escapes are undone. Each backslash goes, as JSON can nest."""

    def characters(escapes: re.Match[bytes]) -> bytes:
        units = bytes.fromhex(escapes[0].translate(None, b"\\u").decode())
        return units.decode("utf-16be", "replace").encode()

    data = _UNICODE_ESCAPES.sub(characters, data)
    return data.replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\", b"")


class _Escaping(NamedTuple):
    # Finds where it is used, several times as fast as a regular expression.
    escapes: BytesAhoCorasick
    undo: Callable[[bytes], bytes]


_ESCAPINGS = (
    _Escaping(
        BytesAhoCorasick([f"%{a}{b}".encode() for a in hexdigits for b in hexdigits]), unquote_to_bytes
    ),
    _Escaping(BytesAhoCorasick([b"\\%c" % each for each in b'"\\/bfnrtu']), _without_json_escapes),
)


def _readings(data: bytes, escapings: Sequence[_Escaping], reach: int) -> Iterator[bytes]:
    """The data, and then what its escapes stand for, with one escaping inside the other in either order."""
    yield data
    for escaping in escapings:
        checkpoint()
        if escaped := b"\0".join(_around(escaping.escapes, data, reach)):
            others = [each for each in escapings if each is not escaping]
            yield from _readings(escaping.undo(escaped), others, reach)


def _around(escapes: BytesAhoCorasick, data: bytes, reach: int) -> Iterator[bytes]:
    """The stretches within `reach` of an escape. None overlap, so no byte is decoded twice."""
    matches = escapes.find_matches_as_indexes(data)
    if len(matches) * reach > len(data):
        yield data
        return
    start = end = 0
    for _, position, _ in matches:
        if position - reach > end:
            if end:
                yield data[start:end]
            start = position - reach
        end = position + reach
    yield data[start:end]


def _spellings(secret: bytes) -> set[bytes]:
    """Without spaces and line breaks, like the text that is searched."""
    in_json = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    forms = [secret, secret.replace(b" ", b"+"), secret.hex().encode(), secret.hex().upper().encode()]
    forms += [_without_json_escapes(secret), _without_json_escapes(in_json), *base64_forms(secret)]
    return {part for form in forms for part in _parts(_unwrapped(form)) if part}


def _parts(form: bytes) -> Iterator[bytes]:
    middle = max(0, (len(form) - _PART) // 2)
    yield from (form[:_PART], form[middle : middle + _PART], form[-_PART:])


def _unwrapped(data: bytes) -> bytes:
    """`base64` and `xxd -p` write lines, which a shell may join with spaces and YAML may indent."""
    return data.replace(b"\n", b"").replace(b"\r", b"").replace(b" ", b"")


def _as_name(text: bytes) -> bytes:
    """A host name has no letter case, and a long secret would be spread over several labels."""
    return text.lower().replace(b".", b"")


class SecretSet:
    """Secrets, each with the name of its source, ready to be searched for."""

    def __init__(self, secrets: Iterable[tuple[str, bytes]]) -> None:
        self._owners = [(source, secret, form) for source, secret in secrets for form in _spellings(secret)]
        forms = [form for _, _, form in self._owners]
        self._allowed: Collection[bytes] = ()
        self._exact = BytesAhoCorasick(forms)
        self._names = BytesAhoCorasick([_as_name(form) or form for form in forms])
        # The longest stretch of a request that one spelling can take, with every byte escaped.
        self.reach = _LONGEST_ESCAPE * max(map(len, forms), default=0)
        # A first pass reads only every nth byte, which is n times as fast. It sees at least three bytes
        # of each spelling, and the exact search looks only where they match.
        self._step = max(1, min(8, min(map(len, forms), default=0) // 3))
        samples = {form[start :: self._step][:6] for form in forms for start in range(self._step)}
        self._sampled = BytesAhoCorasick(list(samples), implementation=Implementation.DFA)

    def without(self, allowed: Collection[bytes]) -> "SecretSet":
        """The same set, which passes over these secrets. Nothing is built again."""
        narrowed = copy(self)
        narrowed._allowed = allowed
        return narrowed

    def find(self, data: bytes) -> str | None:
        """The source of a secret that is in `data`."""
        if not self._owners:
            return None
        return next(filter(None, map(self._find_literal, _readings(data, _ESCAPINGS, self.reach))), None)

    def find_in_name(self, host: str) -> str | None:
        return self._first_forbidden(self._names, _as_name(host.encode(errors="replace")))

    def _find_literal(self, data: bytes) -> str | None:
        data = _unwrapped(data)
        hints = self._sampled.find_matches_as_indexes(data[:: self._step])
        if len(hints) * 2 * _PART < len(data):
            near = ((start * self._step - _PART, end * self._step + _PART) for _, start, end in hints)
            data = b"\n".join(data[max(0, start) : end] for start, end in near)
        return self._first_forbidden(self._exact, data)

    def _first_forbidden(self, forms: BytesAhoCorasick, data: bytes) -> str | None:
        # Overlapping matches count, or a secret that is allowed could hide one that is not.
        for number, _, _ in forms.find_matches_as_indexes(data, overlapping=True):
            source, secret, _ = self._owners[number]
            if secret not in self._allowed:
                return source
        return None


class Scanner:
    """Searches one body, also across the borders of its chunks."""

    def __init__(self, secrets: SecretSet) -> None:
        self._secrets = secrets
        self._recent = b""

    def find(self, chunk: bytes) -> str | None:
        text = self._recent + chunk
        self._recent = text[max(0, len(text) - self._secrets.reach) :]
        return self._secrets.find(text)
