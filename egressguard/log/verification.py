"""Checking a decision log's chains and signatures, line by line. docs/threat-model.md gives its limits."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from egressguard.log.chain import EMPTY, LINK, PADDING, RECORD_START, digest, signed_part
from egressguard.log.keys import has_signed
from egressguard.log.reader import STANDARD_INPUT, LogReader

_MOST_PROBLEMS = 100
# How many lines back to search for the line that `follows` names. That line was the last in the file just
# before the record was written, so it is near.
_RECENT_LINES = 100_000
_JSON = json.JSONDecoder(strict=False)
_BRACE = re.compile(rb"[{}]")
_RECORD_KEY = re.compile(rb'"(?:event|decision)\\?"')
_JSON_WORDS = {b"true", b"false", b"null", b"nan", b"infinity", b"e"}

# A file's name and a line's number.
type Place = tuple[str, int]


@dataclass(slots=True)
class Writer:
    # The place, number and digest of the writer's latest line.
    place: Place
    seq: int = -1
    digest: str = ""
    # How many records follow the writer's last signed one. Anyone could have changed or added them.
    unsealed: int = 0
    first_unsealed: Place | None = None
    stopped: bool = False
    run: str | None = None


class Verifier:
    """`keys` are those to trust. With `partial`, the log's beginning may be missing."""

    def __init__(self, keys: Collection[str], partial: bool = False) -> None:
        self.problems: list[tuple[Place, str]] = []
        self.problem_count = 0
        self.writers: dict[str, Writer] = {}
        self.chained = 0
        self.before_chains = 0
        # Lines that a crash or a full disk cut short, and text such as the guard's messages.
        self.other_lines = 0
        self._keys = set(keys)
        self._partial = partial
        self._last_unchained: Place | None = None
        self._recent: set[str] = set()
        self._less_recent: set[str] = set()
        # Two sets of files, by digest: those that the budget deleted, and those that a chain says it came
        # from but that we have not seen.
        self._deleted: set[str] = set()
        self._missing: dict[str, Place] = {}

    def fail(self, place: Place, message: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append((place, message))

    def add(self, place: Place, line: bytes) -> None:
        # After a torn line, another writer's record goes on in the same line.
        label, *pieces = line.split(RECORD_START)
        braces = _BRACE.search(label) and not RECORD_START.startswith(label.strip(PADDING))
        if braces and (pieces or _could_pass_for_a_record(label)):
            self.fail(place, "no guard wrote this line: it was changed or added")
        elif not pieces and label.strip(PADDING):
            self.other_lines += 1
        for piece in pieces:
            self._add_record(place, (RECORD_START + piece).rstrip(PADDING))

    def finish(self, damaged: Mapping[str, str]) -> None:
        """`damaged` has the files that could not be read to their end, with the cause."""
        for file, cause in damaged.items():
            self.fail((file, 0), f"this file cannot be read to its end: {cause}")
        for file, place in self._missing.items():
            if file not in self._deleted:
                self.fail(place, "the file before this one was removed, and not by the log's budget")

    def _add_record(self, place: Place, line: bytes) -> None:
        own = digest(line)
        if link := LINK.fullmatch(line, max(0, line.rfind(b',"writer":'))):
            self._add_link(place, line, link, own)
        elif _fields(line) is None:
            self.other_lines += 1
        elif self.chained:
            self.fail(place, "this record is in no chain: it was added, or an older guard shares the log")
        else:
            self.before_chains += 1
            self._last_unchained = place
        if len(self._recent) >= _RECENT_LINES:
            self._less_recent, self._recent = self._recent, set()
        self._recent.add(own)

    def _add_link(self, place: Place, line: bytes, link: re.Match[bytes], own: str) -> None:
        self.chained += 1
        name, seq = link["writer"].decode(), int(link["seq"])
        signed = self._signed_fields(place, line, link) if link["signature"] else {}
        writer = self.writers.get(name)
        if writer is None:
            writer = self.writers[name] = Writer(place)
            self._check_beginning(place, name, seq, signed)
        elif seq <= writer.seq:
            self.fail(place, f"record {seq} of writer {name} comes after {writer.seq}: it was moved or added")
        elif writer.stopped:
            self.fail(place, f"writer {name} had stopped: this record was added")
        elif seq > writer.seq + 1:
            gap = f"record {seq - 1}" if seq == writer.seq + 2 else f"records {writer.seq + 1} to {seq - 1}"
            self.fail(place, f"writer {name} lacks {gap} before this line: removed, moved or made unreadable")
        elif link["prev"].decode() != writer.digest:
            self.fail(writer.place, f"this record was changed, or its successor at {show(place)} was")
        writer.place, writer.seq, writer.digest = place, seq, own
        writer.unsealed = 0 if signed else writer.unsealed + 1
        writer.first_unsealed = None if signed else writer.first_unsealed or place
        if signed:
            writer.stopped, writer.run = signed.get("event") == "stop", signed.get("run")
            self._take_signed(place, signed)

    def _check_beginning(self, place: Place, name: str, seq: int, signed: dict[str, Any]) -> None:
        if signed.get("event") == "start" or (self._partial and seq):
            return
        if signed.get("action") == "continued":
            self._missing.setdefault(str(signed.get("first_line")), place)
        else:
            self.fail(place, f"writer {name} begins at record {seq} with no `start`: records were removed")

    def _signed_fields(self, place: Place, line: bytes, link: re.Match[bytes]) -> dict[str, Any]:
        """The record's fields if its signature is valid, and otherwise none."""
        fields = _fields(line) or {}
        key = str(fields.get("key"))
        if not has_signed(key, signed_part(line, link), bytes.fromhex(link["signature"].decode())):
            self.fail(place, "this record does not match its signature: it was changed")
            return {}
        if key not in self._keys:
            # Report each unknown key only once. The verification has failed either way.
            self._keys.add(key)
            advice = "Give that guard's log.key.pub with --key. If it is no guard's of yours, this is forged"
            self.fail(place, f"this is signed with the unknown key {key}. {advice}")
        return fields

    def _take_signed(self, place: Place, fields: dict[str, Any]) -> None:
        if fields.get("action") == "deleted":
            self._deleted.add(str(fields.get("first_line")))
        follows = fields.get("follows")
        if follows == EMPTY:
            # Standard input is exempt, because several files that are piped in look like one.
            if self._last_unchained and self._last_unchained[0] == place[0] != str(STANDARD_INPUT):
                self.fail(self._last_unchained, "the guard found this file empty: this record was added")
        elif follows and not (str(follows) in self._recent or str(follows) in self._less_recent):
            cut_off = self._partial and self.chained == 1
            if not cut_off:
                self.fail(place, "another writer's record before this one was changed, removed or moved")


def verify(reader: LogReader, keys: Collection[str], partial: bool = False) -> Verifier:
    verifier = Verifier(keys, partial)
    for file, number, line in reader.lines():
        verifier.add((file, number), line)
    verifier.finish(reader.damaged)
    return verifier


def show(place: Place) -> str:
    return f"{place[0]}:{place[1]}" if place[1] else place[0]


def _could_pass_for_a_record(line: bytes) -> bool:
    """Whether another reader of JSON could take this line for a record, or for a part of one.

    A container's output also holds messages with braces and other programs' JSON, which are harmless. Any
    other line with a brace is suspect, because jq and similar tools read an object that is spread over
    several lines.
    """
    if _RECORD_KEY.search(line):
        return True
    # A word before the first quote or brace makes it text, at which a reader of JSON stops.
    beginning = re.split(rb'["{}]', line, maxsplit=1)[0]
    if not _JSON_WORDS.issuperset(re.findall(rb"[a-z]+", beginning.lower())):
        return False
    try:
        whole = json.loads(line)
    except (ValueError, RecursionError):
        return True
    return not isinstance(whole, dict) or "event" in whole or "decision" in whole


def _fields(line: bytes) -> dict[str, Any] | None:
    """The record's fields, or None if it was cut short."""
    try:
        fields: dict[str, Any] = _JSON.raw_decode(line.decode(errors="replace"))[0]
    except json.JSONDecodeError:
        return None
    except (ValueError, RecursionError):
        # No guard writes such a number or such nesting, and another reader might take it for a record.
        return {}
    return fields
