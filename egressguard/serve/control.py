"""The half of a guard that workers do not repeat: the policy file, the admin address and the questions.

Making one loads the policy and opens the log and the admin address, so that a mistake stops start-up before
anything is served. The other half is `Traffic`, which runs in the same process or in workers.
"""

import asyncio
import logging
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from egressguard.asking.desk import Asking
from egressguard.asking.questions import Questions
from egressguard.asking.socket_server import AskSocket
from egressguard.config.settings import Settings, StartError
from egressguard.config.sockets import bound_endpoint, listen_tcp, require_interface_addresses
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import PolicyError
from egressguard.decrypt.decryption import Decryption
from egressguard.limits.connections import connections_that_fit
from egressguard.log.metrics import CONTENT_TYPE, NONE, Metrics, Snapshot
from egressguard.log.record import Record
from egressguard.log.recorder import Recorder
from egressguard.log.writer import DecisionLog
from egressguard.policy_file.modes import mode_of, reporting_clients
from egressguard.serve import libraries
from egressguard.serve.admin import AdminRequest, AdminResponse, AdminServer
from egressguard.serve.in_force import keep_beside_log, policy_facts, settings_facts
from egressguard.serve.reload import PolicyFile, PolicyText
from egressguard.serve.upkeep import TICK_SECONDS, repeat
from egressguard.tokens.keyring import Keyring

logger = logging.getLogger(__name__)

_MOST_ERRORS_LOGGED = 20


@dataclass(frozen=True, slots=True)
class Inherited:
    """What a supervisor already has, such as after a restart, and must not read or open again."""

    policy: PolicyText | None = None
    admin_socket: socket.socket | None = None
    ask_socket: tuple[socket.socket, Path] | None = None
    # See `LineStream`.
    shared_line: int | None = None


class Control(ABC):
    """Raises PolicyError or StartError."""

    def __init__(self, settings: Settings, inherited: Inherited) -> None:
        require_interface_addresses()
        self.settings = settings
        self.decryption = Decryption(settings)
        self.policy_file = PolicyFile(settings, self._prepare, inherited.policy)
        self.keyring = Keyring(self.policy_file.path.parent)
        self.policy = self.policy_file.load()
        self.policy_text = self.policy_file.text
        self.loaded_at = time.time()
        # Held while a policy is being put in force.
        self.applying = asyncio.Lock()
        self.draining = False
        self.capacity = connections_that_fit(settings.limits.connections)
        self.admin_socket = inherited.admin_socket or (
            listen_tcp(settings.admin, "--admin") if settings.admin else None
        )
        self.admin_endpoint = bound_endpoint(self.admin_socket) if self.admin_socket else None
        self.log = open_log(settings, inherited.shared_line)
        self.metrics = Metrics(self._whole_snapshot)
        self.recorder = Recorder(self.log, self.metrics, settings.run)
        self.admin = AdminServer(settings.admin_host)
        self.admin.routes.update({"/metrics": self._scrape, "/healthz": self._health})
        self.asking: Asking | None = None
        self.ask_socket: AskSocket | None = None
        if settings.ask:
            questions = Questions(self.recorder, settings.limits.ask_timeout)
            self.asking = Asking(settings, questions, lambda: self.policy, self.policy_file.path)
            questions.watchers.append(self.asking.announce)
            self.ask_socket = AskSocket(self.asking, settings.state, settings.run, inherited.ask_socket)
        self._upkeep: list[asyncio.Task[None]] = []
        self._servers: list[asyncio.Task[None]] = []

    @abstractmethod
    async def _apply(self, adopted: Callable[[], None]) -> None:
        """Put `policy` in force, and call `adopted` once every new request is judged by it."""

    def _once_adopted(self, action: Callable[[], None]) -> None:
        """Call `action` after every earlier `adopted`, so that the records of loads keep their order."""
        action()

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def _whole_snapshot(self) -> Snapshot:
        reporting = reporting_clients(self.policy)
        return replace(self._snapshot(), reporting=reporting, ca_expires=self.decryption.ca_expires)

    @abstractmethod
    async def catch_up(self) -> None:
        """Return once the metrics and the recent refusals hold all that has happened so far."""

    @property
    def log_writable(self) -> bool:
        return self.log.writable

    def _prepare(self, policy: Policy) -> None:
        libraries.load_for(self.settings, policy)
        self.decryption.prepare(policy)
        self.keyring.prepare(policy)

    def _record_start(self) -> None:
        """Writes the first records, before anything is served."""
        self._declare_metrics()
        self._record_policy(self.policy, self._keep_policy(self.policy))

    def _start_control(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.policy_file.force)
        self._repeat(self._follow_policy, 0)
        self._repeat(self.log.tidy, TICK_SECONDS)
        self._repeat(self._restate_policy, TICK_SECONDS)
        if self.admin_socket:
            self._servers.append(asyncio.create_task(self.admin.serve(self.admin_socket)))
        if self.ask_socket:
            self._servers.append(asyncio.create_task(self.ask_socket.serve()))

    def _repeat(self, job: Callable[[], Awaitable[None]], pause: float) -> None:
        self._upkeep.append(asyncio.create_task(repeat(job, pause)))

    def _stop_control(self) -> None:
        for task in (*self._upkeep, *self._servers):
            task.cancel()
        if self.asking and self.ask_socket:
            self.asking.stop()
            self.ask_socket.close()

    def _declare_metrics(self) -> None:
        clients = [*self.policy.clients, NONE] if self.policy.clients else [DEFAULT_CLIENT]
        self.metrics.declare(clients, self.policy_file.rule_labels)

    def _load_facts(self) -> Record:
        """Describes the latest load now, since another load may come before its record is written."""
        return {
            "policy": self.policy.sha256,
            "file": None if self.policy_file.absent else str(self.policy_file.path),
            "file_sha256": self.policy_file.file_sha256,
            "shown_as": self.settings.policy_shown_as,
        }

    def _keep_policy(self, policy: Policy) -> Record:
        """Keeps the text of the policy that was just read, and returns the fields of its record. Blocks."""
        keep_beside_log(self.settings, self.policy_file.text.content)
        return self._load_facts() | policy_facts(policy, self.keyring, self.settings)

    def _record_policy(self, policy: Policy, facts: Record) -> None:
        self.loaded_at = time.time()
        self._recorded = policy, facts
        self._record_load([], facts)
        for problem in policy.failed_tests:
            logger.warning("%s", problem)

    def _record_load(self, errors: list[str], facts: Record) -> None:
        result = "failed" if errors else "loaded"
        logged = errors[:_MOST_ERRORS_LOGGED] or None
        self.log.state({"event": "policy", "result": result, **facts, "errors": logged})

    async def _restate_policy(self) -> None:
        if not self.log.in_new_file:
            return
        policy, facts = recorded = self._recorded
        # A supervisor's own keyring is as old as the last load.
        keyring = Keyring(self.policy_file.path.parent)
        await asyncio.to_thread(keyring.read, policy)
        facts = facts | await asyncio.to_thread(policy_facts, policy, keyring, self.settings)
        if recorded is self._recorded:
            self.log.restate({"event": "policy", "result": "unchanged", **facts})

    async def _follow_policy(self) -> None:
        outcome = await self.policy_file.changed()
        if isinstance(outcome, PolicyError):
            errors = [str(problem) for problem in outcome.problems]
            facts = self._load_facts() | {"mode": None, "entries": None}
            self._once_adopted(partial(self._record_load, errors, facts))
            logger.error(
                "the policy was not reloaded; %s stays in force:\n%s", self.policy.sha256[:12], outcome
            )
            return
        async with self.applying:
            facts = await self.policy_file.background.run(partial(self._keep_policy, outcome))
            self.policy, self.policy_text = outcome, self.policy_file.text
            try:
                self._declare_metrics()
            finally:
                # A fault in the metrics must not keep a removed host open.
                await self._apply(partial(self._reloaded, outcome, facts))

    def _reloaded(self, policy: Policy, facts: Record) -> None:
        self._record_policy(policy, facts)
        logger.info("reloaded the policy: %s", describe(policy))

    async def _scrape(self, _request: AdminRequest) -> AdminResponse:
        await self.catch_up()
        return AdminResponse(await self.metrics.render(), content_type=CONTENT_TYPE)

    async def _health(self, _request: AdminRequest) -> AdminResponse:
        await self.catch_up()
        if problem := self._problem():
            return AdminResponse(f"{problem}\n".encode(), 503)
        if self.policy_file.error:
            return AdminResponse(b"ok, on the last good policy: the file on disk is invalid\n")
        return AdminResponse(b"ok\n")

    def _problem(self) -> str | None:
        """Why new requests are not served."""
        if not self.log_writable:
            return "log_unavailable: the decision log cannot be written"
        return "draining" if self.draining else None


def open_log(settings: Settings, shared_line: int | None, like: DecisionLog | None = None) -> DecisionLog:
    """Raises StartError. A worker passes its supervisor's log as `like`, to sign with the same key."""
    try:
        return DecisionLog(
            settings.log,
            settings.log_rotate,
            settings.log_budget,
            settings.state,
            key=like.key if like else None,
            shared_line=shared_line,
            settings=settings_facts(settings),
        )
    except OSError as error:
        message = f"cannot open the decision log {settings.log}: {error.strerror}. Choose another with --log."
        raise StartError(message) from None


def describe(policy: Policy) -> str:
    entries = f"{len(policy.rules):,} allow {'entry' if len(policy.rules) == 1 else 'entries'}"
    return f"{entries}, mode {mode_of(policy)}, sha256 {policy.sha256[:12]}"
