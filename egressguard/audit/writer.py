"""Appending to the decision log: one whole line a write, safe beside other guards."""

import asyncio
import fcntl
import json
import logging
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import orjson

from egressguard.audit import archive
from egressguard.audit.record import Record, event_record

logger = logging.getLogger(__name__)


def encode(record: Record) -> bytes:
    """Always ASCII, so that `tail` shows no direction override or control that a client sent."""
    with suppress(TypeError):
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
        if line.isascii() and b"\x7f" not in line:
            return line
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


class DecisionLog:
    """With no path, the log goes to standard output. Raises OSError if it cannot be opened."""

    def __init__(self, path: Path | None, rotate_at: int, budget: int | None) -> None:
        self.writable = True
        self._path = path
        self._name = os.fsencode(path or "")
        self._rotate_at = rotate_at
        self._budget = budget
        self._fd = -1
        # None for a pipe or a device, which is neither reopened nor rotated.
        self._inode: int | None = None
        self._torn = False
        self._lost = 0
        self._untidy = False
        if path is None:
            self._fd = os.dup(sys.stdout.fileno())
        else:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open()

    def write(self, record: Record) -> bool:
        """Whether the record is now in the file."""
        try:
            self._append(encode(record))
        except OSError as error:
            if self.writable:
                logger.error("cannot write the decision log (%s): refusing everything new", error.strerror)
            self.writable = False
            self._lost += 1
            return False
        if not self.writable:
            self.writable = True
            logger.warning("the decision log can be written again")
        return True

    def _append(self, line: bytes) -> None:
        if self._inode is not None:
            self._follow_path()
        if self._torn:
            line = b"\n" + line
        while line:
            written = os.write(self._fd, line)
            self._torn = not line.endswith(b"\n", 0, written)
            line = line[written:]

    def _follow_path(self) -> None:
        """Another guard or logrotate may have moved the file, and records must not go into a deleted one."""
        try:
            status = os.stat(self._name)
        except FileNotFoundError:
            self._open()
            return
        if status.st_ino != self._inode:
            self._open()
        elif status.st_size >= self._rotate_at:
            self._rotate()

    def _open(self) -> None:
        fd = os.open(self._name, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640)
        try:
            status = os.fstat(fd)
            regular = stat.S_ISREG(status.st_mode)
            if regular:
                # Keeps the file from being compressed and deleted under us.
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._torn = status.st_size > 0 and os.pread(fd, 1, status.st_size - 1) != b"\n"
            else:
                # Were we a reader of our own pipe, we would never learn that the real one has gone.
                write_only = os.open(self._name, os.O_WRONLY)
                os.close(fd)
                fd = write_only
        except OSError:
            os.close(fd)
            raise
        self.close()
        self._fd, self._inode, self._untidy = fd, status.st_ino if regular else None, regular

    def _rotate(self) -> None:
        assert self._path
        real = self._path.resolve()
        try:
            with suppress(FileNotFoundError):
                real.rename(archive.rotated_name(real))
        except OSError as error:
            # As with a file that is bind-mounted alone. Growing is better than losing records.
            logger.warning("cannot rotate the decision log (%s): it will keep growing", error.strerror)
            self._rotate_at *= 2
            return
        self._open()

    def probe(self) -> None:
        """Called now and then, so that an idle guard notices a recovery and lets go of a rotated file."""
        if not self.writable:
            lost = self._lost
            self._lost = 0 if self.write(event_record("log", action="resumed", lost=lost)) else lost
        elif self._inode is not None:
            with suppress(OSError):
                self._follow_path()

    async def tidy(self) -> None:
        """Compress rotated files and keep to the budget, away from the serving loop."""
        if not self._untidy or self._path is None:
            return
        self._untidy = False
        real = self._path.resolve()
        try:
            if not await asyncio.to_thread(archive.compress, real):
                self._untidy = True
                return
        except OSError as error:
            logger.warning("cannot compress a rotated log (%s)", error.strerror)
        if self._budget is not None:
            for name, size in await asyncio.to_thread(list, archive.enforce_budget(real, self._budget)):
                self.write(event_record("log", action="deleted", file=name, bytes=size))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
