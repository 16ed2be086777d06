"""The one way to run a guard as a child process. `run` forks to get here, and `egressguard.Guard` spawns."""

import os
import socket
from contextlib import suppress
from functools import partial

from egressguard.config.settings import StartError, read_settings
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.policy.secrets import PLACEHOLDER
from egressguard.serve.encoding import encode
from egressguard.serve.events import Event, Failed, ListenAt, ListenOn, Ready, StartRequest
from egressguard.serve.guard import Guard
from egressguard.serve.harness import Harness
from egressguard.serve.launch import Launch, Started, url_of
from egressguard.serve.listener import ListenSpec, read_listen
from egressguard.serve.page import PageFactory
from egressguard.serve.probes import WhileVerifying
from egressguard.serve.serving import serve

_SOCKET_MODE = 0o660


def serve_as_child(request: StartRequest, events: int, make_page: PageFactory) -> int:
    """Serves until SIGTERM, and returns the exit status. `events` is the pipe to the parent."""
    try:
        launch = Launch(
            settings=read_settings(request.settings),
            specs=[_listen_spec(request.listen)],
            socket_mode=_SOCKET_MODE,
            quiet=request.quiet,
            workers=request.workers,
            make_page=make_page,
            on_ready=partial(_send_ready, events, request),
            restarts=False,
        )
        serve(launch)
    except (BadValue, PolicyError, StartError) as error:
        _send(events, Failed(str(error)))
        return 1
    return 0


def _listen_spec(listen: ListenAt | ListenOn) -> ListenSpec:
    if isinstance(listen, ListenOn):
        return ListenSpec(listen.name, socket.socket(fileno=listen.fd))
    return read_listen(listen.address, chosen=listen.chosen)


def _send_ready(events: int, request: StartRequest, started: Started) -> None:
    guard, listener = started.guard, started.listeners[0]
    if request.harness is not None and isinstance(guard, Guard):
        Harness(guard, request.harness)
    if request.verifying is not None and isinstance(guard, Guard):
        guard.gate.features.identities = WhileVerifying(
            guard.gate.features, guard.recorder, request.verifying
        )
    credentials = (each for rule in guard.policy.rules for each in rule.credentials)
    ready = Ready(
        url=url_of(listener.endpoint) if listener.endpoint else listener.place,
        admin_url=url_of(guard.admin_endpoint) if guard.admin_endpoint else None,
        page_url=started.page_url,
        placeholders={name: PLACEHOLDER for each in credentials for name in each.variables},
    )
    _send(events, ready)


def _send(events: int, outcome: Ready | Failed) -> None:
    # A parent that has stopped reading is about to stop the guard too.
    with suppress(BrokenPipeError), open(os.dup(events), "wb") as pipe:
        pipe.write(encode(Event(outcome)))
