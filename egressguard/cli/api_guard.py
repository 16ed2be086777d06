"""The program that `egressguard.Guard` starts.

It reads its request from standard input, and sends its event to standard output. It stops when the program
that started it has gone.
"""

import os
import select
import signal
import sys
import threading

from egressguard.serve.child import serve_as_child
from egressguard.serve.encoding import decode
from egressguard.serve.events import StartRequest
from egressguard.tools.review.factory import make_page


def _stop_without(parent: int) -> None:
    """Standard input ends with the parent, unless a fork of the parent holds the pipe too."""
    while os.getppid() == parent and not select.select([0], [], [], 1)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    # The parent's thread may have blocked the signal, and a child inherits that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    # Nothing that is printed from here on can be taken for an event.
    events = os.dup(1)
    os.dup2(2, 1)
    request = decode(sys.stdin.buffer.readline(), StartRequest)
    threading.Thread(target=_stop_without, args=(os.getppid(),), daemon=True).start()
    return serve_as_child(request, events, make_page)


if __name__ == "__main__":
    sys.exit(main())
