"""The supervisor: a guard's `Control`, whose traffic is served by workers.

It accepts no sandbox's connection and judges nothing. It keeps what the workers must have in common: the
policy in force, the counters, recent refusals, questions and answers, and the budgets.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from egressguard.config.settings import StartError
from egressguard.core.net.tasks import start
from egressguard.core.policy.request import Request
from egressguard.core.wire.attempt import Attempt, Caller
from egressguard.limits.counts import Table, size_table
from egressguard.log.metrics import Snapshot
from egressguard.log.record import Record
from egressguard.policy_file.loading import presets
from egressguard.serve import messages
from egressguard.serve.budgets import SharedBudgets
from egressguard.serve.control import Control, Inherited
from egressguard.serve.handover import State, memory_file
from egressguard.serve.launch import Launch, open_page
from egressguard.serve.link import Handlers
from egressguard.serve.listener import Listener
from egressguard.serve.pool import Member, Pool
from egressguard.serve.reload import PolicyText
from egressguard.serve.worker import Assignment

_PROBE_SECONDS = 1
_TIDY_SECONDS = 30


class Supervisor(Control):
    """Raises PolicyError or StartError. After a restart, `state` is what `save` gave."""

    def __init__(self, launch: Launch, state: State | None) -> None:
        settings = launch.settings
        self._budgets = SharedBudgets(settings.store, state["budgets"] if state else {})
        self._shared_line: int = state["shared_line"] if state else memory_file()
        self._table_file: int = state["table"] if state else memory_file()
        super().__init__(settings, _inherited(state or {}, self._shared_line))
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
        # What must end before every worker is known to have the policy, and before that is in the log.
        self._adopting: list[asyncio.Task[None]] = []
        self.page = open_page(launch, self, state["token"] if state else None)

    async def start(self, listeners: Sequence[Listener], workers: int) -> None:
        """Returns once it serves. Raises StartError."""
        self._listeners = listeners
        self.pool = Pool(Assignment(self, listeners, workers, self._shared_line), self._table, self._handlers)
        self._announce()
        state, self._state = self._state, None
        if state:
            self._restore(state)
        if self.asking:
            self.asking.questions.approvals.watchers.append(
                lambda change: self.pool.tell("answer", messages.write_change(change))
            )
        if state and state["sha256"] != self.policy.sha256:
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

    def _handlers(self, member: Member) -> Handlers:
        return {
            "counted": partial(self._counted, member),
            "settle": self._budgets.settle,
            "hold": self._hold,
            "why": self._why,
        }

    def _counted(
        self, member: Member, counts: Any, refused: Any, kept: list[Record], writable: bool, transfers: int
    ) -> None:
        member.log_writable, member.transfers = writable, transfers
        self._take_in(counts, refused, kept)

    def _take_in(self, counts: Any, refused: Any, kept: list[Record]) -> None:
        self.metrics.add(counts)
        for fields, records in refused:
            caller = messages.read_caller(fields)
            for record in records:
                self.recorder.remember(caller, record)
        if self.page:
            for record in kept:
                self.page.kept.add(record)

    async def _hold(self, fields: Any, attempt_id: str, peer: str, is_tunnel: bool) -> None:
        assert self.asking
        subject = messages.read_subject(fields)
        request = Request(subject.host, subject.port, path=None if is_tunnel else "/")
        attempt = Attempt(Caller(subject.sandbox.source, peer), attempt_id)
        attempt.request = request
        await self.asking.questions.hold(subject, attempt)

    async def _why(self, fields: Any) -> list[Record]:
        await self._next_reports()
        return self.recorder.recent_refusals(*messages.read_caller(fields))

    # What the supervisor asks of workers.

    async def _apply(self, adopted: Callable[[], None]) -> None:
        """It does not wait for the workers, or a stopped one would keep the next policy from the others."""
        texts = {name: text.decode() for name, text in presets().items()}
        self._adopting += self.pool.send_policy((self.policy_text.content.decode("latin-1"), texts))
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
        # For these a worker walks all its connections, so a sandbox's `why` does not ask for them.
        self._wants_open_bytes = True
        await self._next_reports()

    async def _next_reports(self) -> None:
        """Those who ask during one round share the next, so a flood of `why` cannot flood the workers."""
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

    def trial_state(self) -> State:
        return {"policy": [self.policy_text.content.decode("latin-1"), self.policy_text.absent]}

    async def go_quiet(self) -> None:
        """Finish what an exec would cut. New callers wait in the sockets' queues."""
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

    def save(self, silence: float) -> State:
        """Nothing may be done after this but the exec. The workers wait for us for `silence` seconds."""
        self.pool.tell("report", False, silence=silence)
        admin = self.admin_socket and self.admin_socket.fileno()
        asks = self.ask_socket and [self.ask_socket.listener.fileno(), str(self.ask_socket.path)]
        listeners, workers = [each.save() for each in self._listeners], list(self.pool.save())
        descriptors = [self._shared_line, self._table_file, admin, asks and asks[0]]
        approvals = self.asking.questions.approvals.history() if self.asking else []
        self.log.close()
        return self.trial_state() | {
            "sha256": self.policy.sha256,
            "descriptors": [fd for fd in descriptors if fd is not None]
            + [each[0] for each in listeners]
            + [each[2] for each in workers],
            "shared_line": self._shared_line,
            "table": self._table_file,
            "admin": admin,
            "asks": asks,
            "listeners": listeners,
            "workers": workers,
            "token": self.page and self.page.token,
            "budgets": self._budgets.memory.accounts,
            "approvals": [messages.write_change(change) for change in approvals],
            "counts": self.metrics.take({}),
            "refused": [
                (messages.write_caller(caller), each) for caller, each in self.recorder.take_recent()
            ],
            "kept": self.page.kept.take() if self.page else [],
        }

    def _restore(self, state: State) -> None:
        self._take_in(state["counts"], state["refused"], state["kept"])
        if self.asking:
            for change in state["approvals"]:
                self.asking.questions.approvals.apply(messages.read_change(change))
        self.pool.restore(state["workers"])


def policy_text(state: State) -> PolicyText:
    content, absent = state["policy"]
    return PolicyText(content.encode("latin-1"), absent)


def _inherited(state: State, shared_line: int) -> Inherited:
    admin, asks = state.get("admin"), state.get("asks")
    return Inherited(
        policy_text(state) if state else None,
        None if admin is None else socket.socket(fileno=admin),
        asks and (socket.socket(fileno=asks[0]), Path(asks[1])),
        shared_line,
    )
