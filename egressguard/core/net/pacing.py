"""Sharing the processor between clients whose input is slow to handle, such as tiny frames."""

import asyncio
from weakref import WeakValueDictionary

TURN_SECONDS = 0.001
# A library call cannot be paused. After one that took longer than this, its client waits for as long again.
_OVERRUN_SECONDS = 0.02


class Pacer:
    """Each account has one. However many connections it has, its input gets a millisecond in each turn."""

    def __init__(self) -> None:
        # Callers add the time that they have spent.
        self.spent = 0.0
        # Held while one of the client's documents is in parsed form.
        self.parser = asyncio.Semaphore(1)
        self._queue = asyncio.Lock()
        self._of_parser: Pacer | None = None

    def of_parser(self) -> "Pacer":
        """The pacer of the job that holds `parser`, which thus gets a turn of its own in each round."""
        self._of_parser = self._of_parser or Pacer()
        return self._of_parser

    async def wait(self) -> None:
        if self.spent > TURN_SECONDS or self._queue.locked():
            async with self._queue:
                await asyncio.sleep(self.spent if self.spent > _OVERRUN_SECONDS else 0)
                self.spent = 0.0


_in_use: WeakValueDictionary[str, Pacer] = WeakValueDictionary()


def pacer_of(client: str | None) -> Pacer:
    """Keep the pacer for as long as the work goes on. A `client` of None is not identified yet."""
    if client is None:
        return Pacer()
    return _in_use.get(client) or _in_use.setdefault(client, Pacer())
