"""The latest refusals, for the review page of a guard whose log is a pipe."""

from collections import deque
from pathlib import Path

from egressguard.log.concern import METADATA, alarming_class
from egressguard.log.record import Record

_MOST_KEPT = 500


def cannot_be_read_back(log: Path | None) -> bool:
    return log is None or not log.is_file()


class KeptRefusals:
    """Some of each kind, so that a flood of others cannot push out an attempt on metadata.

    Within a kind, the sandbox with most refusals loses its oldest.
    """

    def __init__(self) -> None:
        self._kinds: dict[tuple[bool, bool], dict[tuple[object, ...], deque[Record]]] = {}

    def add(self, record: Record) -> None:
        kind = alarming_class(record["decision"], record["reason"], record["host"], record["address_class"])
        sandboxes = self._kinds.setdefault((kind is None, kind == METADATA), {})
        sandbox = (record["client"], record["sandbox"] or (record["peer"] or "").rpartition(":")[0])
        sandboxes.setdefault(sandbox, deque()).append(record)
        if sum(map(len, sandboxes.values())) > _MOST_KEPT:
            largest = max(sandboxes, key=lambda each: len(sandboxes[each]))
            sandboxes[largest].popleft()
            if not sandboxes[largest]:
                del sandboxes[largest]

    def all(self) -> list[Record]:
        return [record for kind in self._kinds.values() for records in kind.values() for record in records]

    def take(self) -> list[Record]:
        records, self._kinds = self.all(), {}
        return records
