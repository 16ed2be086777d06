"""The process behind `egressguard.Guard`: `serve`, told its settings on standard input.

It answers with one line, once it is serving or has failed, and stops when the caller is gone.
"""

import json
import os
import select
import signal
import sys
import threading
from collections.abc import Sequence

from egressguard.config.settings import StartError, read_settings
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.policy.secrets import PLACEHOLDER
from egressguard.serve import ANSWER
from egressguard.serve.control import Control
from egressguard.serve.launch import Launch, url_of
from egressguard.serve.listener import Listener, read_listen
from egressguard.serve.serving import serve
from egressguard.tools.review.factory import make_page

_SOCKET_MODE = 0o660


def _answer(**facts: object) -> None:
    """In one write, since messages go to the same pipe."""
    os.write(1, f"{ANSWER}{json.dumps(facts)}\n".encode())


def _ready(guard: Control, listeners: Sequence[Listener]) -> None:
    credentials = (rule.credential for rule in guard.policy.rules if rule.credential)
    _answer(
        url=url_of(listeners[0].endpoint) if listeners[0].endpoint else listeners[0].place,
        admin_url=guard.admin_endpoint and url_of(guard.admin_endpoint),
        placeholders={each.variable: PLACEHOLDER for each in credentials if each.variable},
    )


def _stop_without(caller: int) -> None:
    """Standard input ends with the caller, unless a fork of it holds the pipe too."""
    while os.getppid() == caller and not select.select([0], [], [], 1)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    # The caller's thread may have blocked it, and a child inherits that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    request = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_without, args=(os.getppid(),), daemon=True).start()
    try:
        settings = read_settings(request["settings"])
        listen = read_listen(request["listen"], chosen=request["listen_chosen"])
        serve(
            Launch(
                settings,
                [listen],
                _SOCKET_MODE,
                True,
                request["workers"],
                make_page,
                restarts=False,
                ready=_ready,
            )
        )
    except (BadValue, PolicyError, StartError) as error:
        _answer(error=str(error))


if __name__ == "__main__":
    main()
