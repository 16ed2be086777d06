"""The budgets that the supervisor keeps for its workers: in memory, or in the file that --store names.

Workers do not open that file themselves. A worker that was stopped in a transaction would lock it.
"""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, cast

from egressguard.config.settings import StoreUrl
from egressguard.limits.store.claims import TIMEOUT_SECONDS, Claim, StoreError
from egressguard.limits.store.memory import Ledgers, MemoryStore
from egressguard.limits.store.threaded import open_store
from egressguard.serve.messages import Settled, StoreFailed

if TYPE_CHECKING:
    from egressguard.limits.store.sqlite import SqliteStore


class SharedBudgets:
    """Raises StartError."""

    def __init__(self, where: Path | StoreUrl | None, ledgers: Ledgers) -> None:
        self.memory = MemoryStore(ledgers)
        self._file = cast("SqliteStore", open_store(where)) if isinstance(where, Path) else None
        if isinstance(where, StoreUrl):
            # Each worker connects to a server by itself. This only reports a mistake at the start.
            open_store(where).close()
        # A signal that this thread took just before a restart would be lost.
        blocked = (signal.SIG_BLOCK, signal.valid_signals())
        self._thread = ThreadPoolExecutor(1, "store", signal.pthread_sigmask, blocked)

    async def settle(self, worker: str, claims: list[Claim]) -> Settled | StoreFailed:
        if not self._file:
            return Settled([self.memory.settle(worker, claim) for claim in claims])
        call = asyncio.wrap_future(self._thread.submit(self._file.settle, claims, worker))
        try:
            return Settled((await asyncio.wait_for(call, TIMEOUT_SECONDS)).each)
        except (StoreError, TimeoutError) as error:
            return StoreFailed(str(error))

    def close(self) -> None:
        """Waits for the workers' last claims."""
        self._thread.shutdown()
        if self._file:
            self._file.close()
