"""The supervisor's life: starting, restarting at SIGUSR2, and draining at SIGTERM."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import uvloop

from egressguard import __version__
from egressguard.config.settings import StartError
from egressguard.serve import handover
from egressguard.serve.control import Inherited, describe
from egressguard.serve.forking import SIGNALS
from egressguard.serve.guard import Guard
from egressguard.serve.launch import Launch, announce, open_page, say_waiting
from egressguard.serve.listener import Listener
from egressguard.serve.messages import Drain
from egressguard.serve.reload import PolicyText
from egressguard.serve.saved import SavedSupervisor, Trial
from egressguard.serve.supervisor import Supervisor
from egressguard.serve.terminal import Terminal

logger = logging.getLogger(__name__)

# After `drain_timeout`, the workers get this long to write their last records.
_STOP_SECONDS = 5
# The new code takes about as long to start as its trial did. The workers wait this many times as long.
_START_MARGIN = 3


def supervise(launch: Launch, terminal: Terminal) -> None:
    """Raises PolicyError or StartError before anything is served."""
    state = handover.received()
    if isinstance(state, Trial):
        uvloop.run(_run_trial(launch, state.policy))
        return
    # These two signals end a process by default, so they are blocked until they have handlers. After a
    # restart, all of SIGNALS are blocked already.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGUSR2])
    # If our parent ignored SIGCHLD, the kernel would reap a worker before we learn how it ended.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Not uvloop: libuv keeps descriptors of its own across a fork, and a worker closes all that it inherits.
    asyncio.run(_supervise(launch, terminal, state))


async def _run_trial(launch: Launch, policy: PolicyText) -> None:
    """Make all that a supervisor and a worker need, short of listening and writing."""
    settings = replace(launch.settings, ask=False)
    with socket.socket() as unbound:
        guard = Guard(settings, Inherited(policy, unbound if settings.admin else None))
        open_page(launch, guard)
        guard.stop()
    print(handover.PASSED, flush=True)


async def _supervise(launch: Launch, terminal: Terminal, state: SavedSupervisor | None) -> None:
    loop, supervisor = asyncio.get_running_loop(), Supervisor(launch, state)
    stops: asyncio.Queue[None] = asyncio.Queue()
    wanted = asyncio.Event()
    with ExitStack() as cleanup:
        listeners = [cleanup.enter_context(closing(each)) for each in _open_listeners(launch, state)]
        loop.add_signal_handler(signal.SIGUSR2, wanted.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stops.put_nowait, None)
        cleanup.callback(supervisor.stop)
        await supervisor.start(listeners, launch.workers)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if state:
            cleanup.callback(asyncio.create_task(_say_restarted(supervisor)).cancel)
        else:
            announce(launch, supervisor, listeners, supervisor.page)

        stop = asyncio.create_task(stops.get())
        while launch.restarts and await _unless_stopped(stop, wanted.wait()):
            wanted.clear()
            await _restart(supervisor, terminal, stop)
        await stop
        for listener in listeners:
            listener.close()
        await _drain(supervisor, stops)


def _open_listeners(launch: Launch, state: SavedSupervisor | None) -> Iterator[Listener]:
    if state:
        for spec, saved in zip(launch.specs, state.listeners, strict=True):
            yield Listener(spec, launch.socket_mode, saved.fd, saved.inode)
    else:
        for spec in launch.specs:
            yield Listener(spec, launch.socket_mode)


async def _say_restarted(supervisor: Supervisor) -> None:
    await supervisor.pool.until(lambda: supervisor.pool.all_ready)
    await supervisor.catch_up()
    logger.info("restarted on egressguard %s: %s", __version__, describe(supervisor.policy))


async def _unless_stopped[T](stop: asyncio.Task[None], job: Coroutine[Any, Any, T]) -> T | None:
    """The job's result, or None if `stop` came first."""
    task = asyncio.create_task(job)
    await asyncio.wait([stop, task], return_when=asyncio.FIRST_COMPLETED)
    if not stop.done():
        return task.result()
    task.cancel()
    await asyncio.wait([task])
    return None


async def _restart(supervisor: Supervisor, terminal: Terminal, stop: asyncio.Task[None]) -> None:
    """Returns only if there is no restart."""
    logger.info("restarting")
    tried = supervisor.policy_text
    problem, seconds = await _unless_stopped(stop, _trial(supervisor)) or (None, 0.0)
    async with supervisor.applying:
        # A policy that came into force meanwhile needs a trial of its own. Reloads wait for that one, or a
        # file that changes often would put the restart off for ever.
        if not problem and supervisor.policy_text is not tried:
            problem, seconds = await _unless_stopped(stop, _trial(supervisor)) or (None, 0.0)
        if not supervisor.pool.has_room_for_restart:
            problem = "too many workers from earlier restarts still have connections"
        if problem:
            logger.error("the guard was not restarted, and serves on as it was:\n%s", problem)
        elif not stop.done():
            await _execute(supervisor, terminal, stop, _START_MARGIN * seconds)


async def _trial(supervisor: Supervisor) -> tuple[str | None, float]:
    """Why the installed code cannot start, if so, and how many seconds it took to find out."""
    began = time.monotonic()
    problem = await handover.why_not(supervisor.policy_text)
    seconds = time.monotonic() - began
    # The new supervisor takes for granted that the old workers have the policy.
    await supervisor.policy_adopted()
    return problem, seconds


async def _execute(
    supervisor: Supervisor, terminal: Terminal, stop: asyncio.Task[None], silence: float
) -> None:
    """Raises StartError if the program has gone since its trial."""
    # A blocked signal stays pending across the exec.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    await supervisor.finish_before_exec()
    if stop.done():
        signal.raise_signal(signal.SIGTERM)
    state = supervisor.save(silence)
    terminal.finish()
    try:
        handover.execute(state)
    except OSError as error:
        raise StartError(f"the restart failed after its trial had passed: {error.strerror}.") from None


async def _drain(supervisor: Supervisor, stops: asyncio.Queue[None]) -> None:
    pool, seconds = supervisor.pool, supervisor.settings.limits.drain_timeout
    supervisor.draining = pool.stopping = True
    pool.tell(Drain(seconds))
    await supervisor.catch_up()
    say_waiting(seconds, sum(member.transfers for member in pool.members))
    again = asyncio.create_task(stops.get())
    emptied = asyncio.create_task(pool.until(lambda: not pool.members))
    await asyncio.wait([again, emptied], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    pool.tell(Drain(0))
    await asyncio.wait([emptied], timeout=_STOP_SECONDS)
