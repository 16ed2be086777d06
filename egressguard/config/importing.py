"""Loading many modules at the start of a process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector while modules load, which shortens the start of `run`.

    Modules last as long as the process, so searching them for garbage is wasted work.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
