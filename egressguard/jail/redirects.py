"""Passing a file on standard input, output or error through a pipe.

With the file's own descriptor, the jail could open /dev/stdin again for writing, or read and truncate a log
that it was only meant to add to.
"""

import fcntl
import os
import select
import stat
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from egressguard.jail import JailError

_PIECE = 64 * 1024
_ACTIONS = ("read standard input", "write to standard output", "write to standard error")


@contextmanager
def piped_files() -> Iterator[dict[int, int]]:
    """Yields the pipe that the command gets in place of each standard stream that is a file.

    Leave the block only once the jail has ended. Raises JailError then, if copying failed.
    """
    pipes: dict[int, int] = {}
    failures: list[str] = []
    with ExitStack() as cleanup:
        for number in filter(_is_file, range(3)):
            if number == 2 and 1 in pipes and os.path.sameopenfile(1, 2):
                # After `2>&1`, only a single pipe keeps the two streams in order.
                pipes[2] = pipes[1]
            else:
                pipes[number] = cleanup.enter_context(_Copier(number, failures.append).running())
        yield pipes
    if failures:
        raise JailError(failures[0])


def _is_file(number: int) -> bool:
    return stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFREG, stat.S_IFBLK)


class _Copier:
    """A thread that copies between one standard stream and its pipe."""

    def __init__(self, number: int, report: Callable[[str], None]) -> None:
        self._number = number
        self._report = report
        reader, writer = os.pipe()
        self._ours, self._theirs = (reader, writer) if number else (writer, reader)
        os.set_blocking(self._ours, False)
        self._ended, self._end = os.pipe()
        self._poll = select.poll()
        self._poll.register(self._ours, select.POLLIN if number else select.POLLOUT)
        self._poll.register(self._ended, select.POLLIN)
        self._fed = 0

    @contextmanager
    def running(self) -> Iterator[int]:
        thread = threading.Thread(target=self._copy, daemon=True)
        thread.start()
        try:
            yield self._theirs
        finally:
            os.close(self._end)
            thread.join()
            if self._fed:
                self._skip_what_was_read()
            os.close(self._theirs)
            os.close(self._ended)

    def _copy(self) -> None:
        try:
            if self._number:
                self._drain()
            else:
                self._feed()
        except OSError as error:
            self._report(f"cannot {_ACTIONS[self._number]}: {error.strerror}.")
        finally:
            # The command now sees the end of its input, or a broken pipe.
            os.close(self._ours)

    def _wait(self) -> bool:
        """Returns False once the jail has ended and the pipe has nothing more to give or take."""
        return self._ours in dict(self._poll.poll())

    def _drain(self) -> None:
        while self._wait():
            # The jail can open its own pipe for reading, and empty it before we do.
            with suppress(BlockingIOError):
                rest = os.read(self._ours, _PIECE)
                while rest:
                    rest = rest[os.write(self._number, rest) :]

    def _feed(self) -> None:
        """Reads ahead without moving the file's position, which the user's shell may share."""
        start = os.lseek(0, 0, os.SEEK_CUR)
        while self._wait() and (piece := os.pread(0, _PIECE, start + self._fed)):
            with suppress(BlockingIOError):
                self._fed += os.write(self._ours, piece)

    def _skip_what_was_read(self) -> None:
        """The next reader, such as a `while read` loop around `run`, goes on where the command stopped."""
        unread = int.from_bytes(fcntl.ioctl(self._theirs, termios.FIONREAD, bytes(4)), sys.byteorder)
        os.lseek(0, max(0, self._fed - unread), os.SEEK_CUR)
