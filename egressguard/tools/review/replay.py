"""Judging logged traffic again, by the code that decides live. Nothing is looked up or sent."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache

from egressguard.asking.warnings import plain_host
from egressguard.core.policy.addresses import AddressClass, Machine, classify
from egressguard.core.policy.by_name import REPORTABLE
from egressguard.core.policy.denials import request_denials
from egressguard.core.policy.held import APPROVED
from egressguard.core.policy.hosts import WHY_HOST, read_host
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import Content, Request
from egressguard.core.policy.verdict import Verdict
from egressguard.log.concern import concern
from egressguard.log.parsing import CloseRecord, DecisionRecord, LogRecord
from egressguard.log.record import MANY_HOSTS
from egressguard.policy_file.dry_run import dry_run, is_held
from egressguard.tools.review.summary import Connections
from egressguard.tools.review.table import Table

_REPLAYABLE = frozenset({None, Reason.ADDRESS_NOT_ALLOWED, *REPORTABLE})
_METHOD_OR_PATH = (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED)
_OPENNESS = {"deny": 0, "would_deny": 1, "allow": 2}


def is_raw(record: DecisionRecord) -> bool:
    """Whether the record says that a tunnel held something that needs `protocol: tcp`."""
    # Raw bytes are the only protocol that report mode lets through, so this pair means raw bytes too.
    reported = record.decision == "would_deny" and record.reason == Reason.PROTOCOL_NOT_ALLOWED
    return record.protocol == "tcp" or reported


def lacks_detail(record: DecisionRecord) -> bool:
    """Whether the record counts a flood whose requests differed in something that the policy decided on."""
    if not record.first_time or record.reason not in _REPLAYABLE or record.host is None:
        return False
    request_is_lost = record.reason in _METHOD_OR_PATH and not (record.method and record.path)
    return record.host == MANY_HOSTS or record.port is None or request_is_lost


def known_client(policy: Policy, client: str | None) -> str:
    return client if client and client in policy.clients else DEFAULT_CLIENT


def _filters_requests(policy: Policy, record: DecisionRecord, verdict: Verdict) -> bool:
    """Whether the policy would refuse some of the requests in a tunnel that it allows."""
    if verdict.allowing_rule and verdict.allowing_rule.filters_requests:
        return True
    scope = policy.scope(known_client(policy, record.client))
    hosts = [plain_host(record.host), *verdict.addresses]
    return scope.denies_requests and bool(request_denials(scope, filter(None, hosts), record.port or 0))


class Judge:
    """Decides logged requests again under a policy. With `enforce`, report mode is disregarded."""

    def __init__(self, policy: Policy, now: float, *, enforce: bool = False) -> None:
        self.policy = policy
        self._now = now
        self._enforce = enforce
        self._judge = lru_cache(maxsize=16384)(self._judge_anew)

    @cached_property
    def _grantable(self) -> HostIndex[str]:
        """The patterns of every `may_grant`, each with a client that has it."""
        signers = {name: each.signer for name, each in self.policy.clients.items() if each.signer}
        return HostIndex({rule.pattern: name for name, each in signers.items() for rule in each.may_grant})

    def granting_client(self, record: DecisionRecord) -> str | None:
        """The client whose `may_grant` keeps the record's host for the sandboxes whose tokens name it.

        It is None if an entry for the record's client would give the host to no sandbox that has a token.
        """
        client = self.policy.clients.get(known_client(self.policy, record.client))
        if not (host := plain_host(record.host)) or (client and not client.signer):
            return None
        return next(iter(self._grantable.covering(host)), None)

    def verdict(self, record: DecisionRecord, in_tunnel: bool = False) -> Verdict | None:
        """The policy's verdict on a logged request.

        It is None if no entry decides such a request, or if the record lacks the details.
        """
        raw, port, path = is_raw(record), record.port, record.path
        if not (record.host and port and (raw or record.reason in _REPLAYABLE)):
            return None
        if record.decision not in _OPENNESS or lacks_detail(record):
            return None
        if (record.host, port, path, record.decision) == (WHY_HOST, 80, "/why", "allow"):
            return None
        # The log does not say whether a request came in TLS.
        secure = path is not None and (port == 443 or (in_tunnel and port != 80))
        if not self.policy.decrypts:
            path = None
        verdict = self._judge(
            record.client,
            (record.host, port, record.method or "GET", path, secure and path is not None),
            tuple(record.addresses or ()),
            record.address_class,
            raw,
            record.decision == "allow",
            (record.detail or "").startswith(APPROVED),
        )
        unchanged = record.policy == self.policy.sha256
        if verdict and unchanged and record.reason in (*_METHOD_OR_PATH, Reason.ADDRESS_NOT_ALLOWED):
            # The cause may be one that is not logged: a header, a body, or the guard's own port.
            decision = Decision.DENY if self._enforce else Decision(record.decision)
            if verdict.decision is Decision.ALLOW:
                return verdict.overruled(decision, Reason(record.reason))
        return verdict

    def _judge_anew(
        self,
        client: str | None,
        asked: tuple[str, int, str, str | None, bool],
        logged_addresses: tuple[str, ...],
        logged_class: str | None,
        raw: bool,
        was_allowed: bool,
        was_released: bool,
    ) -> Verdict | None:
        clients = self.policy.clients
        if clients and client != DEFAULT_CLIENT and client not in clients and DEFAULT_CLIENT not in clients:
            return Verdict(Decision.DENY, Reason.CLIENT_NOT_ALLOWED)
        try:
            request = Request(read_host(asked[0]), *asked[1:])
            addresses = [each for each in map(read_host, logged_addresses) if not isinstance(each, str)]
        except BadValue:
            return None
        # A public address is logged as private only if it is one of the guard's own.
        own = addresses[:1] if logged_class == AddressClass.PRIVATE else []
        machine = Machine(frozenset(each for each in own if classify(each) is AddressClass.PUBLIC))
        scope = self.policy.scope(known_client(self.policy, client))
        if was_allowed and client and client in clients:
            # The log does not say which hosts a token named, so assume that an allowed request was among
            # them.
            scope = clients[client].widest_scope or scope
        content = Content.RAW if raw else Content.UNKNOWN
        if was_released and is_held(scope, request, self._now, addresses):
            # A person decided it, and would do so again.
            return None
        return dry_run(
            scope, request, self._now, addresses, enforce=self._enforce, machine=machine, content=content
        )[1]


class Replay:
    """What a policy would change. Rows are keyed by host, port, client, old and new decision, and reason."""

    def __init__(self, policy: Policy, now: float) -> None:
        self.refused = Table(10_000)
        self.allowed = Table(10_000)
        # These have their own table, so that a flood cannot hide that the policy opens the way to metadata or
        # a private address.
        self.allowed_inside = Table(2_000)
        # Tunnels that were not decrypted, to hosts whose requests the policy would now filter. Also floods
        # that were counted without the host, port or path.
        self.unknown = Table(2_000)
        self.replayed = 0
        self.unknown_clients: Counter[str] = Counter()
        self._judge = Judge(policy, now)
        # Each open tunnel, with its record if we still wait to see a request in it.
        self._tunnels: Connections[DecisionRecord | None] = Connections()

    def add(self, records: Iterable[LogRecord]) -> None:
        for record in records:
            if isinstance(record, DecisionRecord):
                self._decision(record)
            elif isinstance(record, CloseRecord) and (unseen := self._tunnels.pop(record.id, None)):
                self._not_known(unseen)
        self._tunnels.keep_small()

    def _not_known(self, record: DecisionRecord) -> None:
        self.unknown.add((record.host, record.port, record.client, record.decision, None, None), record)

    def _decision(self, record: DecisionRecord) -> None:
        in_tunnel = record.id in self._tunnels
        if in_tunnel:
            self._tunnels[record.id] = None
        verdict = self._judge.verdict(record, in_tunnel)
        policy, before, client = self._judge.policy, record.decision, record.client
        is_new = record.policy != policy.sha256
        if verdict is None:
            if is_new and lacks_detail(record):
                self._not_known(record)
            return
        self.replayed += record.count
        if record.path is None and before != "deny":
            filtered = is_new and verdict.passes and _filters_requests(policy, record, verdict)
            if record.first_time:
                if filtered:
                    self._not_known(record)
            elif not in_tunnel:
                self._tunnels[record.id] = record if filtered else None
        if policy.clients and client not in policy.clients and len(self.unknown_clients) < 100:
            self.unknown_clients[str(client)] += 1
        change = _OPENNESS[verdict.decision] - _OPENNESS[before]
        if change:
            table = self.refused if change < 0 else self.allowed_inside if concern(record) else self.allowed
            reason = verdict.reason or record.reason
            table.add((record.host, record.port, client, before, verdict.decision, reason), record)
