"""The decision log: each record chained to the one before, and the log's own records, which are signed.

A writer's first record is `start` and its last is `stop`. Between them, `seal` signs what is new,
`log continued` opens each further file, and `log deleted` accounts for a file that the budget removed.
"""

import logging
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from egressguard import __version__
from egressguard.log import rotation
from egressguard.log.chain import Chain
from egressguard.log.file import LogFile
from egressguard.log.keys import name_of, signing_key
from egressguard.log.record import Record, encode, event_record
from egressguard.log.stream import Unfinished

logger = logging.getLogger(__name__)

SEAL_SECONDS = 10.0
# A smaller file would hold little but the log's own records.
_SMALLEST_FILE = 4096


class DecisionLog:
    """Writes chained records to `path`, or to standard output. Raises OSError if it cannot be opened.

    `state` is the folder of the signing key, and `run` is a name to put in each record. Each process needs
    its own DecisionLog. The processes of one guard share `key` and `shared_line` (see `LineStream`).
    `settings` go into the `start` record.
    """

    def __init__(
        self,
        path: Path | None,
        rotate_at: int,
        budget: int | None,
        state: Path | None = None,
        run: str | None = None,
        key: Ed25519PrivateKey | None = None,
        shared_line: int | None = None,
        settings: Record | None = None,
    ) -> None:
        self.writable = True
        self._path = path
        self.budget = budget
        self.run = run
        # How many bytes this writer has put into the log.
        self.written = 0
        # Only rotated files can be deleted, so the current one must not fill the budget by itself.
        self._rotate_at = rotate_at if budget is None else min(rotate_at, max(budget // 2, _SMALLEST_FILE))
        self._file = LogFile(path, self._rotate_at, self._moved, shared_line)
        self.key = key or signing_key(state, path)
        self._key_name = name_of(self.key.public_key())
        self._chain = Chain()
        self._about = {"version": __version__, "settings": settings}
        # The log's own records that have yet to be written. No other record overtakes them.
        self._due: deque[Record] = deque([{"event": "start", **self._about}])
        # Whether the writer has gone on to a new file since `restate` was last called.
        self.in_new_file = False
        self._sealed = 0
        self._seal_at = 0.0
        self._lost = 0
        # Files that the budget deleted while a stopped writer had them open, each with its `deleted` record.
        self._deleted_in_use: dict[BinaryIO, Record] = {}
        self._untidy = path is not None and path.is_file()

    def write(self, record: Record) -> bool:
        """Whether the record is now in the log. It never waits for a reader."""
        if self._write(record):
            return True
        self._lost += 1
        return False

    def state(self, fields: Record) -> None:
        """Writes a signed record. If the log cannot take it now, it is written before any later record."""
        self._due.append(fields)
        self._write(None)

    def restate(self, fields: Record) -> None:
        """Says again what is in force, so that a new file can be read once the older ones are deleted."""
        self.in_new_file = False
        fields = fields | self._about
        # If this record filled a small file, each rotation would cause the next.
        if len(encode(fields)) < self._rotate_at // 4:
            self.state(fields)

    def _write(self, record: Record | None) -> bool:
        """Writes the log's own pending records, and then `record`. Returns whether that succeeded."""
        try:
            # `start` goes into the opened file even if that is full, so that a chain spans each rotation.
            if not self._chain.seq:
                self._write_due()
            self._file.follow_path(at_once=record is None)
            if self._due:
                self._write_due()
            if record is not None:
                if self.run:
                    record["run"] = self.run
                self._append(self._chain.link(encode(record)))
        except OSError as error:
            if self.writable:
                logger.error("cannot write the decision log (%s): refusing everything new", error.strerror)
            self.writable = False
            return False
        if not self.writable:
            self.writable = True
            logger.warning("the decision log can be written again")
        return True

    def _write_due(self) -> None:
        while self._due:
            # The record names the line before it, if another writer wrote that. Verification then notices if
            # that writer's last records, or all of them, are removed.
            last = self._file.last_digest()
            follows = None if last == self._chain.prev.decode() else last
            record = event_record(**self._due[0], key=self._key_name, follows=follows)
            if self.run:
                record["run"] = self.run
            seq = self._chain.seq
            try:
                self._append(self._chain.link(encode(record), self.key.sign))
            finally:
                if self._chain.seq > seq:
                    self._due.popleft()
                    self._sealed, self._seal_at = self._chain.seq, time.monotonic() + SEAL_SECONDS

    def _append(self, line: bytes) -> None:
        """The chain moves on only past a line that the log holds, so a failed write leaves no gap."""
        try:
            self._file.append(line + b"\n")
        except Unfinished:
            self._chain.advance(line)
            raise
        self._chain.advance(line)
        self.written += len(line) + 1

    def _moved(self, left: str) -> None:
        self._untidy = True
        if not self._chain.seq:
            return
        self.in_new_file = True
        # If a `continued` record is still pending, it already names the file that holds the chain's last
        # line.
        if not (self._due and self._due[0].get("action") == "continued"):
            self._due.appendleft({"event": "log", "action": "continued", "first_line": left})
        # The stopped writer will name its file when it continues. That looks like tampering unless the record
        # of the deletion is still in the log, so each new file repeats it.
        for file, deletion in list(self._deleted_in_use.items()):
            self._due.append(deletion)
            if rotation.try_lock(file):
                del self._deleted_in_use[file]
                file.close()

    def probe(self) -> None:
        """Called now and then: to seal, to notice a recovery, and to let go of a rotated file."""
        if self._lost or not self.writable:
            if self._write(event_record("log", action="resumed", lost=self._lost)):
                self._lost = 0
            return
        if self._chain.seq > self._sealed and time.monotonic() >= self._seal_at:
            self._due.append({"event": "seal"})
        with suppress(OSError):
            self._file.follow_path(at_once=True)
        if self._chain.seq and self._due:
            self._write(None)

    async def tidy(self) -> None:
        """Compress rotated files and keep to the budget, away from the serving loop."""
        if not self._untidy or self._path is None:
            return
        # Not at the top: `run` writes its own record, and has no other use for asyncio.
        import asyncio

        self._untidy = False
        real = self._path.resolve()
        compressing = True
        try:
            if not await asyncio.to_thread(rotation.compress, real):
                self._untidy = True
        except OSError as error:
            compressing = False
            logger.warning("cannot compress a rotated log (%s)", error.strerror)
        if self.budget is None:
            return
        try:
            excess = await asyncio.to_thread(
                rotation.past_budget, real, self.budget, self._rotate_at, compressing
            )
            for path, size, digest in excess:
                # The record comes first, or a kill between the two would look like tampering.
                deletion = {
                    "event": "log",
                    "action": "deleted",
                    "file": path.name,
                    "bytes": size,
                    "first_line": digest,
                }
                self.state(deletion)
                if compressing and path.suffix != ".gz":
                    with suppress(FileNotFoundError):
                        self._deleted_in_use[open(path, "rb", opener=rotation.open_no_link)] = deletion  # noqa: SIM115
                await asyncio.to_thread(path.unlink, missing_ok=True)
        except OSError as error:
            logger.warning("cannot keep the log to its budget (%s)", error.strerror)

    def close(self) -> None:
        if self._chain.seq:
            self._due.append({"event": "stop"})
            # A log shipper would miss a line that is added to a file after its rotation.
            with suppress(OSError):
                self._file.follow_path(at_once=True)
            with suppress(OSError):
                self._write_due()
        self._file.close()
        for file in self._deleted_in_use:
            file.close()
        self._deleted_in_use.clear()
