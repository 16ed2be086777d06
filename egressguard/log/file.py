"""The file or stream that holds the log. Each line is one write, so that several guards can share a file."""

import errno
import fcntl
import logging
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from egressguard.log import chain, rotation
from egressguard.log.stream import LineStream, Unfinished

logger = logging.getLogger(__name__)

# How often a busy guard checks whether the file has been moved. A check costs as much as a write.
_LOOK_SECONDS = 0.01
_OPEN_TRIES = 3
# Opening a pipe or a terminal must not block, or make that terminal our controlling terminal.
_NO_WAIT = os.O_NONBLOCK | os.O_NOCTTY
_OVERDUE_BYTES = 10_000_000
# Enough to hold a file's last record.
_LAST_BYTES = 16 * 1024
_OWN_LINKS = ("/dev", "/dev/fd", "/proc/self/fd")
_OUTPUT = re.compile(r"/dev/std(?:out|err)|/(?:dev|proc/[^/]+)/fd/[12]")


class LogFile:
    """Writes to `path`, or to standard output if that is None. Raises OSError if it cannot be opened.

    `on_move` is called when lines start to go to another file. It is given the digest of the previous file.
    """

    def __init__(
        self, path: Path | None, rotate_at: int, on_move: Callable[[str], None], shared_line: int | None
    ) -> None:
        self._path = path
        self._name = os.fsencode(path or "")
        # The real path behind the name, when it was last checked for a planted link.
        self._target = b""
        self._rotate_at = rotate_at
        self._on_move = on_move
        self._shared_line = shared_line
        self._fd = -1
        # In place of `_fd`, for a pipe, terminal or socket.
        self._stream: LineStream | None = None
        # None for a stream or standard output, which is neither reopened nor rotated.
        self._inode: int | None = None
        self._torn = False
        self._look_again_at = 0.0
        self._room = 0
        if path is None:
            self._adopt(os.dup(sys.stdout.fileno()))
        else:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open()

    def append(self, line: bytes) -> None:
        """Raises OSError. The error is an Unfinished if the line will still end up in the log."""
        if self._stream:
            self._stream.write(line)
            return
        self._room -= len(line)
        rest = b"\n" + line if self._torn else line
        try:
            while (written := os.write(self._fd, rest)) < len(rest):
                self._torn = not rest.endswith(b"\n", 0, written)
                rest = rest[written:]
        except OSError as error:
            if rest == b"\n":
                raise Unfinished(error.errno, error.strerror) from None
            raise
        self._torn = False

    def last_digest(self) -> str | None:
        """The digest of the file's last record, which another guard may have written."""
        if self._inode is None:
            return None
        start = max(0, os.fstat(self._fd).st_size - _LAST_BYTES)
        return chain.last_digest(os.pread(self._fd, _LAST_BYTES, start))

    def follow_path(self, at_once: bool = False) -> None:
        """Reopens the path if another guard or logrotate has moved the file, and rotates a full file."""
        if self._inode is None or not (at_once or self._room <= 0 or time.monotonic() >= self._look_again_at):
            return
        self._look_again_at, self._room = 0.0, 0
        try:
            status = os.stat(self._name)
        except FileNotFoundError:
            self._open()
            return
        if status.st_ino != self._inode:
            self._open()
        elif status.st_size >= self._rotate_at:
            self._rotate(overdue=status.st_size >= self._rotate_at + _OVERDUE_BYTES)
        else:
            self._look_again_at = time.monotonic() + _LOOK_SECONDS
            self._room = self._rotate_at - status.st_size

    def _open(self) -> None:
        left = None if self._inode is None else chain.file_digest(os.pread(self._fd, chain.FIRST_BYTES, 0))
        if (target := os.path.realpath(self._name)) != self._target:
            _refuse_stray_link(Path(os.fsdecode(self._name)))
            self._target = target
        fd, status = _open_and_hold(self._name)
        regular = stat.S_ISREG(status.st_mode)
        self.close()
        self._adopt(fd)
        self._inode = status.st_ino if regular else None
        self._torn = regular and _ends_in_a_torn_line(fd)
        if left:
            self._on_move(left)

    def _adopt(self, fd: int) -> None:
        if stat.S_ISREG(os.fstat(fd).st_mode):
            self._fd = fd
        else:
            self._stream = LineStream(fd, self._shared_line)

    def _rotate(self, overdue: bool) -> None:
        assert self._path and self._inode is not None
        try:
            if not rotation.move_aside(self._path.resolve(), self._inode, overdue):
                return
        except OSError as error:
            # This happens when the file is bind-mounted on its own. Growing is better than losing records.
            logger.warning("cannot rotate the decision log (%s): it will keep growing", error.strerror)
            self._rotate_at *= 2
            return
        self._open()

    def close(self) -> None:
        self._inode = None
        if self._stream:
            self._stream.close()
            self._stream = None
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def _create(name: str | bytes, flags: int) -> int:
    return os.open(name, flags | _NO_WAIT, 0o640)


def _refuse_stray_link(link: Path) -> None:
    """Refuses a link to a file that is not a log.

    An agent that can write to the log's folder could plant a link to ~/.bashrc.
    """
    if not link.is_symlink() or str(link.parent) in _OWN_LINKS or _OUTPUT.fullmatch(os.readlink(link)):
        return
    target = Path(os.path.realpath(link))
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as file:
            is_log = file.read(len(chain.RECORD_START)) == chain.RECORD_START
    else:
        is_log = target.suffix in (".jsonl", ".log") or link.is_char_device() or link.is_fifo()
    if not is_log:
        raise OSError(errno.ELOOP, f"it is a link to {target}, which is no log. If you mean that, name it")


def _open_and_hold(name: bytes) -> tuple[int, os.stat_result]:
    """Opens the log with a shared lock, so that no other guard compresses and deletes it while we write."""
    for _ in range(_OPEN_TRIES):
        with open(name, "a+b", buffering=0, opener=_create) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                # Open a pipe for writing only. If we also read from it, we would never learn that its real
                # reader has gone.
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
