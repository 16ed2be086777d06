"""The child that reads the log for the live page. It answers each line on standard input with a summary."""

import json
import os
import select
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import PolicyError
from egressguard.log.parsing import Parser
from egressguard.log.reader import Batches, LogError, LogReader
from egressguard.log.record import encode
from egressguard.policy_file.loading import REFUSE_EVERYTHING, policy_from, read_file
from egressguard.policy_file.schema import Flags
from egressguard.tools.review.display import safe
from egressguard.tools.review.grouping import reading_notes
from egressguard.tools.review.replay import Judge
from egressguard.tools.review.snapshot import Snapshot, snapshot
from egressguard.tools.review.summary import Summary

_SECONDS_BEFORE_ANSWERING = 0.5
_SECONDS_BETWEEN_LOOKS = 0.1
_BUSY_SHARE = 0.3
_REST_FOR_WORK = 30
_NO_FILE = (
    "The log is not a file that can be read back, so this page has only the latest refusals since the guard "
    "started, and nothing of allowed traffic. For all of it, pipe the log into "
    "`egressguard log --log - --html FILE`."
)


class Pace:
    """Slows the reading of the log while the guard is busy.

    Cores share caches, so even at the lowest priority, reading would slow the guard.
    """

    def __init__(self) -> None:
        self._since, self._used = time.monotonic(), _guard_seconds()
        self._guard_is_busy = False

    def rest(self, worked: float) -> None:
        now = time.monotonic()
        if now - self._since >= _SECONDS_BETWEEN_LOOKS:
            used = _guard_seconds()
            self._guard_is_busy = (used - self._used) / (now - self._since) > _BUSY_SHARE
            self._since, self._used = now, used
        if self._guard_is_busy:
            time.sleep(min(worked * _REST_FOR_WORK, _SECONDS_BEFORE_ANSWERING))


def _guard_seconds() -> float:
    """The processor time that our parent has used, or 0 where there is no /proc."""
    with suppress(OSError):
        fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0


class Watcher:
    def __init__(self) -> None:
        self.behind = False
        self._pace = Pace()
        self._summary = Summary()
        self._reader: LogReader | None = None
        self._batches: Batches = iter(())
        self._policy: Policy | None = None
        self._sha256 = ""

    def read_on(self) -> None:
        began = time.process_time()
        batch = next(self._batches, [])
        self._summary.add(batch)
        self.behind = bool(batch)
        self._pace.rest(time.process_time() - began)

    def answer(self, question: dict[str, Any]) -> Snapshot:
        if question["log"] is None:
            self._summary = Summary()
            self._summary.add(Parser().parse(b"".join(map(encode, question["records"]))))
            notes = [_NO_FILE]
        else:
            notes = self._catch_up(Path(question["log"]))
        if question["sha256"] != self._sha256:
            self._sha256, self._policy = question["sha256"], _policy_in_force(question)
        now, reader = time.time(), self._reader
        judge = Judge(self._policy, now, enforce=True) if self._policy else None
        reading = (
            reader.done / reader.total if reader and reader.total and reader.done < reader.total else None
        )
        facts = {"progress": reading if self.behind else None, "refusalsOnly": question["log"] is None}
        return snapshot(self._summary, judge, now, notes) | facts

    def _catch_up(self, log: Path) -> list[str]:
        if not self._reader:
            try:
                self._reader = LogReader(log)
            except LogError as error:
                return [safe(error)]
            self._batches = self._reader.follow()
        deadline = time.monotonic() + _SECONDS_BEFORE_ANSWERING
        self.read_on()
        while self.behind and time.monotonic() < deadline:
            self.read_on()
        return reading_notes(self._reader)


def _policy_in_force(question: dict[str, Any]) -> Policy | None:
    """The policy that the guard has in force, or None if the file has changed since."""
    name = question["policy_file"]
    with suppress(PolicyError):
        source = read_file(Path(name)) if name else REFUSE_EVERYTHING
        flags = Flags(question["allow"], question["report"], question["profile_rules"])
        policy = policy_from(source, name or "", flags)
        if policy.sha256 == question["sha256"]:
            return policy
    return None


def main() -> None:
    os.nice(19)
    watcher = Watcher()
    with suppress(ConnectionError):
        while line := sys.stdin.buffer.readline():
            answer = json.dumps(watcher.answer(json.loads(line)), separators=(",", ":")).encode()
            sys.stdout.buffer.write(len(answer).to_bytes(4) + answer)
            sys.stdout.buffer.flush()
            while watcher.behind and not select.select([sys.stdin], [], [], 0)[0]:
                watcher.read_on()
    # Exit at once. That avoids freeing every row, and a second failed flush if the guard has gone.
    os._exit(0)


if __name__ == "__main__":
    main()
