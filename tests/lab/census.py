"""Tells what a running guard has stranded: objects that nothing uses and that it would never free.

A test copies this file to `sitecustomize.py` on the guard's PYTHONPATH, and connects to the socket named by
CENSUS_SOCKET. The answer is a JSON object of counts by type. With CENSUS_OF_CYCLES set, the garbage
collector never runs, and the answer also has all that only it could have freed.
"""

import gc
import json
import os
import socket
import threading
from collections import Counter


def _stranded():
    if gc.isenabled():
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


def _serve(listener):
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(json.dumps(_stranded()).encode())


if __name__ == "sitecustomize":
    if "CENSUS_OF_CYCLES" in os.environ:
        gc.disable()
    _listener = socket.socket(socket.AF_UNIX)
    _listener.bind("\0" + os.environ["CENSUS_SOCKET"])
    _listener.listen()
    threading.Thread(target=_serve, args=(_listener,), daemon=True).start()
