"""Where this package plugs into the gate."""

from collections.abc import Iterable

from egressguard.asking.approvals import Subject
from egressguard.asking.questions import QuestionQueue
from egressguard.core.features import HeldRequest
from egressguard.core.net.departures import departed
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.identity import Identity
from egressguard.core.policy.rules import Rule
from egressguard.core.wire.attempt import Attempt


class GateQuestions:
    def __init__(self, questions: QuestionQueue, unasked: Iterable[str] = ()) -> None:
        self._questions = questions
        self._unasked = set(unasked)

    def approval_of(self, attempt: Attempt, identity: Identity) -> Rule | None:
        subject = _subject(attempt, identity)
        return self._questions.approvals.rule_for(subject, attempt.id) if subject else None

    async def ask(self, attempt: Attempt, identity: Identity) -> None:
        if not (subject := _subject(attempt, identity)):
            return
        if subject.host in self._unasked:
            # Only the first request is the agent's own, at its start. The user's task may need a later one.
            self._unasked.remove(subject.host)
        else:
            await self._questions.hold(subject, attempt)

    async def ask_about(self, request: HeldRequest, attempt: Attempt, identity: Identity) -> bool:
        if not (target := attempt.request):
            return False
        sandbox = attempt.sandbox_as(identity.client)
        subject = Subject(sandbox, Hostname(str(target.host)), target.port, request)
        # A supervisor hears late that a client has left. The agent may by then be repeating the write.
        return await self._questions.hold(subject, attempt) and not departed([attempt])


def _subject(attempt: Attempt, identity: Identity) -> Subject | None:
    """Nobody is asked to approve a bare address."""
    request = attempt.request
    if request is None or not isinstance(request.host, str):
        return None
    return Subject(attempt.sandbox_as(identity.client), request.host, request.port)
