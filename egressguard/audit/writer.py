"""Appending to the decision log: one whole line a write, safe beside other guards."""

import asyncio
import errno
import fcntl
import json
import logging
import os
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

import orjson

from egressguard.audit import rotation
from egressguard.audit.record import Record, event_record
from egressguard.audit.stream import LineStream

logger = logging.getLogger(__name__)

# How often a busy guard looks whether the file has been moved. Looking costs as much as writing.
_LOOK_SECONDS = 0.01
_OPEN_TRIES = 3
# Opening a pipe or a terminal must not wait, or make that terminal ours.
_NO_WAIT = os.O_NONBLOCK | os.O_NOCTTY


def encode(record: Record) -> bytes:
    """Always ASCII, so that `tail` shows no direction override or control that a client sent."""
    try:
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
        if line.isascii() and 0x7F not in line:
            return line
    except TypeError:
        pass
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
        # In place of `_fd`, for a pipe, terminal or socket.
        self._stream: LineStream | None = None
        # None for a stream or standard output, which is neither reopened nor rotated.
        self._inode: int | None = None
        self._torn = False
        self._look_again_at = 0.0
        self._room = 0
        self._lost = 0
        self._untidy = False
        if path is None:
            self._adopt(os.dup(sys.stdout.fileno()))
        else:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open()

    def write(self, record: Record) -> bool:
        """Whether the record is now in the log. It never waits for a reader."""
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
        self._room -= len(line)
        if self._inode is not None and (self._room < 0 or time.monotonic() >= self._look_again_at):
            self._follow_path()
        if self._stream:
            self._stream.write(line)
            return
        if self._torn:
            line = b"\n" + line
        while (written := os.write(self._fd, line)) < len(line):
            self._torn = not line.endswith(b"\n", 0, written)
            line = line[written:]
        self._torn = False

    def _follow_path(self) -> None:
        """Another guard or logrotate may have moved the file, and records must not go into a deleted one."""
        self._look_again_at = self._room = 0
        try:
            status = os.stat(self._name)
        except FileNotFoundError:
            self._open()
            return
        if status.st_ino != self._inode:
            self._open()
        elif status.st_size >= self._rotate_at:
            self._rotate()
        else:
            self._look_again_at = time.monotonic() + _LOOK_SECONDS
            self._room = self._rotate_at - status.st_size

    def _open(self) -> None:
        fd, status = _open_and_hold(self._name)
        regular = stat.S_ISREG(status.st_mode)
        self.close()
        self._adopt(fd)
        self._inode, self._untidy = status.st_ino if regular else None, regular
        self._torn = regular and _ends_in_a_torn_line(fd)

    def _adopt(self, fd: int) -> None:
        if stat.S_ISREG(os.fstat(fd).st_mode):
            self._fd = fd
        else:
            self._stream = LineStream(fd)

    def _rotate(self) -> None:
        assert self._path
        real = self._path.resolve()
        try:
            with suppress(FileNotFoundError):
                real.rename(rotation.rotated_name(real))
        except OSError as error:
            # As with a file that is bind-mounted alone. Growing is better than losing records.
            logger.warning("cannot rotate the decision log (%s): it will keep growing", error.strerror)
            self._rotate_at *= 2
            return
        self._open()

    def probe(self) -> None:
        """Called now and then, so that an idle guard notices a recovery and lets go of a rotated file."""
        if self._lost:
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
            if not await asyncio.to_thread(rotation.compress, real):
                self._untidy = True
                return
        except OSError as error:
            logger.warning("cannot compress a rotated log (%s)", error.strerror)
        if self._budget is None:
            return
        deletions = rotation.enforce_budget(real, self._budget)
        try:
            while deleted := await asyncio.to_thread(next, deletions, None):
                self.write(event_record("log", action="deleted", file=deleted[0], bytes=deleted[1]))
        except OSError as error:
            logger.warning("cannot keep the log to its budget (%s)", error.strerror)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def _create(name: str, flags: int) -> int:
    return os.open(name, flags | _NO_WAIT, 0o640)


def _open_and_hold(name: bytes) -> tuple[int, os.stat_result]:
    """The shared lock keeps another guard from compressing and deleting the file under us."""
    for _ in range(_OPEN_TRIES):
        with open(name, "a+b", buffering=0, opener=_create) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                # Were we a reader of our own pipe, we would never learn that the real one has gone.
                return os.open(name, os.O_WRONLY | _NO_WAIT), status
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:
                    return os.dup(file.fileno()), status
    raise BlockingIOError(errno.EAGAIN, "another program has locked it")


def _ends_in_a_torn_line(fd: int) -> bool:
    size = os.fstat(fd).st_size
    if size == 0 or os.pread(fd, 1, size - 1) == b"\n":
        return False
    # Another guard's line can be seen half written for an instant.
    time.sleep(0.02)
    return os.fstat(fd).st_size == size
