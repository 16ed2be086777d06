"""The interface of the readers: bytes in, operations out.

An origin may read a request differently from us, so whatever has two readings is `Unreadable`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.wire.attempt import Reply
from egressguard.core.wire.messages import folded
from egressguard.decrypt.checkpoints import parsing, with_checkpoints
from egressguard.decrypt.codings import BadCoding, Decoder, decoder_for

type Fields = dict[str, object]

MOST_OPERATIONS = 20_000
# Of a ref, a mutation, a tool or a key.
LONGEST_NAME = 1024
_MEDIA_TYPE = re.compile(r'([a-z0-9.+-]+/[a-z0-9.+-]+) *(?:; *charset=(?:utf-?8|"utf-?8") *)?;?')


class Unreadable(Exception):
    """The message says why, to the client and in the log."""


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    # The path with its query, as sent.
    target: str
    headers: Sequence[tuple[bytes, bytes]] = ()

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]

    def parameters(self) -> list[tuple[str, str]]:
        # Some servers split a query at semicolons too.
        if ";" in self.query or "#" in self.query:
            raise Unreadable("the URL's query has a ; or # that is not percent-encoded")
        try:
            return parse_qsl(self.query, keep_blank_values=True, errors="strict")
        except ValueError:
            raise Unreadable("the URL's query is not UTF-8") from None

    def values(self, name: str) -> list[str]:
        """CGI and its heirs take Content_Type for Content-Type."""
        wanted = name.encode()
        return [value.decode("latin-1") for key, value in self.headers if folded(key) == wanted]

    def header(self, name: str) -> str:
        values = self.values(name)
        if len(values) > 1:
            raise Unreadable(f"the header {name} is repeated")
        return values[0].strip() if values else ""

    def media_type(self) -> str:
        """Empty if it has any parameter but `charset=utf-8`: in another charset the bytes mean other text."""
        match = _MEDIA_TYPE.fullmatch(self.header("content-type").lower())
        return match[1] if match else ""


class Reader(ABC):
    """Reads one request. Call `feed` with each chunk until it says enough or the body ends, then `finish`."""

    # Otherwise only the start of the body is read, and the rest may be of any length.
    reads_whole_body = True

    def __init__(self, head: Head, most: int) -> None:
        self.head = head
        # Decoded. Reading stops once it has more than `most` bytes.
        self.body = bytearray()
        # Called with the bytes that the reader holds, whenever they grow. It may raise.
        self.on_growth: Callable[[int], None] = lambda size: None
        self._most = most
        self._received = 0
        self._decoder: Decoder | None = None
        self._failure: str | None = None

    def is_too_long(self, declared_size: int) -> bool:
        """If so, none of the body need be read, and `finish` says why."""
        try:
            self._check_size(declared_size if self.reads_whole_body else 0)
        except Unreadable as error:
            self._failure = str(error)
        return self._failure is not None

    def feed(self, chunk: bytes) -> bool:
        """Whether enough has been read to judge the request."""
        try:
            self._received += len(chunk)
            self._decoder = self._decoder or self._choose_decoder()
            for piece in self._decoder.feed(chunk):
                self.on_growth(len(self.body) + len(piece))
                self.body += piece
                if self.enough():
                    return True
                self._check_size(len(self.body))
            self._check_size(self._received)
        except (Unreadable, BadCoding) as error:
            self._failure = str(error)
        return self._failure is not None

    def finish(self) -> tuple[Operation, ...]:
        try:
            if self._failure:
                raise Unreadable(self._failure)
            if self._decoder and not self._decoder.finished and not self.enough():
                raise Unreadable("the compressed body is cut short")
            with parsing(len(self.body)):
                return tuple(dict.fromkeys(self._bounded_operations()))
        except Unreadable as error:
            return (Operation(Action.UNREADABLE, str(error)),)
        except RecursionError:
            return (Operation(Action.UNREADABLE, "the request is nested too deeply"),)
        finally:
            self.forget()

    def forget(self) -> None:
        """Let go of the body. The reader lives on, to word a refusal."""
        self.body, self._decoder = bytearray(), None

    def _bounded_operations(self) -> Iterator[Operation]:
        for number, operation in enumerate(with_checkpoints(self.operations())):
            if number == MOST_OPERATIONS or len(operation.name) > LONGEST_NAME:
                raise Unreadable("the request has too many operations, or their names are too long")
            yield operation

    def enough(self) -> bool:
        """Whether the start of the body in `self.body` settles what the request does."""
        return False

    @abstractmethod
    def operations(self) -> Iterable[Operation]:
        """Raises Unreadable."""

    @abstractmethod
    def refusal(self, message: str, fields: Fields) -> Reply | None:
        """`message` in the form that this protocol's clients show. None if the usual refusal does that.

        `fields` are those of the usual refusal in JSON.
        """

    def _check_size(self, size: int) -> None:
        if size > self._most:
            raise Unreadable(f"the body is longer than the limit body_size, {self._most:,} bytes")

    def _choose_decoder(self) -> Decoder:
        coding = self.head.header("content-encoding")
        # Brotli has no signature, so one body could make sense both decoded and as it is.
        if coding.lower() == "br":
            raise Unreadable("a body in Brotli is not read: send it plain, or in gzip or zstd")
        return decoder_for(coding)


def json_reply(document: object) -> Reply:
    return Reply(403, "application/json", json.dumps(document).encode() + b"\n")
