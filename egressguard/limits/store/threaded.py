"""Calling the store that --store names, from a thread."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from egressguard.config.settings import StartError, StoreUrl
from egressguard.limits.store.claims import TIMEOUT_SECONDS, Answers, Claim, Store, StoreError


class ThreadedStore:
    def __init__(self, where: Path | StoreUrl, *, on_demand: bool = False) -> None:
        """Raises StartError. A server that is down does not stop the start: it may be starting too.

        With `on_demand`, the store is opened only when a request first counts against a budget.
        """
        self.name = str(where)
        self._where = where
        self._store = None if on_demand else open_store(where)
        self._thread = ThreadPoolExecutor(1, "store")

    async def settle(self, claims: Sequence[Claim]) -> Answers:
        if not (self._store or claims):
            return Answers(epoch=0, granting=True, each=[])
        call = asyncio.wrap_future(self._thread.submit(self._settle, claims))
        return await asyncio.wait_for(call, TIMEOUT_SECONDS)

    def _settle(self, claims: Sequence[Claim]) -> Answers:
        self._store = self._store or _open(self._where)
        return self._store.settle(claims)

    def close(self, last: Sequence[Claim]) -> None:
        if last:
            with suppress(StoreError, TimeoutError):
                self._thread.submit(self._settle, last).result(TIMEOUT_SECONDS)
        if self._store:
            self._thread.submit(self._store.close)
        self._thread.shutdown(wait=False)


def _open(where: Path | StoreUrl) -> Store:
    """Redis is an optional extra, and tests/sandbox/test_run_start.py holds that a run loads no SQLite."""
    if isinstance(where, Path):
        from egressguard.limits.store.sqlite import SqliteStore

        return SqliteStore(where)
    from egressguard.limits.store.redis import RedisStore

    return RedisStore(where.url)


def open_store(where: Path | StoreUrl) -> Store:
    """Raises StartError."""
    try:
        return _open(where)
    except ModuleNotFoundError as error:
        fix = "Install egressguard[redis]." if error.name == "redis" else "This Python was built without it."
        raise StartError(f"the store {where} needs the module {error.name}. {fix}") from None
    except StoreError as error:
        raise StartError(f"cannot open the store {where}: {error}. Choose another with --store.") from None
