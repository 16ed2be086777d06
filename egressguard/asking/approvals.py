"""What people have answered under --ask, and how an approval counts in the decision.

An approval is an entry for one sandbox, name and port, kept in memory. It only fills a gap in the policy, and
is consulted anew at each decision. So a `deny` or a restriction that comes later wins over it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from egressguard.core.features import HeldRequest
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.problems import Place
from egressguard.core.policy.rules import ApprovedRule, Rule
from egressguard.core.wire.attempt import Sandbox

REJECTION_SECONDS = 600
# Past this, the oldest answer is forgotten, and its sandbox has to ask again.
_MOST_REMEMBERED = 10_000


class Subject(NamedTuple):
    """What one question is about."""

    sandbox: Sandbox
    host: Hostname
    port: int
    # Set for a question about one request. It equals no other, and no answer about it is kept.
    request: HeldRequest | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    yes: bool
    # Who gave it, for the log.
    by: str
    # Seconds since 1970.
    until: float
    # The approval covers only the requests that are waiting now.
    once: bool = False
    raw_tcp: bool = False


class Change(NamedTuple):
    subject: Subject
    # None withdraws the approvals that were given with --once.
    answer: Answer | None
    # The ids of the attempts that were waiting for it.
    waiting: list[str]


class Approvals:
    def __init__(self) -> None:
        self.watchers: list[Callable[[Change], None]] = []
        # For each subject, the latest answer that also covers future requests. The oldest comes first.
        self._standing: dict[Subject, Answer] = {}
        # Approvals that were given with --once, by the id that a tunnel shares with the requests inside it.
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
        """The changes that would bring an empty `Approvals` to this state."""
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

    def rule_for(self, subject: Subject, attempt_id: str) -> Rule | None:
        """The approval that lasts longest, as an entry. Like most entries, it allows public addresses."""
        answers = (self._standing.get(subject), self._released.get((subject, attempt_id)))
        if not (approvals := [answer for answer in answers if answer and answer.yes]):
            return None
        best, ports = max(approvals, key=lambda answer: answer.until), frozenset({subject.port})
        return ApprovedRule(
            subject.host, Place("an approval"), ports=ports, raw_tcp=best.raw_tcp, expires=best.until
        )


def _forget_oldest[K](answers: dict[K, Answer]) -> None:
    while len(answers) > _MOST_REMEMBERED:
        del answers[next(iter(answers))]
