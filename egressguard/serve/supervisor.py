"""The supervisor: a guard's `Control`, whose traffic is served by workers.

It accepts no sandbox's connection and judges nothing. It keeps what the workers must have in common: the
policy in force, the counters, recent refusals, questions and answers, and the budgets.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from egressguard.config.settings import StartError
from egressguard.core.net.tasks import start
from egressguard.core.policy.request import Request
from egressguard.core.wire.attempt import Attempt, Caller
from egressguard.limits.counts import Table, size_table
from egressguard.log.metrics import Snapshot
from egressguard.policy_file.loading import presets
from egressguard.serve import messages
from egressguard.serve.budgets import SharedBudgets
from egressguard.serve.control import Control, Inherited
from egressguard.serve.handover import memory_file
from egressguard.serve.launch import Launch, open_page
from egressguard.serve.listener import Listener
from egressguard.serve.pool import Member, Pool
from egressguard.serve.saved import SavedAskSocket, SavedListener, SavedSupervisor
from egressguard.serve.worker import Assignment

_PROBE_SECONDS = 1
_TIDY_SECONDS = 30


class Supervisor(Control):
    """Raises PolicyError or StartError. After a restart, `state` is what `save` gave."""

    def __init__(self, launch: Launch, state: SavedSupervisor | None) -> None:
        settings = launch.settings
        self._budgets = SharedBudgets(settings.store, state.budgets if state else {})
        self._shared_line: int = state.shared_line_fd if state else memory_file()
        self._table_file: int = state.table_fd if state else memory_file()
        super().__init__(settings, _inherited(state, self._shared_line))
        try:
            if not state:
                size_table(self._table_file, self.capacity)
            self._table = Table(self._table_file)
        except OSError as error:
            fix = "Raise `ulimit -f` and `ulimit -v`, or use --workers 0."
            raise StartError(f"the workers cannot share memory: {error.strerror}. {fix}") from None
        self._state = state
        self._catching_up: asyncio.Task[None] | None = None
        self._next_catch_up: asyncio.Task[None] | None = None
        self._wants_open_bytes = False
        # Once these tasks have ended, every worker has the policy and the log says so.
        self._adopting: list[asyncio.Task[None]] = []
        self.page = open_page(launch, self, state.page_token if state else None)

    async def start(self, listeners: Sequence[Listener], workers: int) -> None:
        """Returns once it serves. Raises StartError."""
        self._listeners = listeners
        self.pool = Pool(Assignment(self, listeners, workers, self._shared_line), self._table, self._handle)
        self._record_start()
        state, self._state = self._state, None
        if state:
            self._restore(state)
        if self.asking:
            self.asking.questions.approvals.watchers.append(
                lambda change: self.pool.tell(messages.ApplyAnswer.of(change))
            )
        if state and state.policy_sha256 != self.policy.sha256:
            # The new release's presets differ.
            await self._apply(lambda: None)
        self.pool.start()
        # After a restart, the old workers serve until the new ones do, however long that takes.
        if not state and not await self.pool.started():
            raise StartError("a worker could not start.")
        self._start_control()
        self._repeat(self._follow_log, _PROBE_SECONDS)
        self._repeat(self._tidy, _TIDY_SECONDS)

    def stop(self) -> None:
        self._stop_control()
        self.pool.kill()
        self._budgets.close()
        if self.page:
            self.page.close()
        self.log.close()

    # What workers ask of the supervisor.

    async def _handle(self, member: Member, request: messages.Request) -> messages.Result:
        match request:
            case messages.Report(tally, log_writable, transfers):
                member.log_writable, member.transfers = log_writable, transfers
                self._add(tally)
            case messages.Settle(worker, claims):
                return await self._budgets.settle(worker, claims)
            case messages.Hold():
                return messages.Released() if await self._hold(request) else None
            case messages.ListRefusals(sandbox):
                await self._next_reports()
                return messages.SandboxRefusals(sandbox, self.recorder.recent_refusals(*sandbox.read()))
            case _:
                raise ValueError(f"a supervisor takes no {type(request).__name__}")
        return None

    def _add(self, tally: messages.Tally) -> None:
        self.metrics.add(tally.counts)
        for refusals in tally.refusals:
            sandbox = refusals.sandbox.read()
            for record in refusals.records:
                self.recorder.remember(sandbox, record)
        if self.page:
            for record in tally.kept:
                self.page.kept.add(record)

    async def _hold(self, hold: messages.Hold) -> bool:
        assert self.asking
        subject = hold.subject.read()._replace(request=hold.request)
        attempt = Attempt(Caller(subject.sandbox.source, hold.peer), hold.attempt_id)
        attempt.request = Request(subject.host, subject.port, path=None if hold.is_tunnel else "/")
        return await self.asking.questions.hold(subject, attempt)

    # What the supervisor asks of workers.

    async def _apply(self, adopted: Callable[[], None]) -> None:
        """It does not wait for the workers, or a stopped one would keep the next policy from the others."""
        self._adopting += self.pool.send_policy(
            messages.AdoptPolicy(self.policy_text.content, dict(presets()))
        )
        self._once_adopted(adopted)

    def _once_adopted(self, action: Callable[[], None]) -> None:
        async def act_after(earlier: list[asyncio.Task[None]]) -> None:
            if pending := [task for task in earlier if not task.done()]:
                await asyncio.wait(pending)
            action()

        self._adopting = [start(act_after(self._adopting))]

    async def policy_adopted(self) -> None:
        if self._adopting:
            await asyncio.wait(self._adopting)

    async def catch_up(self) -> None:
        # To count the bytes of open connections, a worker must walk them all. So a sandbox's `why`
        # does not ask for that.
        self._wants_open_bytes = True
        await self._next_reports()

    async def _next_reports(self) -> None:
        """Calls during one round of reports share the next round, so `why` cannot flood the workers."""
        if not self._next_catch_up:
            self._next_catch_up = asyncio.create_task(self._catch_up_after(self._catching_up))
        await asyncio.shield(self._next_catch_up)

    async def _catch_up_after(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        self._catching_up, self._next_catch_up = self._next_catch_up, None
        with_open_bytes, self._wants_open_bytes = self._wants_open_bytes, False
        await self.pool.collect_reports(with_open_bytes)

    async def _follow_log(self) -> None:
        self.recorder.tick()

    async def _tidy(self) -> None:
        self._budgets.memory.tidy()

    @property
    def log_writable(self) -> bool:
        return self.log.writable and all(member.log_writable for member in self.pool.members)

    def _problem(self) -> str | None:
        # After a restart, the old workers serve only until all the new ones first do.
        serving = any(each.ready and not (each.old and self.pool.all_ready) for each in self.pool.members)
        return super()._problem() or (None if serving else "no worker is running")

    def _snapshot(self) -> Snapshot:
        policy, valid = self.policy, self.policy_file.error is None
        pids = tuple(member.pid for member in self.pool.members)
        return Snapshot(
            self._table.total(), Counter(), policy.sha256, policy.mode, valid, self.log_writable, pids
        )

    # Restarting.

    async def finish_before_exec(self) -> None:
        """Finishes what an exec would cut off. New connections wait in the sockets' queues."""
        loop = asyncio.get_running_loop()
        for listener in filter(
            None, (self.admin_socket, self.ask_socket.listener if self.ask_socket else None)
        ):
            loop.remove_reader(listener)
        for task in self._upkeep:
            task.cancel()
        await self.admin.finish()
        if self.page:
            self.page.close()
        await asyncio.gather(*(self.asking.stop() if self.asking else ()), return_exceptions=True)
        await loop.shutdown_default_executor()

    def save(self, silence: float) -> SavedSupervisor:
        """Nothing may be done after this but the exec. The workers wait for us for `silence` seconds."""
        for member in self.pool.members:
            member.link.announce_pause(silence)
        asks = self.ask_socket
        approvals = self.asking.questions.approvals.history() if self.asking else []
        self.log.close()
        return SavedSupervisor(
            policy=self.policy_text,
            policy_sha256=self.policy.sha256,
            shared_line_fd=self._shared_line,
            table_fd=self._table_file,
            admin_fd=self.admin_socket.fileno() if self.admin_socket else None,
            ask_socket=SavedAskSocket(asks.listener.fileno(), str(asks.path)) if asks else None,
            listeners=[SavedListener(each.fileno(), each.inode()) for each in self._listeners],
            workers=self.pool.save(),
            page_token=self.page.token if self.page else None,
            budgets=self._budgets.memory.ledgers,
            approvals=[messages.ApplyAnswer.of(change) for change in approvals],
            tally=messages.Tally.take(self.recorder, {}, self.page.kept.take() if self.page else []),
        )

    def _restore(self, state: SavedSupervisor) -> None:
        self._add(state.tally)
        if self.asking:
            for answer in state.approvals:
                self.asking.questions.approvals.apply(answer.read())
        self.pool.restore(state.workers)


def _inherited(state: SavedSupervisor | None, shared_line: int) -> Inherited:
    if not state:
        return Inherited(shared_line=shared_line)
    asks = state.ask_socket
    return Inherited(
        policy=state.policy,
        admin_socket=None if state.admin_fd is None else socket.socket(fileno=state.admin_fd),
        ask_socket=(socket.socket(fileno=asks.fd), Path(asks.path)) if asks else None,
        shared_line=shared_line,
    )
