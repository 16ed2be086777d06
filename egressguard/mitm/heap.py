"""Giving the memory of freed bodies back to the system.

glibc shrinks its heap only from the top. So one small object that was made during a burst of bodies would
keep the whole burst resident. tests/abuse/test_memory.py holds that the memory goes back.
"""

import asyncio
import ctypes

# Bodies that end within this time share one pass over the heap.
_DELAY_SECONDS = 0.2
# musl has no such call, and returns large blocks by itself.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _keep: 0)
_due = False


def trim_soon() -> None:
    global _due
    if not _due:
        _due = True
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, _trim)


def _trim() -> None:
    global _due
    _due = False
    _malloc_trim(ctypes.c_size_t(0))
