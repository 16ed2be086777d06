"""What the black-box tests cannot wait for, or cannot cause."""

import asyncio
import time
from types import SimpleNamespace

from egressguard.asking.approvals import Answer, Approvals, Change, Subject
from egressguard.asking.questions import Questions
from egressguard.core.net.tasks import start
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.identity import Source
from egressguard.core.wire.attempt import Attempt, Caller


def asking(host="new.test", client="default", listener="main"):
    attempt = Attempt(Caller(Source(listener, None), "unix:main"))
    return Subject(attempt.sandbox_as(client), Hostname(host), 443), attempt


def test_without_its_record_no_question_opens_and_no_yes_counts():
    async def main():
        log = SimpleNamespace(write=lambda _: True)
        log.question = lambda record, _: log.write(record)
        questions, (subject, attempt) = Questions(log, 60), asking()
        held = start(questions.hold(subject, attempt))
        log.write = lambda _: False
        assert not questions.answer(subject, Answer(True, "page", time.time() + 60))
        await held
        assert questions.approvals.rule_for(subject, attempt.id) is None
        assert start(questions.hold(subject, attempt)).done()
        assert not questions.open

    asyncio.run(main())


def test_a_rejection_ends():
    approvals, (subject, _) = Approvals(), asking()
    approvals.apply(Change(subject, Answer(False, "timeout", until=600), []))
    assert [approvals.has_answer(subject, now) for now in (599, 600)] == [True, False]


def test_a_client_with_many_sources_leaves_room_and_a_cancelled_request_gives_its_room_back():
    async def main():
        questions = Questions(SimpleNamespace(question=lambda *_: True), 60)
        for _ in range(2):
            flood = [start(questions.hold(*asking(listener=str(number)))) for number in range(500)]
            assert len(questions.open) == 300
            other = start(questions.hold(*asking(client="other")))
            assert not other.done()
            for task in (*flood, other):
                task.cancel()
            await asyncio.wait([*flood, other])
            assert not questions.open

    asyncio.run(main())
