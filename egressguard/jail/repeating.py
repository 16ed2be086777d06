"""Looking again and again, in a thread, at what the kernel does not report."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SHORTEST_PAUSE = 0.2


@contextmanager
def repeating(*jobs: Callable[[], object], share: float) -> Iterator[None]:
    """Each job takes at most that `share` of a core. One that raises OSError is tried again."""
    over = threading.Event()

    def run() -> None:
        due = dict.fromkeys(jobs, 0.0)
        while not over.wait(_SHORTEST_PAUSE):
            for job in jobs:
                if time.monotonic() >= due[job]:
                    began = time.thread_time()
                    with suppress(OSError):
                        job()
                    due[job] = time.monotonic() + (time.thread_time() - began) / share

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
