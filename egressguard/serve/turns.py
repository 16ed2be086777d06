"""Taking turns at a listening socket that several workers share."""

import asyncio
import os
import select
from collections.abc import Callable

# A Python that was built against old headers, as conda's is, lacks this name.
_EPOLLEXCLUSIVE = 1 << 28


class Turns:
    """A new connection wakes one idle worker, the one whose last turn was longest ago.

    That takes Linux's EPOLLEXCLUSIVE, which works only in the epoll that a process sleeps in. So the socket
    is watched by the event loop itself, and not by the nested `Poller`. Elsewhere all idle workers wake.
    """

    def __init__(self, fd: int, ready: Callable[[], None]) -> None:
        self._fd = fd
        self._ready = ready
        self._loop = asyncio.get_running_loop()
        self._epoll: select.epoll | None = None
        if hasattr(select, "epoll"):
            self._epoll = select.epoll.fromfd(os.dup(self._loop._get_backend_id()))  # type: ignore[attr-defined]

    def watch(self) -> None:
        self._loop.add_reader(self._fd, self._take_turn)

    def unwatch(self) -> None:
        self._loop.remove_reader(self._fd)

    def _take_turn(self) -> None:
        if self._epoll:
            # Registering again is the only way to set the flag, and it puts us at the end of the queue.
            self._epoll.unregister(self._fd)
            self._epoll.register(self._fd, select.EPOLLIN | _EPOLLEXCLUSIVE)
        self._ready()
