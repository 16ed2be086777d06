"""One running guard, under `serve` or mitmproxy: the gate, its upkeep and the admin address.

Making one loads the policy and opens the log and the admin address, so that a mistake stops start-up before
anything is served. `start` then runs the upkeep: following the policy file, expiries and the machine.
"""

import asyncio
import logging
import signal
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from egressguard.audit.metrics import CONTENT_TYPE, NONE, Metrics, Snapshot
from egressguard.audit.record import event_record
from egressguard.audit.writer import DecisionLog
from egressguard.config.secret_store import SecretStore
from egressguard.config.settings import Endpoint, Settings, StartError
from egressguard.config.sockets import bound_endpoint, interface_addresses, listen_tcp
from egressguard.gate.budgets import Budgets
from egressguard.gate.connections import ConnectionLimits
from egressguard.gate.gate import Gate
from egressguard.gate.grant import Transfer
from egressguard.gate.keyring import Keyring
from egressguard.gate.questions import Questions
from egressguard.gate.recorder import Recorder
from egressguard.gate.store.threaded import ThreadedStore
from egressguard.gate.tokens import Identities
from egressguard.policy.addresses import Machine
from egressguard.policy.model import DEFAULT_CLIENT, Policy
from egressguard.policy.problems import PolicyError
from egressguard.proxy.context import Context
from egressguard.proxy.decryption import Decryption
from egressguard.server import libraries
from egressguard.server.admin import AdminRequest, AdminResponse, AdminServer
from egressguard.server.ask_socket import AskSocket
from egressguard.server.asking import Asking, Warnings
from egressguard.server.reload import PolicyFile

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# Rechecks pause after this long. By count, they would wait through too many turns of a busy loop.
_RECHECK_SECONDS = 0.02
_MOST_ERRORS_LOGGED = 20
# These two keep a tunnel's stall under 100 ms while 100,000 entries reload (the benchmark `reload-stall`).
# The loop gives up the GIL at each system call, and by default waits 5 ms to get it back from the parser.
_SWITCH_SECONDS = 0.0002
_FREED_AT_ONCE = 2000


class Guard:
    """Must be made inside the running loop. Raises PolicyError or StartError."""

    def __init__(self, settings: Settings, warnings: Warnings = lambda *_: []) -> None:
        self.settings = settings
        self._decryption = decryption = Decryption(settings)
        self.policy_file = PolicyFile(settings, self._prepare)
        self._keyring = Keyring(self.policy_file.path.parent)
        policy = self.policy_file.load()
        budgets = Budgets(ThreadedStore(settings.store) if settings.store else None)
        self.draining = False
        self.loaded_at = time.time()
        self._admin_socket = listen_tcp(settings.admin, "--admin") if settings.admin else None
        self.admin_endpoint = bound_endpoint(self._admin_socket) if self._admin_socket else None
        try:
            self.log = DecisionLog(settings.log, settings.log_rotate, settings.log_budget, settings.state)
        except OSError as error:
            message = (
                f"cannot open the decision log {settings.log}: {error.strerror}. Choose another with --log."
            )
            raise StartError(message) from None
        self.metrics = Metrics(self._snapshot)
        secrets = SecretStore(self.policy_file.path.parent)
        recorder = Recorder(self.log, self.metrics, settings.run)
        questions = Questions(recorder, settings.limits.ask_timeout) if settings.ask else None
        self.gate = Gate(
            settings,
            policy,
            recorder,
            secrets,
            Identities(self._keyring),
            budgets,
            ConnectionLimits(settings.limits),
            questions,
        )
        self.context = Context(self.gate, decryption)
        self.admin = AdminServer()
        self.admin.routes.update({"/metrics": self._scrape, "/healthz": self._health})
        self.asking = Asking(self.gate, questions, self.policy_file, warnings) if questions else None
        self._ask_socket = AskSocket(self.asking, settings.state, settings.run) if self.asking else None
        self._tasks: list[asyncio.Task[None]] = []

    def _prepare(self, policy: Policy) -> None:
        libraries.load_for(self.settings, policy)
        self._decryption.prepare(policy)
        self._keyring.prepare(policy)

    def start(self, listeners: Iterable[Endpoint]) -> None:
        self.gate.machine = Machine(interface_addresses())
        self.listening_on(listeners)
        self._adopt(self.gate.policy)
        sys.setswitchinterval(_SWITCH_SECONDS)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.policy_file.force)
        jobs = [
            _repeat(self._follow_policy, 0),
            _repeat(self._follow_expiries, _TICK_SECONDS),
            _repeat(self._follow_machine, 2 * _TICK_SECONDS),
            _repeat(self._follow_sandboxes, 2 * _TICK_SECONDS),
            _repeat(self.log.tidy, _TICK_SECONDS),
        ]
        if self.gate.budgets.leases:
            jobs.append(self.gate.budgets.leases.run())
        if self._admin_socket:
            jobs.append(self.admin.serve(self._admin_socket))
        if self._ask_socket:
            jobs += [self._ask_socket.serve(), _repeat(self._follow_questions, _TICK_SECONDS / 2)]
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def listening_on(self, listeners: Iterable[Endpoint]) -> None:
        """No entry unlocks these, or the admin address."""
        machine = self.gate.machine
        own = {*machine.listeners, *listeners, *filter(None, [self.admin_endpoint])}
        self.gate.machine = Machine(machine.addresses, frozenset(own))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self.asking and self._ask_socket:
            self.asking.stop()
            self._ask_socket.close()
        for transfer in list(self.gate.transfers):
            self.gate.close(transfer)
        self.context.poller.close()
        if self.gate.budgets.leases:
            self.gate.budgets.leases.close()
        self.log.close()

    def _adopt(self, policy: Policy) -> None:
        self.gate.adopt(policy)
        self.loaded_at = time.time()
        self.gate.connections.share_between(policy)
        self.metrics.declare(
            [*policy.clients, NONE] if policy.clients else [DEFAULT_CLIENT], self.policy_file.rule_labels
        )
        self._record_load([], mode=policy.mode, entries=len(policy.rules))
        for problem in policy.failed_tests:
            logger.warning("%s", problem)

    def _record_load(self, errors: list[str], **facts: object) -> None:
        record = event_record(
            "policy",
            result="failed" if errors else "loaded",
            policy=self.gate.policy.sha256,
            file=None if self.policy_file.absent else str(self.policy_file.path),
            file_sha256=self.policy_file.file_sha256,
            errors=errors[:_MOST_ERRORS_LOGGED] or None,
        )
        self.gate.recorder.write(record | facts)

    async def _follow_policy(self) -> None:
        outcome = await self.policy_file.changed()
        if isinstance(outcome, PolicyError):
            self._record_load([str(problem) for problem in outcome.problems], mode=None, entries=None)
            logger.error(
                "the policy was not reloaded; %s stays in force:\n%s", self.gate.policy.sha256[:12], outcome
            )
            return
        retired = [*self.gate.policy.top.groups.values(), *self.gate.policy.top.deny]
        try:
            self._adopt(outcome)
            if self.asking:
                self.asking.reconsider()
            logger.info("reloaded the policy: %s", describe(outcome))
        finally:
            await self._recheck(list(self.gate.transfers))
        while retired:
            del retired[-_FREED_AT_ONCE:]
            await asyncio.sleep(0)

    async def _follow_expiries(self) -> None:
        """Looks at each transfer's own entry, so that it does not matter how the clock got here."""
        if self.gate.policy.expiries or self.gate.policy.callers.key_files or self.asking:
            now = time.time()
            await self._recheck([each for each in self.gate.transfers if each.grant.expires <= now])

    async def _follow_questions(self) -> None:
        if questions := self.gate.questions:
            questions.release_departed()
            if self.draining:
                questions.release_where(lambda *_: True)

    async def _follow_sandboxes(self) -> None:
        """Let go of what departed sandboxes have left, and follow the files of their keys."""
        self.gate.budgets.tidy()
        self.gate.identities.forget_expired()
        policy = self.gate.policy
        if not policy.callers.key_files:
            return
        if await asyncio.to_thread(self._keyring.refresh, policy):
            await self._recheck(list(self.gate.transfers))

    async def _follow_machine(self) -> None:
        self.log.probe()
        self.gate.resolver.refresh()
        with suppress(OSError):
            addresses = await asyncio.to_thread(interface_addresses)
            self.gate.machine = Machine(addresses, self.gate.machine.listeners)

    async def _recheck(self, transfers: list[Transfer]) -> None:
        pause_at = time.monotonic() + _RECHECK_SECONDS
        for transfer in transfers:
            try:
                self.gate.recheck(transfer)
            except Exception:
                logger.exception("a revoked connection could not be closed")
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _RECHECK_SECONDS

    def _snapshot(self) -> Snapshot:
        in_flight: Counter[tuple[str, str]] = Counter()
        for transfer in self.gate.transfers:
            in_flight["up", transfer.grant.client] += transfer.bytes_up
            in_flight["down", transfer.grant.client] += transfer.bytes_down
        policy, valid = self.gate.policy, self.policy_file.error is None
        return Snapshot(
            self.gate.connections.taken, in_flight, policy.sha256, policy.mode, valid, self.log.writable
        )

    async def _scrape(self, _request: AdminRequest) -> AdminResponse:
        return AdminResponse(await self.metrics.render(), content_type=CONTENT_TYPE)

    async def _health(self, _request: AdminRequest) -> AdminResponse:
        if not self.log.writable:
            return AdminResponse(b"log_unavailable: the decision log cannot be written\n", 503)
        if self.draining:
            return AdminResponse(b"draining\n", 503)
        if self.policy_file.error:
            return AdminResponse(b"ok, on the last good policy: the file on disk is invalid\n")
        return AdminResponse(b"ok\n")


def describe(policy: Policy) -> str:
    entries = f"{len(policy.rules):,} allow {'entry' if len(policy.rules) == 1 else 'entries'}"
    return f"{entries}, mode {policy.mode}, sha256 {policy.sha256[:12]}"


async def _repeat(job: Callable[[], Awaitable[None]], pause: float) -> None:
    """One failure must not end reloading or expiry for good."""
    while True:
        await asyncio.sleep(pause)
        try:
            await job()
        except Exception:
            logger.exception("upkeep failed")
            await asyncio.sleep(_TICK_SECONDS)
