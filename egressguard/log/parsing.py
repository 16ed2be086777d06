"""Lines of the decision log as typed records. Fields and events that we do not know are passed over."""

import json
from codecs import BOM_UTF8
from datetime import UTC, datetime
from functools import reduce
from operator import or_
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from egressguard.log.chain import PADDING, RECORD_START

# Summaries keep some records in memory, so longer texts and lists are cut to these sizes.
_LONGEST_TEXT = 2048
_LONGEST_LIST = 64

Text = Annotated[str, Meta(max_length=_LONGEST_TEXT)]
Texts = Annotated[tuple[Text, ...], Meta(max_length=_LONGEST_LIST)]
Time = Annotated[datetime, Meta(tz=True)]
Count = Annotated[int, Meta(ge=0, le=2**62)]


class DecisionRecord(Struct, tag_field="event", tag="decision", gc=False):
    time: Time
    decision: Text
    id: Text | None = None
    reason: Text | None = None
    client: Text | None = None
    peer: Text | None = None
    method: Text | None = None
    asked: Text | None = None
    host: Text | None = None
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    path: Text | None = None
    addresses: Texts | None = None
    address_class: Text | None = None
    rule: Text | None = None
    policy: Text | None = None
    detail: Text | None = None
    run: Text | None = None
    # "tcp" where a tunnel held raw bytes.
    protocol: Text | None = None
    sandbox: Text | None = None
    http_version: Text | None = None
    stream: Count | None = None
    # Whether `run --verify` made the request, in order to see it refused.
    probe: bool = False
    # Whether its sandbox had passed `run --verify`.
    verified: bool = False
    # Under `packages`: what was asked for, and whether it is the release's own file.
    package: Text | None = None
    package_version: Text | None = None
    download: bool | None = None
    # On the guard's own request to an index, the id of the download that needed it.
    needed_by: Text | None = None
    # In a flood, one record stands for `count` requests, made from `first_time` to `time`.
    count: Count = 1
    first_time: Time | None = None


class CloseRecord(Struct, tag_field="event", tag="close", gc=False):
    time: Time
    id: Text
    bytes_up: Count
    bytes_down: Count
    run: Text | None = None
    client: Text | None = None
    host: Text | None = None
    sandbox: Text | None = None
    count: Count = 1
    first_time: Time | None = None
    status: Count | None = None


class ResponseRecord(Struct, tag_field="event", tag="response", gc=False):
    """The status of the response to a request in a tunnel."""

    time: Time
    id: Text | None = None
    stream: Count | None = None
    status: Count | None = None
    run: Text | None = None


class ClientFacts(Struct, frozen=True, gc=False):
    mode: Text
    keys: tuple[Text, ...] = ()


class LoadRecord(Struct, tag_field="event", tag="policy", gc=False):
    time: Time
    result: Text | None = None
    policy: Text | None = None
    file: Text | None = None
    mode: Text | None = None
    entries: Count | None = None
    errors: Texts | None = None
    run: Text | None = None
    file_sha256: Text | None = None
    shown_as: Text | None = None
    # It has only the first clients if `clients_sha256` names a text with all of them.
    clients: dict[str, ClientFacts] | None = None
    clients_sha256: Text | None = None
    report_clients: Count = 0
    writer: Text | None = None
    # Only in the record that begins a new file.
    version: Text | None = None
    settings: dict[str, Any] | None = None

    @property
    def reporting(self) -> list[str]:
        return [name for name, client in (self.clients or {}).items() if client.mode == "report"]


class _Other(Struct, tag_field="event", gc=False):
    """An event that no reader uses."""


LogRecord = DecisionRecord | CloseRecord | ResponseRecord | LoadRecord

_EVENTS = ("decision", "close", "response", "policy")
# An unknown event would send the lines around it down the slow path, so the usual events have types.
_OTHER_EVENTS = ("start", "seal", "stop", "log", "run", "verify", "restrict", "question", "approval")
_OTHERS = [msgspec.defstruct(event, [], bases=(_Other,), tag=event) for event in _OTHER_EVENTS]
_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(reduce(or_, _OTHERS, LogRecord))
_BAD = (ValueError, msgspec.DecodeError, RecursionError)


def stamp(moment: datetime) -> str:
    """A time as the guard writes it."""
    try:
        moment = moment.astimezone(UTC)
    except OverflowError:
        moment = moment.replace(tzinfo=UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Parser:
    def __init__(self) -> None:
        self.bad_lines = 0

    def parse(self, lines: bytes) -> list[LogRecord]:
        """Decodes all the lines in one call. If any of them is unusual, each is read on its own."""
        lines = lines.removeprefix(BOM_UTF8)
        try:
            return [each for each in _DECODER.decode_lines(lines) if not isinstance(each, _Other)]
        except _BAD:
            return [record for line in lines.split(b"\n") if line.strip() for record in self._salvage(line)]

    def _salvage(self, line: bytes) -> list[LogRecord]:
        try:
            return _read(line)
        except _BAD:
            label, *pieces = line.split(RECORD_START)
        # Text before the record is the label of `docker compose logs` or the like, unless it is a torn start.
        damaged = not pieces or b"{" in label or b"\0" in label
        records = []
        for piece in pieces:
            try:
                records += _read(RECORD_START + piece.rstrip(PADDING))
            except _BAD:
                damaged = True
        self.bad_lines += damaged
        return records


def _read(line: bytes) -> list[LogRecord]:
    """Accepts a lone surrogate, a stray byte or a long text, so that no client can make a record vanish."""
    fields = json.loads(line.decode(errors="replace"))
    if not isinstance(fields, dict) or not isinstance(fields.get("event"), str):
        raise ValueError("not a record")
    if fields["event"] not in _EVENTS:
        return []
    return [msgspec.convert({name: _clipped(value) for name, value in fields.items()}, LogRecord)]


def _clipped(value: Any) -> Any:
    if isinstance(value, list):
        return [_clipped(each) for each in value[:_LONGEST_LIST]]
    return (
        value.encode(errors="backslashreplace").decode()[:_LONGEST_TEXT] if isinstance(value, str) else value
    )
