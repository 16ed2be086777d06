"""What this run's guard refused, read from a log that other guards may share."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from egressguard.config.places import command_line
from egressguard.core.policy.text import printable
from egressguard.log.runs import VERIFY_RUN

_MOST_KEPT = 1000
_MOST_SHOWN = 20
_HEADINGS = {"deny": "refused", "would_deny": "would have refused", "error": "could not complete"}


class Refusals:
    def __init__(self, log: Path, listener: str, run: str) -> None:
        self._log = log
        self._peer = f"unix:{listener}"
        self._run = run
        self._latest = ""
        # Whether a host was refused that has no entry at all. Only for such a host is `allow` sure to work.
        self._lacks_entry = False
        self._file: BinaryIO | None = None
        self._unfinished = b""
        self._totals: Counter[str] = Counter()
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._open()
        if self._file:
            self._file.seek(0, os.SEEK_END)

    def _open(self) -> None:
        with suppress(OSError):
            if self._log.is_file():
                self._file, self._unfinished = self._log.open("rb"), b""

    def catch_up(self) -> None:
        """Called as the run goes on, so that no rotation is missed."""
        with suppress(OSError):
            if self._file:
                rotated = not os.path.samestat(os.fstat(self._file.fileno()), self._log.stat())
                self._read(self._file)
                if not rotated:
                    return
                self._file.close()
                self._file = None
            self._open()
            if self._file:
                self._read(self._file)

    def _read(self, file: BinaryIO) -> None:
        mark = self._peer.encode()
        while piece := file.read(1024 * 1024):
            *lines, self._unfinished = (self._unfinished + piece).split(b"\n")
            for line in lines:
                if mark in line and b'"decision":"allow"' not in line:
                    with suppress(ValueError, KeyError, TypeError):
                        self._count(json.loads(line))

    def _count(self, record: dict[str, Any]) -> None:
        if (record["peer"], record["run"]) != (self._peer, self._run) or record["decision"] not in _HEADINGS:
            return
        if not record.get("probe"):
            self.add(record)

    def add(self, record: dict[str, Any]) -> None:
        host, port, count = record["host"], record["port"] or "*", record.get("count", 1)
        target = f"{f'[{host}]' if ':' in host else host}:{port}" if host else record["asked"] or "-"
        if record["reason"] in ("method_not_allowed", "path_not_allowed"):
            target = f"{record['method'] or '*'} {target}{record['path'] or ''}"
        elif record["reason"] in ("operation_not_allowed", "secret_in_request") and record["detail"]:
            target += f" ({record['detail']})"
        key = (record["decision"], printable(record["reason"]), printable(target[:160]))
        self._totals[record["decision"]] += count
        self._lacks_entry |= record["reason"] == "host_not_allowed" and record["rule"] is None
        if record["decision"] == "deny":
            self._latest = key[2]
        if key in self._counts or len(self._counts) < _MOST_KEPT:
            self._counts[key] += count

    @property
    def count(self) -> int:
        return self._totals["deny"]

    def status(self) -> str:
        return f"{self.count:,} refused, last {self._latest}" if self.count else ""

    def rows(self, decision: str) -> list[str]:
        """The commonest first."""
        rows = [(key, count) for key, count in self._counts.most_common() if key[0] == decision][:_MOST_SHOWN]
        lines = [f"{count:>6,}  {reason:<20}  {target}" for (_, reason, target), count in rows]
        if rest := self._totals[decision] - sum(count for _, count in rows):
            lines.append(f"{rest:>6,}  more: see {self._all_of_them()}")
        return lines

    def _all_of_them(self) -> str:
        return f"`{command_line('log', '--run', self._run, log=self._log)}`"

    def summary(self, allow_command: str, learn_command: str) -> Iterator[str]:
        """One message for each kind of decision that there was."""
        self.catch_up()
        for decision, heading in _HEADINGS.items():
            if total := self._totals[decision]:
                first = f"{heading} {total:,} request{'s' * (total != 1)} (log: {self._log}):"
                yield "\n".join([first, *self.rows(decision)])
        unlisted = any(reason in ("host_not_allowed", "port_not_allowed") for _, reason, _ in self._counts)
        if unlisted and not VERIFY_RUN.fullmatch(self._run):
            # No host is filled in: the sandbox chose them, perhaps in order to be offered.
            allow = f"if an unlisted host is needed: {allow_command} HOST[:PORT] --for 1h\n"
            learn = f"For entries, and warnings about these hosts: {learn_command} --run {self._run}"
            yield allow + learn if self._lacks_entry else learn
