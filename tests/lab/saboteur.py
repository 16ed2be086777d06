"""Makes any function of a running guard raise. The product has no test mode, so this comes from outside.

A test copies this file to `sitecustomize.py` on the guard's PYTHONPATH, and sends `module:attribute` lines
to the socket named by SABOTEUR_SOCKET. The function is mended when the test hangs up.
"""

import importlib
import os
import socket
import sys
import threading
from functools import reduce


def _broken(*_, **__):
    raise RuntimeError("sabotage")


def _serve(listener):
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rw") as line:
            module, _, path = line.readline().strip().partition(":")
            *parents, name = path.split(".")
            owner = reduce(getattr, parents, importlib.import_module(module))
            original = getattr(owner, name)
            setattr(owner, name, _broken)
            print("broken", file=line, flush=True)
            line.readline()
            setattr(owner, name, original)
            print("mended", file=line, flush=True)


def _listen():
    listener = socket.socket(socket.AF_UNIX)
    # Or a worker would close it, as one of its supervisor's.
    listener.set_inheritable(True)
    listener.bind("\0" + os.environ["SABOTEUR_SOCKET"])
    listener.listen()
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()


if __name__ == "sitecustomize":
    # Under `serve`, the code to break runs in the one worker.
    os.register_at_fork(after_in_child=_listen) if "serve" in sys.orig_argv else _listen()
