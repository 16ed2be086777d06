"""Sharing the processor, for input that is slow to parse, such as tiny frames or chunks."""

import asyncio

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
