"""The latest refusals, for the review page of a guard whose log is a pipe."""

from collections import deque
from pathlib import Path

from egressguard.audit.record import Record
from egressguard.review.concern import METADATA, alarming_class

_MOST_KEPT = 500


def cannot_be_read_back(log: Path | None) -> bool:
    return log is None or not log.is_file()


class KeptRefusals:
    """Some of each kind, so that a flood of others cannot push out an attempt on metadata."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[bool, bool], deque[Record]] = {}

    def add(self, record: Record) -> None:
        kind = alarming_class(record["decision"], record["reason"], record["host"], record["address_class"])
        self._kinds.setdefault((kind is None, kind == METADATA), deque(maxlen=_MOST_KEPT)).append(record)

    def all(self) -> list[Record]:
        return [record for kind in self._kinds.values() for record in kind]

    def take(self) -> list[Record]:
        records, self._kinds = self.all(), {}
        return records
