"""A worker: a fork of the supervisor that serves the listeners, and does what the supervisor's messages say.

It takes no signal and never reads the policy file. When its link closes or stays silent, it cuts its
connections and ends.
"""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from socket import socket
from typing import Any
from weakref import WeakValueDictionary

from egressguard.asking.approvals import Approvals
from egressguard.config.settings import StoreUrl
from egressguard.core.net.tasks import start
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import PolicyError
from egressguard.limits.connections import ConnectionLimits
from egressguard.limits.counts import Row
from egressguard.limits.store.threaded import ThreadedStore
from egressguard.log.kept import KeptRefusals, cannot_be_read_back
from egressguard.log.metrics import Metrics
from egressguard.log.record import Record
from egressguard.log.recorder import Recorder, RefusalKey
from egressguard.serve import libraries, messages
from egressguard.serve.control import Control, open_log
from egressguard.serve.link import Link
from egressguard.serve.listener import Listener
from egressguard.serve.reload import build_policy
from egressguard.serve.remote import RemoteQuestions, RemoteStore
from egressguard.serve.traffic import Traffic
from egressguard.tokens.keyring import Keyring

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.02
# An old worker closes a keep-alive connection that has been idle for twice this. Servers do so too.
_WIND_DOWN_SECONDS = 30
_FLUSH_SECONDS = 30
# The supervisor sends a message each second. Without one for this long, a worker ends with this status.
_UNSUPERVISED_SECONDS = 8
UNSUPERVISED = 4
# A worker's timer fires once in each step. If it has not for the longer time, the worker was stopped.
_STEP_SECONDS, _STOPPED_SECONDS = 0.25, 1.25


@dataclass(frozen=True, slots=True)
class Assignment:
    # The worker's copy of the supervisor, as it was at the fork. It is only read.
    control: Control
    listeners: Sequence[Listener]
    workers: int
    shared_line: int


class Worker:
    """Must be made inside the running loop. Raises StartError."""

    def __init__(self, assignment: Assignment, sock: socket, row: Row) -> None:
        control = assignment.control
        self._assignment = assignment
        self._settings = settings = control.settings
        self._ended = asyncio.Event()
        self._end_at = math.inf
        self._tasks: set[asyncio.Task[None]] = set()
        self._status = 0
        self._asking_why: WeakValueDictionary[RefusalKey, asyncio.Lock] = WeakValueDictionary()
        self._link = Link(sock, self._handle, self._ended.set)
        self._log = open_log(settings, assignment.shared_line, like=control.log)
        self.recorder = Recorder(self._log, Metrics(), settings.run, assignment.workers)
        self._kept = KeptRefusals()
        if control.admin_endpoint and cannot_be_read_back(settings.log):
            self.recorder.watchers.append(self._kept.add)
        self._keyring = Keyring(control.policy_file.path.parent)
        self._keyring.read(control.policy)
        self._approvals = Approvals()
        for change in control.asking.questions.approvals.history() if control.asking else ():
            self._approvals.apply(change)
        self._traffic = Traffic(
            settings,
            control.policy,
            policy_folder=control.policy_file.path.parent,
            decryption=control.decryption,
            keyring=self._keyring,
            recorded_keys=control.keyring.fingerprints(control.policy),
            recorder=self.recorder,
            store=ThreadedStore(settings.store)
            if isinstance(settings.store, StoreUrl)
            else RemoteStore(self._link, str(settings.store or "in the supervisor")),
            connections=ConnectionLimits(settings.limits, row, assignment.workers),
            questions=RemoteQuestions(self._link, self._approvals) if settings.ask else None,
        )
        self._traffic.why.all_refusals = self._all_refusals

    async def _handle(self, request: messages.Request) -> None:
        match request:
            case messages.SendReport(with_open_bytes):
                self._report(with_open_bytes)
            case messages.AdoptPolicy():
                await self._adopt(request)
            case messages.ApplyAnswer():
                self._approvals.apply(request.read())
            case messages.Retire():
                self._retire()
            case messages.Drain(seconds):
                self._drain(seconds)
            case _:
                raise ValueError(f"a worker takes no {type(request).__name__}")

    async def run(self) -> int:
        """Returns the exit status."""
        control, listeners = self._assignment.control, self._assignment.listeners
        try:
            self._traffic.start(
                filter(None, [control.admin_endpoint, *(each.endpoint for each in listeners)])
            )
            for listener in listeners:
                listener.start(self._traffic.context, shared=self._assignment.workers > 1)
            self._link.tell(messages.Serving())
            self._start_job(self._watch_supervisor())
            self._start_job(self._catch_up_after_stops())
            await self._ended.wait()
            return self._status
        finally:
            for task in list(self._tasks):
                task.cancel()
            for listener in listeners:
                listener.stop()
            self._traffic.stop()
            self._report(False)
            self._log.close()
            self._link.flush(_FLUSH_SECONDS)

    async def _watch_supervisor(self) -> None:
        """A supervisor that has stopped sends no new policy and takes no approval back."""
        link = self._link
        while link.silent_seconds < max(_UNSUPERVISED_SECONDS, link.expected_silence):
            await asyncio.sleep(1)
            link.silent_seconds += 1
        logger.error("the supervisor has been silent for %d s, so a worker ends", link.silent_seconds)
        self._status = UNSUPERVISED
        self._ended.set()

    async def _catch_up_after_stops(self) -> None:
        """A worker that was stopped may have missed a revocation, so it serves nothing until it has asked."""
        poller = self._traffic.context.poller
        with suppress(ConnectionError):
            while True:
                poller.run_until(time.monotonic() + _STOPPED_SECONDS)
                await asyncio.sleep(_STEP_SECONDS)
                if poller.paused:
                    await self._link.call(messages.CatchUp())

    def _report(self, with_open_bytes: bool) -> None:
        """Sends what was counted since the last report. It is not sent as a reply, which a restart loses."""
        if with_open_bytes:
            # Someone is reading the metrics, so repeats that were only counted are written to the log.
            self.recorder.allowances.flush()
        open_bytes = self._traffic.in_flight() if with_open_bytes else {}
        tally = messages.Tally.take(self.recorder, open_bytes, self._kept.take())
        self._link.tell(messages.Report(tally, self._log.writable, len(self._traffic.gate.transfers)))

    async def _all_refusals(self, sandbox: RefusalKey) -> list[Record]:
        """Each sandbox gets one call at a time. The replies are long, and a new policy waits behind them."""
        async with self._asking_why.setdefault(sandbox, asyncio.Lock()):
            result = await self._link.call(messages.ListRefusals(messages.SandboxKey.of(sandbox)))
        return result.records if isinstance(result, messages.SandboxRefusals) else []

    async def _adopt(self, text: messages.AdoptPolicy) -> None:
        """A worker that cannot follow the policy in force must not serve, so any failure here ends it."""
        try:
            policy = await asyncio.to_thread(self._build, text)
        except PolicyError as error:
            logger.error("a worker cannot use the new policy, so it ends:\n%s", error)
            self._link.close()
            return
        self._start_job(self._traffic.adopt(policy, lambda: None))

    def _build(self, text: messages.AdoptPolicy) -> Policy:
        control = self._assignment.control

        def prepare(policy: Policy) -> None:
            libraries.load_for(self._settings, policy)
            control.decryption.prepare(policy)
            self._keyring.read(policy)

        return build_policy(text.content, control.policy_file.path, text.presets, self._settings, prepare)

    def _start_job(self, job: Coroutine[Any, Any, None]) -> None:
        """Starts a job in the background. If the job fails, the worker ends."""
        self._tasks.add(task := start(job))
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("internal error: a worker ends", exc_info=task.exception())
            self._link.close()

    def _retire(self) -> None:
        """New workers have taken over. What is open here may finish."""
        if self._end_at == math.inf:
            self._traffic.context.retiring = True
            self._end_within(self._settings.limits.handover_timeout)
            self._start_job(self._wind_down())

    async def _wind_down(self) -> None:
        seconds = self._settings.limits.handover_timeout
        half_time = time.monotonic() + seconds / 2
        while True:
            await asyncio.sleep(min(_WIND_DOWN_SECONDS, seconds / 4))
            for session in list(self._traffic.context.sessions):
                session.wind_down(time.monotonic() >= half_time)

    def _drain(self, seconds: float) -> None:
        self._traffic.draining = self._traffic.resources.logins.stopping = True
        self._end_within(seconds)

    def _end_within(self, seconds: float) -> None:
        first, self._end_at = self._end_at == math.inf, min(self._end_at, time.monotonic() + seconds)
        if first:
            for listener in self._assignment.listeners:
                listener.accept_waiting()
                listener.stop()
            self._start_job(self._end_when_empty())

    async def _end_when_empty(self) -> None:
        while self._traffic.connections.taken and time.monotonic() < self._end_at:
            await asyncio.sleep(_LOOK_SECONDS if self._traffic.draining else 10 * _LOOK_SECONDS)
        self._ended.set()
