"""Which policy and settings were in force, and for how long.

Several guards may share a log, so one guard's load says nothing of another's policy. A term ends only when
its own guard loads another policy or stops.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from msgspec import structs

from egressguard.log.parsing import LoadRecord

# A restart takes less. After a longer pause, the same policy begins a new term.
_PAUSE = timedelta(minutes=1)


@dataclass(slots=True)
class Term:
    load: LoadRecord
    version: str | None
    settings: dict[str, Any] | None
    # None if the log does not say: the guard is running, or was killed.
    until: datetime | None = None

    @property
    def content(self) -> tuple[object, ...]:
        load = self.load
        return load.policy, load.file_sha256, load.clients, load.clients_sha256, self.version, self.settings

    def continues(self, earlier: "Term") -> bool:
        paused = earlier.until and self.load.time - earlier.until > _PAUSE
        return self.content == earlier.content and not paused


class InForce:
    def __init__(self) -> None:
        self._terms: list[Term] = []
        # Both are by writer.
        self._starts: dict[str | None, tuple[str | None, dict[str, Any] | None]] = {}
        self._current: dict[str | None, Term] = {}

    def start(self, writer: str | None, version: str | None, settings: dict[str, Any] | None) -> None:
        self._starts[writer] = version, settings

    def stop(self, writer: str | None, time: datetime) -> None:
        self._starts.pop(writer, None)
        if term := self._current.pop(writer, None):
            term.until = time

    def add(self, load: LoadRecord) -> None:
        if load.result == "keys_changed":
            self._change_keys(load)
        elif load.result != "failed":
            # The record that begins a new file repeats the settings, since the `start` may be deleted.
            self._begin(
                load.writer, Term(load, *self._starts.get(load.writer, (load.version, load.settings)))
            )

    def _change_keys(self, load: LoadRecord) -> None:
        """A worker writes this record, and names only the policy that its supervisor has loaded."""
        alike = {
            writer: term
            for writer, term in self._current.items()
            if (term.load.policy, term.load.run) == (load.policy, load.run)
        }
        for writer, term in alike.items():
            self._begin(writer, replace(term, load=structs.replace(load, file_sha256=term.load.file_sha256)))
        if not alike and (last := self._last_of(load.policy)):
            # A worker outlives its supervisor while its connections drain.
            late = structs.replace(load, file_sha256=last.load.file_sha256)
            self._begin(load.writer, replace(last, load=late, until=None))

    def _begin(self, writer: str | None, term: Term) -> None:
        if before := self._current.get(writer):
            if before.content == term.content:
                return
            before.until = term.load.time
        self._current[writer] = term
        self._terms.append(term)

    def _last_of(self, policy: str | None) -> Term | None:
        return next((term for term in reversed(self._terms) if term.load.policy == policy), None)

    def terms(self, since: datetime | None, deciding: Collection[str]) -> list[Term]:
        """Those of the period, and those of the policies that judged its requests, with repeats joined."""
        chosen = [term for term in self._terms if not (since and term.until and term.until < since)]
        ended = map(self._last_of, set(deciding) - {str(term.load.policy) for term in chosen})
        joined: list[Term] = []
        for term in (*sorted(filter(None, ended), key=lambda term: term.load.time), *chosen):
            if joined and term.continues(last := joined[-1]):
                joined[-1] = replace(last, until=last.until and term.until and max(last.until, term.until))
            else:
                joined.append(term)
        return joined
