"""Moving bytes between two sockets without copying them through Python, by way of one shared pipe."""

import errno
import fcntl
import os
from contextlib import suppress
from typing import Final

from egressguard.core.net.poller import Socket

LARGE_STEP: Final = 512 * 1024


class Splicer:
    """The pipe must be empty between calls, or one tunnel's bytes would come out in another."""

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        if hasattr(os, "splice"):
            self._pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            with suppress(OSError):
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, 2 * LARGE_STEP)

    def move(self, source: Socket, sink: Socket) -> tuple[int, bytes]:
        """How many bytes were read (0 at the end), and those of them that are still to be written.

        Raises what reading raises. A failure to write shows when the caller tries again with the rest.
        """
        if self._pipe:
            outlet, inlet = self._pipe
            try:
                size = os.splice(source.fileno(), inlet, LARGE_STEP, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                size = 0
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EPERM):
                    raise
                size = 0
            # splice stops for good at TCP urgent data, and reports it like an empty or ended stream. Only a
            # plain read tells these apart, and gets past it.
            if size:
                return size, self._empty_into(sink, outlet, size)
        data = source.recv(128 * 1024)
        return len(data), data

    def _empty_into(self, sink: Socket, outlet: int, size: int) -> bytes:
        pipe, self._pipe = self._pipe, None
        try:  # noqa: SIM105 (`suppress` costs a microsecond)
            size -= os.splice(outlet, sink.fileno(), size, flags=os.SPLICE_F_NONBLOCK)
        except OSError:
            pass
        rest = b""
        while len(rest) < size:
            rest += os.read(outlet, size - len(rest))
        # The pipe is known to be empty here. After an error above it is not kept, as it may hold bytes.
        self._pipe = pipe
        return rest
