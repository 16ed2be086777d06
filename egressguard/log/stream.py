"""Writing lines to a pipe, terminal or socket without waiting for its reader."""

import fcntl
import os
import select
import socket
import stat
import time
from contextlib import suppress

# Room for some 2,000 records, so that a reader that is briefly busy causes no refusal.
_PIPE_SIZE = 1024 * 1024
# A terminal refuses a write while another process is printing. We wait for it at most this long in each
# second.
_TERMINAL_WAIT = 0.01
# A writer holds the lock for microseconds. One that has held it this long is taken to be stopped.
_LOCK_WAIT = 0.5
_LOCK_RETRY = 0.00005


class Unfinished(OSError):
    """Only a part of a line was written. The rest will be written before the next line."""


def _try_lock(fd: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_LOCK_RETRY)
        else:
            return True


class LineStream:
    """Takes over a descriptor. Its reader gets whole lines, however much of one it had room for.

    Processes that write to one stream pass the same `shared_line`, an open file. They lock it while they
    write, and leave the rest of an unfinished line in it for whoever writes next. While a stopped process
    holds the lock, the others write without it.
    """

    def __init__(self, fd: int, shared_line: int | None = None) -> None:
        self._shared_line = shared_line
        self._fd = fd
        self._socket: socket.socket | None = None
        self._was_blocking = False
        self._unsent = b""
        self._stalled = False
        self._has_lock = False
        self._lock_wait = _LOCK_WAIT
        self._is_terminal = os.isatty(fd)
        self._second = 0
        self._waited = 0.0
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            self._socket = socket.socket(fileno=fd)
        else:
            self._stop_blocking()
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLOUT)

    def _stop_blocking(self) -> None:
        """An inherited descriptor shares its mode with the shell and our siblings, so open it anew."""
        try:
            own = os.open(f"/proc/self/fd/{self._fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            self._was_blocking = os.get_blocking(self._fd)
            os.set_blocking(self._fd, False)
        else:
            os.close(self._fd)
            self._fd = own

    def write(self, line: bytes) -> None:
        """Raises OSError unless all of the line went out, and Unfinished if some of it did."""
        self._lock()
        try:
            self._write(line)
        finally:
            self._unlock()

    def _lock(self) -> None:
        if self._shared_line is None:
            return
        self._has_lock = _try_lock(self._shared_line, self._lock_wait)
        # If a stopped process holds the lock, wait for it once and not again for each line.
        self._lock_wait = _LOCK_WAIT if self._has_lock else 0.0
        if self._has_lock and (size := os.lseek(self._shared_line, 0, os.SEEK_END)):
            self._unsent += os.pread(self._shared_line, size, 0)
            os.ftruncate(self._shared_line, 0)

    def _unlock(self) -> None:
        if self._shared_line is not None and self._has_lock:
            unsent, self._unsent = self._unsent, b""
            try:
                if unsent:
                    os.pwrite(self._shared_line, unsent, 0)
            finally:
                fcntl.lockf(self._shared_line, fcntl.LOCK_UN)

    def _write(self, line: bytes) -> None:
        written = 0
        try:
            # A full pipe may still accept a short line. That must not be mistaken for the reader having
            # recovered.
            if self._stalled and not self._poll.poll(0):
                raise BlockingIOError
            self._flush()
            written = self._send(line)
            self._unsent = line[written:]
            self._flush()
        except OSError as error:
            self._stalled = isinstance(error, BlockingIOError)
            cause = "its reader is not keeping up" if self._stalled else error.strerror
            raise (Unfinished if written else OSError)(error.errno, cause) from None
        self._stalled = False

    def _flush(self) -> None:
        while self._unsent:
            self._unsent = self._unsent[self._send(self._unsent) :]

    def _send(self, data: bytes) -> int:
        if self._socket:
            return self._socket.send(data, socket.MSG_DONTWAIT)
        while True:
            try:
                return os.write(self._fd, data)
            except BlockingIOError:
                if not self._is_terminal or not self._wait_briefly():
                    raise

    def _wait_briefly(self) -> bool:
        began = time.monotonic()
        if int(began) != self._second:
            self._second, self._waited = int(began), 0.0
        if self._waited >= _TERMINAL_WAIT:
            return False
        self._poll.poll(1)
        self._waited += time.monotonic() - began
        return True

    def close(self) -> None:
        self._lock()
        with suppress(OSError):
            self._flush()
        self._unlock()
        if self._was_blocking:
            os.set_blocking(self._fd, True)
        if self._socket:
            self._socket.close()
        else:
            os.close(self._fd)
