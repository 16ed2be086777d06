"""Tells what a running guard holds, from inside the process that serves.

A test copies this file to `sitecustomize.py` on the guard's PYTHONPATH, connects to the socket named by
CENSUS_SOCKET, and sends a line that names one of `_QUESTIONS`. The answer is JSON.
"""

import gc
import json
import os
import socket
import sys
import threading
import tracemalloc
from collections import Counter


def _stranded():
    """Counts by type of the objects that nothing uses and that the guard would never free.

    With CENSUS_OF_CYCLES set, the garbage collector never runs, so all that only it could free counts too.
    """
    if "CENSUS_OF_CYCLES" not in os.environ:
        gc.collect()
    gc.unfreeze()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    found = Counter(f"{type(each).__module__}.{type(each).__qualname__}" for each in gc.garbage)
    gc.garbage.clear()
    gc.collect()
    if "CENSUS_OF_CYCLES" in os.environ:
        # Compiled code can lose count of a reference, and then not even the collector frees the object.
        found.update("leaked error" for each in gc.get_objects() if type(each).__name__ == "CancelledError")
    return found


def _peak():
    """The most bytes that Python objects made since the first such question have held at one time.

    Resident memory would also count the gaps between them, which vary from run to run by as much again.
    """
    if not tracemalloc.is_tracing():
        tracemalloc.start()
    return tracemalloc.get_traced_memory()[1]


_QUESTIONS = {"pid": os.getpid, "stranded": _stranded, "peak": _peak}


def _serve(listener):
    while True:
        with listener.accept()[0] as connection, connection.makefile() as lines:
            connection.sendall(json.dumps(_QUESTIONS[lines.readline().strip()]()).encode())


def _listen():
    listener = socket.socket(socket.AF_UNIX)
    # Or a worker would close it, as one of its supervisor's.
    listener.set_inheritable(True)
    listener.bind("\0" + os.environ["CENSUS_SOCKET"])
    listener.listen()
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()


if __name__ == "sitecustomize":
    if "CENSUS_OF_CYCLES" in os.environ:
        # Not `gc.disable`, as the guard enables the collector once it has imported its modules.
        gc.set_threshold(0)
    # Under `serve`, the traffic is in the one worker.
    os.register_at_fork(after_in_child=_listen) if "serve" in sys.orig_argv else _listen()
