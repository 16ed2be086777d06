"""Sharing the processor, for input that is slow to parse, such as tiny frames or chunks."""

import asyncio
from weakref import WeakValueDictionary

_TURN_SECONDS = 0.001


class Pacer:
    """One for each client. However many connections it has, its parsing gets a millisecond in each turn."""

    def __init__(self) -> None:
        # Callers add the time that they have spent.
        self.spent = 0.0
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        if self.spent > _TURN_SECONDS or self._queue.locked():
            async with self._queue:
                await asyncio.sleep(0)
                self.spent = 0.0


_in_use: WeakValueDictionary[str, Pacer] = WeakValueDictionary()


def pacer_of(client: str | None) -> Pacer:
    """Keep it for as long as the parsing goes on. None stands for a client that is not known yet."""
    return Pacer() if client is None else _in_use.setdefault(client, Pacer())
