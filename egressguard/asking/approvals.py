"""What people have answered under --ask, and how a yes counts in the decision.

An approval is an entry for one sandbox, name and port, kept in memory. It only fills a gap in the policy, and
is consulted anew at each decision. So a `deny` or a restriction that comes later wins over it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from egressguard.core.policy.decision import Request, Verdict
from egressguard.core.policy.hosts import WHY_HOST, Hostname
from egressguard.core.policy.model import Scope
from egressguard.core.policy.problems import Place
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.wire.attempt import Attempt, Sandbox

REJECTION_SECONDS = 600
# Past this, the oldest answer is forgotten, and its sandbox has to ask again.
_MOST_REMEMBERED = 10_000
# The guard's own name, and the one that `verify` asks for in order to be refused.
_NEVER_ASKED = frozenset({WHY_HOST, "egressguard-verify.invalid"})
_UNLISTED = (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED)


class Subject(NamedTuple):
    """What one question is about."""

    sandbox: Sandbox
    host: Hostname
    port: int


def subject_of(sandbox: Sandbox, scope: Scope, request: Request, verdict: Verdict) -> Subject | None:
    """None unless the policy's `verdict` is a refusal that a person may overrule."""
    host = request.host
    if verdict.passes or verdict.reason not in _UNLISTED or isinstance(verdict.rule, DenyRule):
        return None
    if not isinstance(host, str) or host in _NEVER_ASKED:
        return None
    # Another port, or a fresh entry for an expired one, would be a way round the restriction.
    if any(group.closed for group in scope.allow_index.covering(host)):
        return None
    return Subject(sandbox, host, request.port)


class ApprovedRule(Rule):
    __slots__ = ()

    @property
    def label(self) -> str:
        return "approval"


@dataclass(frozen=True, slots=True)
class Answer:
    yes: bool
    # Who gave it, for the log.
    by: str
    # Seconds since 1970.
    until: float
    # A yes only for the requests that are waiting.
    once: bool = False
    raw_tcp: bool = False


class Change(NamedTuple):
    subject: Subject
    # None takes back what --once released.
    answer: Answer | None
    # The ids of the attempts that were waiting for it.
    waiting: list[str]


class Approvals:
    def __init__(self) -> None:
        self.watchers: list[Callable[[Change], None]] = []
        # The latest answer that speaks for requests to come, in order of age.
        self._standing: dict[Subject, Answer] = {}
        # What --once released, by the id that a tunnel shares with the requests inside it.
        self._released: dict[tuple[Subject, str], Answer] = {}

    def apply(self, change: Change) -> None:
        subject, answer, waiting = change
        if answer is None:
            self._released = {key: each for key, each in self._released.items() if key[0] != subject}
        else:
            self._standing.pop(subject, None)
            if answer.once:
                self._released |= {(subject, attempt): answer for attempt in waiting}
            else:
                self._standing[subject] = answer
        _forget_oldest(self._standing)
        _forget_oldest(self._released)
        for watcher in self.watchers:
            watcher(change)

    def history(self) -> list[Change]:
        """What would make another `Approvals` like this one."""
        released = [Change(subject, each, [attempt]) for (subject, attempt), each in self._released.items()]
        return released + [Change(subject, each, []) for subject, each in self._standing.items()]

    def answered(self, now: float) -> dict[Subject, Answer]:
        """The latest answer about each subject, while it lasts."""
        released = {subject: answer for (subject, _), answer in self._released.items() if now < answer.until}
        return released | {
            subject: answer for subject, answer in self._standing.items() if now < answer.until
        }

    def has_answer(self, subject: Subject, now: float) -> bool:
        return subject in self._standing and now < self._standing[subject].until

    def judge(self, subject: Subject, attempt: Attempt, refusal: Verdict, now: float) -> Verdict:
        """A verdict that passes still needs `judge_addresses`, where it unlocks only public ones."""
        until, raw_tcp = -math.inf, False
        for answer in (self._standing.get(subject), self._released.get((subject, attempt.id))):
            if answer and answer.yes and answer.until > until:
                until, raw_tcp = answer.until, answer.raw_tcp
        if now >= until:
            return refusal
        ports = frozenset({subject.port})
        rule = ApprovedRule(subject.host, Place("an approval"), ports=ports, raw_tcp=raw_tcp, expires=until)
        return Verdict(Decision.ALLOW, None, rule, (rule,))


def _forget_oldest[K](answers: dict[K, Answer]) -> None:
    while len(answers) > _MOST_REMEMBERED:
        del answers[next(iter(answers))]
