"""From refusals to the entries that would have allowed them, and warnings for the rest."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from egressguard.asking.warnings import suspicion
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import WEB_PORTS, Rule
from egressguard.core.policy.verdict import Verdict
from egressguard.log.concern import METADATA, concern, from_verify
from egressguard.log.parsing import DecisionRecord, LogRecord, stamp
from egressguard.policy_file.document import Node, Pairs, parse
from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.lint.services import site_of
from egressguard.tools.review.advice import REFUSED_PACKAGE, needs_tcp, obstacle
from egressguard.tools.review.downloads import MissingFilesHosts
from egressguard.tools.review.replay import Judge, is_raw, known_client, lacks_detail
from egressguard.tools.review.summary import Filter
from egressguard.tools.review.table import Row, Table, sandboxes_of

MOST_PROPOSALS = 500
# A tool needs only a few names under one domain. This many are more likely a way to send data out.
_MOST_SIBLINGS = 20
_TOO_MANY = "Too many distinct names to propose one by one. They may carry data."
_MAY_SERVE_FILES = (
    "The registry at {} gave no file itself. If this host serves its downloads, list it under `files` there, "
    "since an entry of its own would let any release through. If not, write that entry."
)
_FLOOD = "The sandbox flooded the log, so these were counted without their names, ports or paths."


@dataclass(frozen=True, slots=True)
class Proposal:
    host: str
    # None for the top level.
    client: str | None
    ports: tuple[int, ...]
    tcp: bool
    rows: tuple[Row, ...]

    @property
    def count(self) -> int:
        # Report mode logs a raw tunnel twice: once for its host, once for its content.
        raw = sum(row.count for row in self.rows if is_raw(row.record))
        return max(raw, sum(row.count for row in self.rows) - raw)

    @property
    def last_seen(self) -> str:
        return stamp(max(row.last for row in self.rows))

    @property
    def sandboxes(self) -> list[str]:
        return sandboxes_of(self.rows)

    @property
    def entry(self) -> str | dict[str, Any]:
        if self.tcp:
            return {"host": self.host, "ports": list(self.ports), "protocol": "tcp"}
        if set(self.ports) == WEB_PORTS:
            return self.host
        if len(self.ports) == 1:
            return f"{self.host}:{self.ports[0]}"
        return {"host": self.host, "ports": list(self.ports)}


@dataclass(frozen=True, slots=True)
class Caution:
    host: str | None
    port: int | None
    client: str | None
    count: int
    message: str
    # "METHOD /path" or the package, where that was the cause.
    request: str | None = None
    sandboxes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Lessons:
    proposals: list[Proposal]
    cautions: list[Caution]
    # Refusals that the policy has come to allow.
    allowed_now: int
    # The policy with every proposal added.
    outcome: Policy


class Learner:
    def __init__(self, source: bytes, name: str, now: float, wanted: Filter) -> None:
        """`source` is the policy file's content. Raises PolicyError."""
        self._policy = policy_from(source, name)
        self._document = json.dumps(_plain(parse(source, name)))
        self._now = now
        self._wanted = wanted
        self._judge = Judge(self._policy, now, enforce=True)
        self._allowed_now = 0
        self._metadata, self._internal, self._requests = Table(1_000), Table(1_000), Table(1_000)
        self._others, self._floods = Table(10_000), Table(1_000)
        self._packages = Table(1_000)
        self._missing_files = MissingFilesHosts(self._policy)

    def add(self, records: Iterable[LogRecord]) -> None:
        for record in records:
            self._missing_files.add([record])
            if not isinstance(record, DecisionRecord) or record.decision not in ("deny", "would_deny"):
                continue
            if from_verify(record) or not self._wanted.passes(record):
                continue
            if record.package and record.reason == Reason.OPERATION_NOT_ALLOWED:
                asked = record.port, record.package, record.package_version
                self._packages.add((record.host, asked, record.client, record.reason, False), record)
                continue
            if lacks_detail(record):
                alarm = concern(record)
                table = self._floods if not alarm else self._metadata if alarm == METADATA else self._internal
                table.add((record.host, record.port, record.client, record.reason, False), record)
                continue
            if not (verdict := self._judge.verdict(record)):
                continue
            if verdict.passes:
                self._allowed_now += record.count
                continue
            host, port = record.host, record.port
            rest = (record.client, verdict.reason, is_raw(record))
            if kind := concern(record):
                (self._metadata if kind == METADATA else self._internal).add((host, port, *rest), record)
            elif verdict.reason in (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED):
                self._requests.add((host, (port, record.method, record.path), *rest), record)
            else:
                self._others.add((host, port, *rest), record)

    def lessons(self) -> Lessons:
        inside = [*self._metadata.by_count(), *self._internal.by_count()]
        cautions = [_caution(row, self._obstacle(row) or "") for row in inside]
        for row in self._requests.by_count():
            request = None if row.folded else f"{row.record.method} {row.record.path}"
            cautions.append(replace(_caution(row, self._obstacle(row) or ""), request=request))
        for row in self._packages.by_count():
            release = "==".join(filter(None, (row.record.package, row.record.package_version)))
            cautions.append(replace(_caution(row, REFUSED_PACKAGE), request=None if row.folded else release))
        cautions += (_caution(row, _FLOOD) for row in self._floods.by_count())
        candidates = self._candidates({row.host for row in inside}, cautions)
        proposals = sorted(self._proposals(candidates), key=lambda each: (-each.count, each.host))
        for proposal in proposals[MOST_PROPOSALS:]:
            cautions += (
                _caution(row, f"Beyond the first {MOST_PROPOSALS} entries.") for row in proposal.rows
            )
        proposals = self._workable(proposals[:MOST_PROPOSALS], cautions)
        return Lessons(proposals, cautions, self._allowed_now, self._with(proposals))

    def _verdict(self, row: Row) -> Verdict:
        return self._judge.verdict(row.record) or Verdict()

    def _obstacle(self, row: Row) -> str | None:
        verdict = self._verdict(row)
        if message := obstacle(row.record, verdict, self._judge):
            return message
        if isinstance(verdict.rule, Rule) and verdict.reason is Reason.HOST_NOT_ALLOWED:
            return f"The entry {verdict.rule.label} has expired. To renew it, change its `expires`."
        return None

    def _candidates(self, led_inside: set[str | None], cautions: list[Caution]) -> list[Row]:
        rows = self._others.by_count()
        owners = {row.host: site_of(row.host) for row in rows if row.host and not row.folded}
        siblings = Counter(owner for host, owner in owners.items() if not (host or "0")[-1].isdigit())
        crowds: Counter[str] = Counter()
        candidates = []
        registries = ", ".join(self._missing_files.hosts())
        for row in rows:
            if row.folded:
                crowds[str(row.host)] += row.count
            elif (owner := owners.get(row.host or "")) and siblings[owner] > _MOST_SIBLINGS:
                crowds[f"*.{owner}"] += row.count
            elif row.host in led_inside:
                cautions.append(
                    _caution(row, "At other times the name led to an address that is not public.")
                )
            elif message := self._obstacle(row) or suspicion(str(row.host)):
                cautions.append(_caution(row, message))
            elif registries and not needs_tcp(row.record):
                cautions.append(_caution(row, _MAY_SERVE_FILES.format(registries)))
            else:
                candidates.append(row)
        cautions += (Caution(name, None, None, count, _TOO_MANY) for name, count in crowds.most_common())
        return candidates

    def _proposals(self, rows: list[Row]) -> Iterator[Proposal]:
        gathered: dict[tuple[str, str | None], list[Row]] = {}
        for row in rows:
            client = known_client(self._policy, row.record.client)
            section = client if client in self._policy.clients else None
            gathered.setdefault((str(row.host), section), []).append(row)
        for (host, section), same in gathered.items():
            raw_ports = {row.port for row in same if needs_tcp(row.record)}
            for tcp in (False, True):
                if chosen := tuple(row for row in same if (row.port in raw_ports) == tcp):
                    ports = {row.port or 0 for row in chosen}
                    unlisted = all(self._verdict(row).rule is None for row in chosen)
                    if ports <= WEB_PORTS and unlisted and not raw_ports & WEB_PORTS:
                        ports = set(WEB_PORTS)
                    yield Proposal(host, section, tuple(sorted(ports)), tcp, chosen)

    def _with(self, proposals: Sequence[Proposal]) -> Policy:
        """The policy with these proposals added. Raises PolicyError."""
        document = json.loads(self._document)
        for proposal in proposals:
            section = document
            if proposal.client:
                clients = document[_key(document, "clients")]
                section = clients[_key(clients, proposal.client)]
            key = _key(section, "allow")
            entries = section.get(key, [])
            section[key] = [*(entries if isinstance(entries, list) else [entries]), proposal.entry]
        return policy_from(json.dumps(document, ensure_ascii=False).encode(), "the policy")

    def _workable(self, proposals: list[Proposal], cautions: list[Caution]) -> list[Proposal]:
        """The proposals that keep the policy valid, pass its `deny` tests and do allow what was refused."""
        if not proposals:
            return []
        try:
            judge = Judge(self._with(proposals), self._now, enforce=True)
        except PolicyError as error:
            if half := len(proposals) // 2:
                return self._workable(proposals[:half], cautions) + self._workable(proposals[half:], cautions)
            cause = error.problems[0].message.partition(": the entry at")[0].partition(" at the policy:")[0]
            cautions += (_caution(row, f"With an entry for this, {cause}.") for row in proposals[0].rows)
            return []
        kept = []
        for proposal in proposals:
            verdicts = [(row, judge.verdict(row.record) or Verdict()) for row in proposal.rows]
            if all(verdict.passes for _, verdict in verdicts):
                kept.append(proposal)
            else:
                cautions += (
                    _caution(row, obstacle(row.record, v, judge) or "An entry would not help.")
                    for row, v in verdicts
                )
        return kept


def _caution(row: Row, message: str) -> Caution:
    port = None if row.folded else row.record.port
    return Caution(row.host, port, row.record.client, row.count, message, sandboxes=sandboxes_of([row]))


def _plain(node: Node) -> Any:
    """A node as plain Python values.

    Merge keys are applied, so that a list which a client inherits is extended and not replaced.
    """
    if isinstance(node.value, Pairs):
        own = {str(key.value).strip(): _plain(value) for key, value in node.value}
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            own |= {name: value for name, value in base.items() if _key(own, name) not in own}
        return own
    return [_plain(item) for item in node.value] if isinstance(node.value, list) else node.value


def _key(mapping: dict[str, Any], name: str) -> str:
    """The key as this mapping spells it, since keys may be written in any letter case."""
    return name if name in mapping else next((key for key in mapping if key.lower() == name.lower()), name)
