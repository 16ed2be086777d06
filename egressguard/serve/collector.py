"""Keeping a large policy away from the garbage collector, whose walk over it would stall every tunnel.

The benchmark `reload-stall` needs this: no tunnel may stall for 100 ms while 100,000 entries reload.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1


@contextmanager
def exempt_from_collection() -> Iterator[None]:
    """What the block builds is never walked by a full collection. It is still freed when nothing uses it.

    Freezing takes every object in the process, and a frozen cycle is lost for good. mitmproxy leaves one
    for each connection, so those are collected before the block, during it and after it.
    """
    young, middle, old = gc.get_threshold()
    gc.collect()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
        gc.collect(1)
        gc.freeze()
    finally:
        gc.set_threshold(young, middle, old)
