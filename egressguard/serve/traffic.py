"""The half of a guard that serves: the gate, its connections, and keeping them to the policy in force."""

import asyncio
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from egressguard.asking.approvals import Change, Subject
from egressguard.asking.plugin import GateQuestions
from egressguard.asking.questions import QuestionQueue
from egressguard.config.settings import Settings
from egressguard.config.sockets import interface_addresses
from egressguard.core.features import Features
from egressguard.core.gate import Gate
from egressguard.core.grant import Transfer
from egressguard.core.policy.addresses import Machine
from egressguard.core.policy.hosts import Endpoint
from egressguard.core.policy.model import Policy
from egressguard.core.policy.verdict import Need
from egressguard.core.proxy.context import Context
from egressguard.core.resolver import Resolver
from egressguard.core.wire.attempt import Attempt
from egressguard.decrypt.decrypter import Decrypter
from egressguard.decrypt.decryption import Decryption
from egressguard.decrypt.logins.store import LoginStore
from egressguard.decrypt.resources import Resources
from egressguard.decrypt.secrets.store import SecretStore
from egressguard.decrypt.secrets.tripwire import Tripwire
from egressguard.limits.budgets import Budgets
from egressguard.limits.connections import ConnectionLimits
from egressguard.limits.store.claims import StoreClient
from egressguard.log.metrics import STORE
from egressguard.log.recorder import Recorder
from egressguard.log.why import Why
from egressguard.serve.in_force import policy_facts
from egressguard.serve.own_pages import OwnPages
from egressguard.serve.upkeep import TICK_SECONDS, repeat
from egressguard.tokens.identities import Identities
from egressguard.tokens.keyring import Fingerprints, Keyring

logger = logging.getLogger(__name__)

# Rechecks yield to the loop after this long. If they yielded after a fixed number of transfers, a busy loop
# would delay them too often.
_RECHECK_SECONDS = 0.02
# These two keep a tunnel's stall under 100 ms while 100,000 entries reload (the benchmark `reload-stall`).
# The loop gives up the GIL at each system call, and by default waits 5 ms to get it back from the parser.
_SWITCH_SECONDS = 0.0002
_FREED_AT_ONCE = 2000


class Traffic:
    """Must be made inside the running loop. `decryption` and `keyring` are ready for the policy."""

    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        *,
        policy_folder: Path,
        decryption: Decryption,
        keyring: Keyring,
        recorded_keys: Fingerprints,
        recorder: Recorder,
        store: StoreClient | None,
        connections: ConnectionLimits,
        questions: QuestionQueue | None,
    ) -> None:
        self.connections = connections
        self.why = Why(recorder)
        logins = LoginStore(settings.state, settings.login_owners)
        self.resources = Resources(settings.limits, SecretStore(policy_folder), logins)
        self._settings = settings
        self._recorder = recorder
        self._questions = questions
        self._identities = Identities(keyring)
        self._budgets = Budgets(store)
        if self._budgets.leases:
            self._budgets.leases.on_failure = partial(recorder.metrics.count_failure, STORE)
        self._resolver = Resolver(
            settings.dns, settings.limits.dns_timeout, recorder.metrics.dns_seconds.observe
        )
        asking = GateQuestions(questions, settings.unasked) if questions else None
        features = Features(self._identities, recorder, connections, self._budgets, asking)
        self.gate = Gate(policy, self._resolver, time.time, settings.upstream, features)
        self.context = Context(
            self.gate,
            settings.limits,
            Decrypter(decryption, self.resources),
            OwnPages(
                None if settings.no_why else self.why, recorder, lambda: self.gate.policy, settings.state
            ),
            recorder.metrics.connect_seconds.observe,
        )
        # While it is set, no request waits for an answer.
        self.draining = False
        self._keyring = keyring
        self._recorded_keys = recorded_keys
        self._tasks: list[asyncio.Task[None]] = []
        self._put_in_force(policy)

    def start(self, own: Iterable[Endpoint]) -> None:
        self.gate.machine = Machine(interface_addresses())
        self.listening_on(own)
        self._record_keys()
        sys.setswitchinterval(_SWITCH_SECONDS)
        jobs = [
            repeat(self._follow_log, TICK_SECONDS),
            repeat(self._follow_expiries, TICK_SECONDS),
            repeat(self._follow_machine, 2 * TICK_SECONDS),
            repeat(self._follow_sandboxes, 2 * TICK_SECONDS),
        ]
        if self._budgets.leases:
            jobs.append(self._budgets.leases.run())
        if self._questions:
            self._questions.approvals.watchers.append(self._answered)
            jobs.append(repeat(self._follow_questions, TICK_SECONDS / 2))
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def listening_on(self, own: Iterable[Endpoint]) -> None:
        """Adds the guard's own addresses, which no entry can allow."""
        machine = self.gate.machine
        self.gate.machine = Machine(machine.addresses, frozenset({*machine.listeners, *own}))

    def stop(self) -> None:
        """Closes every connection that is still open."""
        for task in self._tasks:
            task.cancel()
        for transfer in list(self.gate.transfers):
            self.gate.close(transfer)
        self.context.poller.close()
        self._recorder.allowances.flush()
        if self._budgets.leases:
            self._budgets.leases.close()

    async def adopt(self, policy: Policy, adopted: Callable[[], None]) -> None:
        """`adopted` is called once new requests are judged by it. Then what it forbids is closed."""
        gate = self.gate
        retired = [*gate.policy.top.groups.values(), *gate.policy.top.deny]
        try:
            self._put_in_force(policy)
            adopted()
            self._record_keys()
            if self._questions:
                # A request that the new policy decides by itself need not wait for an answer.
                self._questions.release_where(self._is_decided)
        finally:
            await self._recheck(list(gate.transfers))
        while retired:
            del retired[-_FREED_AT_ONCE:]
            await asyncio.sleep(0)

    def _is_decided(self, subject: Subject, attempt: Attempt) -> bool:
        need = Need.RELEASE if subject.request else Need.APPROVAL
        return not self.gate.still_needs_approval(attempt, subject.sandbox.client, need)

    def _put_in_force(self, policy: Policy) -> None:
        tripwire = None
        if policy.searches_requests:
            tripwire = Tripwire(policy.secrets, self.resources.secrets, self._settings.upstream_proxy)
        self.gate.policy = policy
        self.gate.features.tripwire = self.resources.tripwire = self._recorder.redactor = tripwire
        self.connections.share_between(policy)

    def in_flight(self) -> Counter[tuple[str, str]]:
        """Bytes by direction and client, of connections that are still open."""
        moved: Counter[tuple[str, str]] = Counter()
        for transfer in self.gate.transfers:
            moved["up", transfer.grant.client] += transfer.bytes_up
            moved["down", transfer.grant.client] += transfer.bytes_down
        return moved

    def _answered(self, change: Change) -> None:
        """Any answer that is not an approval may take an earlier approval back."""
        if not (change.answer and change.answer.yes):
            host = change.subject.host
            for transfer in [each for each in self.gate.transfers if each.grant.request.host == host]:
                self.gate.recheck(transfer)

    async def _follow_log(self) -> None:
        self._recorder.tick()

    async def _follow_expiries(self) -> None:
        """Compares each transfer's expiry with the time now, so that a jump of the clock skips none."""
        if self.gate.policy.has_expiries or self.gate.policy.callers.key_files or self._questions:
            now = time.time()
            await self._recheck([each for each in self.gate.transfers if each.grant.expires <= now])

    async def _follow_questions(self) -> None:
        if questions := self._questions:
            questions.release_departed()
            if self.draining:
                questions.release_where(lambda *_: True)

    async def _follow_sandboxes(self) -> None:
        """Drops unused budgets and expired tokens, and reads the key files again."""
        self._budgets.tidy()
        self._identities.forget_expired()
        policy = self.gate.policy
        if not policy.callers.key_files:
            return
        if await asyncio.to_thread(self._keyring.refresh, policy):
            self._record_keys()
            await self._recheck(list(self.gate.transfers))

    def _record_keys(self) -> None:
        """Each worker reads the key files for itself, so each says when its keys have changed."""
        policy, before = self.gate.policy, self._recorded_keys
        now = self._recorded_keys = self._keyring.fingerprints(policy)
        # A file that a new policy brings is in the record of that policy's load.
        if any(now[name] != before[name] for name in now.keys() & before.keys()):
            facts = policy_facts(policy, self._keyring, self._settings)
            self._recorder.log.state({"event": "policy", "result": "keys_changed", **facts})

    async def _follow_machine(self) -> None:
        self._resolver.refresh()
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
