"""A worker's stand-ins for what its supervisor keeps: the questions and the budgets."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence

from egressguard.asking.approvals import Approvals, Subject
from egressguard.core.net.departures import departed
from egressguard.core.net.tasks import start
from egressguard.core.wire.attempt import Attempt
from egressguard.limits.store.claims import Answers, Claim, StoreError
from egressguard.serve import messages
from egressguard.serve.link import Link


class RemoteQuestions:
    """`approvals` is a copy. The supervisor sends each answer to all workers before it ends any wait."""

    def __init__(self, link: Link, approvals: Approvals) -> None:
        self.approvals = approvals
        self._link = link
        self._held: dict[Attempt, tuple[Subject, asyncio.Task[messages.Result]]] = {}

    async def hold(self, subject: Subject, attempt: Attempt) -> bool:
        if self.approvals.has_answer(subject, time.time()):
            return False
        is_tunnel = attempt.request is not None and attempt.request.path is None
        hold = messages.Hold(
            messages.Subject.of(subject), attempt.id, attempt.caller.peer, is_tunnel, subject.request
        )
        call = start(self._link.call(hold))
        self._held[attempt] = (subject, call)
        try:
            (result,) = await asyncio.gather(call, return_exceptions=True)
        finally:
            del self._held[attempt]
        return isinstance(result, messages.Released)

    def release_where(self, done: Callable[[Subject, Attempt], bool]) -> None:
        for attempt, (subject, call) in self._held.items():
            if done(subject, attempt):
                call.cancel()

    def release_departed(self) -> None:
        if gone := departed(self._held):
            self.release_where(lambda _, attempt: attempt.caller.fd in gone)


class RemoteStore:
    """It has no time-out: a supervisor that restarts answers late, and one that has died ends the worker."""

    def __init__(self, link: Link, name: str) -> None:
        self.name = name
        self._link = link
        self._worker = os.urandom(8).hex()

    async def settle(self, claims: Sequence[Claim]) -> Answers:
        if not claims:
            return Answers(0, True, [])
        result = await self._link.call(messages.Settle(self._worker, list(claims)))
        if isinstance(result, messages.Settled):
            return Answers(0, True, result.answers)
        raise StoreError(result.reason if isinstance(result, messages.StoreFailed) else "it did not answer")

    def close(self, last: Sequence[Claim]) -> None:
        self._link.tell(messages.Settle(self._worker, list(last)))
