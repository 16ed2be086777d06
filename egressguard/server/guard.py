"""One running guard, under `serve` or mitmdump: the gate, its upkeep and the admin address."""

import asyncio
import logging
import signal
import sys
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from egressguard.audit.metrics import CONTENT_TYPE, NONE, Metrics, Snapshot
from egressguard.audit.record import event_record
from egressguard.audit.writer import DecisionLog
from egressguard.config.settings import Endpoint, Settings, StartError
from egressguard.config.sockets import bound_endpoint, interface_addresses, listen_tcp
from egressguard.gate.gate import Gate
from egressguard.gate.poller import Poller
from egressguard.gate.recorder import Recorder
from egressguard.policy.addresses import Machine
from egressguard.policy.model import DEFAULT_CLIENT, Policy
from egressguard.policy.problems import PolicyError
from egressguard.server.admin import AdminRequest, AdminResponse, AdminServer
from egressguard.server.reload import PolicyFile

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_RECHECKS_AT_ONCE = 200
_FREED_AT_ONCE = 2000
_MOST_ERRORS_LOGGED = 20
# The serving loop gives up the GIL at every system call. While a thread parses a large policy, it would
# wait Python's default of 5 ms to get it back each time.
_SWITCH_SECONDS = 0.0002


class Guard:
    """Must be made inside the running loop. Raises StartError."""

    def __init__(self, settings: Settings, policy_file: PolicyFile, policy: Policy) -> None:
        if settings.upstream_resolves and not settings.upstream_proxy:
            raise StartError("--upstream-resolves needs --upstream-proxy.")
        self.settings = settings
        self.policy_file = policy_file
        self.draining = False
        self.loaded_at = time.time()
        self._admin_socket = listen_tcp(settings.admin, "--admin") if settings.admin else None
        self.admin_endpoint = bound_endpoint(self._admin_socket) if self._admin_socket else None
        try:
            self.log = DecisionLog(settings.log, settings.log_rotate, settings.log_budget)
        except OSError as error:
            message = (
                f"cannot open the decision log {settings.log}: {error.strerror}. Choose another with --log."
            )
            raise StartError(message) from None
        self.metrics = Metrics(self._snapshot)
        self.gate = Gate(settings, policy, Recorder(self.log, self.metrics), Poller())
        self.admin = AdminServer()
        self.admin.routes.update({"/metrics": self._scrape, "/healthz": self._health})
        self._checked_until = time.time()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, listeners: Iterable[Endpoint]) -> None:
        self.gate.change(self.gate.policy, Machine(interface_addresses()))
        self.listening_on(listeners)
        self._adopt(self.gate.policy)
        sys.setswitchinterval(_SWITCH_SECONDS)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.policy_file.force)
        jobs = [
            _repeat(self._follow_policy, 0),
            _repeat(self._follow_expiries, _TICK_SECONDS),
            _repeat(self._follow_machine, 2 * _TICK_SECONDS),
            _repeat(self.log.tidy, _TICK_SECONDS),
        ]
        if self._admin_socket:
            jobs.append(self.admin.serve(self._admin_socket))
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def listening_on(self, listeners: Iterable[Endpoint]) -> None:
        """No entry unlocks these, or the admin address."""
        machine = self.gate.judge.machine
        own = {*machine.listeners, *listeners, *filter(None, [self.admin_endpoint])}
        self.gate.change(self.gate.policy, Machine(machine.addresses, frozenset(own)))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.gate.poller.close()
        self.log.close()

    def _adopt(self, policy: Policy) -> None:
        self.gate.change(policy, self.gate.judge.machine)
        self.loaded_at = time.time()
        self.gate.seats.share_between(len(policy.clients))
        self.metrics.declare([*policy.clients, NONE] if policy.clients else [DEFAULT_CLIENT])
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
        self.log.write(record | facts)

    async def _follow_policy(self) -> None:
        outcome = await self.policy_file.changed()
        if isinstance(outcome, PolicyError):
            self._record_load([str(problem) for problem in outcome.problems], mode=None, entries=None)
            logger.error(
                "the policy was not reloaded; %s stays in force:\n%s", self.gate.policy.sha256[:12], outcome
            )
            return
        # Freed all at once, a large policy's entries would stall every tunnel.
        retired = [*self.gate.policy.top.groups.values(), *self.gate.policy.top.deny]
        self._adopt(outcome)
        logger.info("reloaded the policy: %s", describe(outcome))
        await self._recheck()
        while retired:
            del retired[-_FREED_AT_ONCE:]
            await asyncio.sleep(0)

    async def _follow_expiries(self) -> None:
        expiries = self.gate.policy.expiries
        before, self._checked_until = self._checked_until, time.time()
        if bisect_right(expiries, self._checked_until) > bisect_right(expiries, before):
            await self._recheck()

    async def _follow_machine(self) -> None:
        self.log.probe()
        self.gate.resolver.refresh()
        with suppress(OSError):
            addresses = await asyncio.to_thread(interface_addresses)
            self.gate.change(self.gate.policy, Machine(addresses, self.gate.judge.machine.listeners))

    async def _recheck(self) -> None:
        for position, passage in enumerate(list(self.gate.open), 1):
            self.gate.recheck(passage)
            if position % _RECHECKS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _snapshot(self) -> Snapshot:
        in_flight: Counter[tuple[str, str]] = Counter()
        for passage in self.gate.open:
            in_flight["up", passage.client or NONE] += passage.bytes_up
            in_flight["down", passage.client or NONE] += passage.bytes_down
        policy, valid = self.gate.policy, self.policy_file.error is None
        return Snapshot(
            self.gate.seats.taken, in_flight, policy.sha256, policy.mode, valid, self.log.writable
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
