"""Jobs that a guard repeats for as long as it runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5


async def repeat(job: Callable[[], Awaitable[None]], pause: float) -> None:
    """One failure must not end reloading or expiry for good."""
    while True:
        await asyncio.sleep(pause)
        try:
            await job()
        except Exception:
            logger.exception("upkeep failed")
            await asyncio.sleep(TICK_SECONDS)
