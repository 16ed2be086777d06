"""npm's package document. Only its full form has the dates.

A release that may not be fetched moves to `policyRestrictions`. npm shows that key's message if no other
release fits, and other clients ignore it.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice

from egressguard.core.policy.ecosystems import NPM, Package
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.packages.indexes import LONGEST_KEY, Document, Index, Objection
from egressguard.decrypt.packages.json_stream import JsonStream

_MOST_EXPLAINED = 10


class NpmIndex(Index):
    ecosystem = NPM

    def __init__(self, name: str, document: Document, media_type: bytes, accepted: bytes) -> None:
        super().__init__(name, document, media_type, accepted)
        self._versions: dict[str, None] = {}

    def read(self) -> None:
        stream = self._document.json()
        for key in stream.each_key():
            if key not in ("versions", "time", "dist-tags"):
                stream.value()
                continue
            for version, value, _ in _members(stream):
                if key == "time":
                    self._note(Package(self.name, version), value)
                elif key == "versions" and 0 < len(version) <= LONGEST_KEY:
                    self._count()
                    self._versions[version] = None

    def written(self, objection: Objection) -> Iterator[bytes]:
        hidden: dict[str, str] = {}
        for version in with_checkpoints(self._versions):
            release = Package(self.name, version)
            if why := objection(release, self._date_of(release)):
                hidden[version] = why
        yield b"{"
        stream = self._document.json()
        for key in stream.each_key():
            if key == "policyRestrictions":
                stream.value()
                continue
            yield _key(key)
            if key in ("versions", "time"):
                kept = ((name, text) for name, _, text in _members(stream) if name not in hidden)
                yield from _object(each for each in kept if key == "time" or each[0] in self._versions)
            elif key == "dist-tags":
                yield from _object(self._tags(stream, hidden))
            else:
                yield stream.value()[1]
            yield b","
        message = "\n".join(islice(reversed(hidden.values()), _MOST_EXPLAINED))
        yield b'"policyRestrictions":{"message":%b,"versions":' % json.dumps(message).encode()
        yield from _object(
            (version, json.dumps({"name": self.name, "version": version}).encode()) for version in hidden
        )
        yield b"}}"

    def _tags(self, stream: JsonStream, hidden: dict[str, str]) -> Iterator[tuple[str, bytes]]:
        """A tag must name a release that is left. `latest` falls back to an earlier one, and others go.

        If none is left then the tags stay, so that npm finds the message.
        """
        left = [each for each in self._versions if each not in hidden]
        for tag, version, text in _members(stream):
            if not (left and isinstance(version, str) and version in hidden):
                yield tag, text
            elif tag == "latest":
                most = _rank(version)[1]
                earlier = [each for each in with_checkpoints(left) if _rank(each)[1] <= most]
                yield tag, json.dumps(max(with_checkpoints(reversed(earlier or left)), key=_rank)).encode()


def _rank(version: str) -> tuple[bool, list[int]]:
    """A pre-release ranks below every other release."""
    numbers, dash, _ = version.partition("+")[0].partition("-")
    return not dash, [int(each) if each.isdecimal() else 0 for each in numbers.split(".")]


def _members(stream: JsonStream) -> Iterator[tuple[str, object, bytes]]:
    for key in stream.each_key():
        yield key, *stream.value()


def _key(key: str) -> bytes:
    return json.dumps(key).encode() + b":"


def _object(members: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    yield b"{"
    for number, (key, text) in enumerate(with_checkpoints(members)):
        yield (b"," if number else b"") + _key(key) + text
    yield b"}"
