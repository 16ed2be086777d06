"""Running a guard until a signal: under a supervisor, or all in this process."""

import asyncio
import logging
import signal
from contextlib import ExitStack, closing

import uvloop

from egressguard.serve.events import REFRESH_SECONDS
from egressguard.serve.guard import Guard
from egressguard.serve.launch import Launch, announce, open_page, say_waiting
from egressguard.serve.listener import Listener
from egressguard.serve.terminal import Terminal, take_over_terminal

logger = logging.getLogger(__name__)


def serve(launch: Launch) -> None:
    """Raises PolicyError or StartError before anything is served."""
    logging.getLogger("egressguard").setLevel(logging.WARNING if launch.quiet else logging.INFO)
    with ExitStack() as cleanup:
        terminal = take_over_terminal()
        cleanup.callback(terminal.finish)
        if launch.workers:
            # A run has no workers, and the benchmark of `run -- true` would pay for this import.
            from egressguard.serve.supervising import supervise

            supervise(launch, terminal)
        else:
            uvloop.run(_run_alone(launch, terminal, cleanup))


async def _run_alone(launch: Launch, terminal: Terminal, cleanup: ExitStack) -> None:
    loop, guard = asyncio.get_running_loop(), Guard(launch.settings)
    listeners = [cleanup.enter_context(closing(Listener(spec, launch.socket_mode))) for spec in launch.specs]
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    loop.add_signal_handler(signal.SIGUSR2, logger.warning, "a guard with --workers 0 cannot restart")
    if terminal.shows_refusals:
        guard.recorder.watchers.append(terminal.show_refusal)
    page = open_page(launch, guard)
    guard.start(listener.endpoint for listener in listeners if listener.endpoint)
    for listener in listeners:
        listener.start(guard.context)
    announce(launch, guard, listeners, page)

    await signals.get()
    for listener in listeners:
        listener.close()
    logins = guard.traffic.resources.logins
    guard.draining = guard.traffic.draining = logins.stopping = True
    seconds = guard.settings.limits.drain_timeout
    deadline = loop.time() + seconds
    say_waiting(seconds, len(guard.gate.transfers))
    while guard.traffic.connections.taken and signals.empty() and loop.time() < deadline:
        await asyncio.sleep(0.02)
    if logins.refreshes:
        logger.warning("waiting for a login's new tokens, without which its sign-in would be lost")
    while logins.refreshes and signals.empty() and loop.time() < deadline + REFRESH_SECONDS:
        await asyncio.sleep(0.02)
    if page:
        page.close()
    guard.stop()
