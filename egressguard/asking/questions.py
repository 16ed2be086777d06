"""Requests that wait for a person's answer.

Waiting decides nothing. However it ends, the gate then judges the request, with whatever has been approved.
A question is about a host, or about one request under `ask: true`. The answer to the second kind goes only to
the request that waits for it.
"""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol

from egressguard.asking.approvals import REJECTION_SECONDS, Answer, Approvals, Change, Subject
from egressguard.config.ports import RAW_SERVICES
from egressguard.core.net.departures import departed
from egressguard.core.net.quota import Quota, Share
from egressguard.core.wire.attempt import Attempt, Sandbox
from egressguard.log.record import Record, event_record, timestamp
from egressguard.log.recorder import Recorder

MOST_FOR_A_SANDBOX = 20
_MOST_OPEN = 400


@dataclass(slots=True, eq=False)
class Question:
    subject: Subject
    # The address of the first caller that asked.
    peer: str
    # The id of that caller's decision records.
    attempt_id: str
    # A tunnel to a port such as SSH's, for which an approval must allow any protocol.
    raw_tcp: bool
    share: Share
    timer: asyncio.TimerHandle
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    time: str = field(default_factory=timestamp)
    waiting: dict[Attempt, asyncio.Event] = field(default_factory=dict)
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    answer: Answer | None = None


class QuestionQueue(Protocol):
    """Where requests wait for answers. A worker's queue passes its questions on to the supervisor."""

    approvals: Approvals

    async def hold(self, subject: Subject, attempt: Attempt) -> bool:
        """Whether the wait ended with a yes to the subject's `request`."""

    def release_where(self, done: Callable[[Subject, Attempt], bool]) -> None: ...

    def release_departed(self) -> None: ...


class Questions:
    def __init__(self, recorder: Recorder, timeout: float) -> None:
        self.approvals = Approvals()
        # Oldest first.
        self.open: dict[Subject, Question] = {}
        # Called with each new question.
        self.watchers: list[Callable[[Question], None]] = []
        self._recorder = recorder
        self._timeout = timeout
        self._quota = Quota(_MOST_OPEN)

    async def hold(self, subject: Subject, attempt: Attempt) -> bool:
        """Returns at once if there is an answer already, or no room for the question."""
        if self.approvals.has_answer(subject, time.time()):
            return False
        if not (question := self.open.get(subject) or self._ask(subject, attempt)):
            return False
        released = question.waiting[attempt] = asyncio.Event()
        try:
            await released.wait()
        finally:
            self._release(question, attempt)
        return bool(subject.request and question.answer and question.answer.yes)

    def _ask(self, subject: Subject, attempt: Attempt) -> Question | None:
        share = self._quota.share(subject.sandbox.client)
        if self._count(subject.sandbox) >= MOST_FOR_A_SANDBOX or not share.take(1):
            return None
        raw_tcp = (
            subject.port in RAW_SERVICES and attempt.request is not None and attempt.request.path is None
        )
        timer = asyncio.get_running_loop().call_later(self._timeout, self._time_out, subject)
        question = Question(subject, attempt.caller.peer, attempt.id, raw_tcp, share, timer)
        self.open[subject] = question
        if not self._recorder.question(_record("question", subject, question), subject.sandbox):
            self._close(question)
            return None
        for watcher in self.watchers:
            watcher(question)
        return question

    def _count(self, sandbox: Sandbox) -> int:
        return sum(subject.sandbox == sandbox for subject in self.open)

    def _time_out(self, subject: Subject) -> None:
        self.answer(subject, Answer(False, "timeout", time.time() + REJECTION_SECONDS))

    def answer(self, subject: Subject, answer: Answer) -> bool:
        """Returns whether the answer was logged. An approval that was not logged does not count."""
        question = self.open.get(subject)
        record = _record("approval", subject, question) | {
            "answer": "approve" if answer.yes else "reject",
            "by": answer.by,
            "until": None if subject.request else stamp(answer.until),
            "once": answer.once or subject.request is not None,
            "protocol": "tcp" if answer.raw_tcp and not subject.request else None,
        }
        written = self._recorder.write(record)
        counts = written or not answer.yes
        if counts and not subject.request:
            waiting = [attempt.id for attempt in question.waiting] if question else []
            self.approvals.apply(Change(subject, answer, waiting))
        if question:
            question.answer = answer if counts else None
            self._close(question)
        return written

    def release_where(self, done: Callable[[Subject, Attempt], bool]) -> None:
        """A question that nobody waits for any more is withdrawn."""
        for question in list(self.open.values()):
            for attempt in [each for each in question.waiting if done(question.subject, each)]:
                self._release(question, attempt)

    def release_departed(self) -> None:
        if gone := departed(attempt for question in self.open.values() for attempt in question.waiting):
            self.release_where(lambda _, attempt: attempt.caller.fd in gone)

    def _release(self, question: Question, attempt: Attempt) -> None:
        if released := question.waiting.pop(attempt, None):
            released.set()
            if not question.waiting:
                self._close(question)

    def _close(self, question: Question) -> None:
        del self.open[question.subject]
        question.share.add(-1)
        question.timer.cancel()
        question.closed.set()
        for released in question.waiting.values():
            released.set()
        question.waiting.clear()


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _record(event: str, subject: Subject, question: Question | None) -> Record:
    """An answer that changes an earlier one has no question."""
    return event_record(
        event,
        question=question.id if question else None,
        client=subject.sandbox.client,
        sandbox=subject.sandbox.name,
        peer=question.peer if question else None,
        host=str(subject.host),
        port=subject.port,
        # The request's own text may hold a secret. Its decision record has the parts that may be logged.
        request_id=question.attempt_id if question and subject.request else None,
    )
