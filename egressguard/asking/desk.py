"""A guard's questions as people see them, and the one place where their answers come in."""

import asyncio
import logging
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from egressguard.asking.approvals import REJECTION_SECONDS, Answer, Change, Subject
from egressguard.asking.command import run_ask_command
from egressguard.asking.questions import Question, Questions, stamp
from egressguard.asking.socket_client import Message
from egressguard.asking.warnings import warnings_for
from egressguard.config.places import default_state
from egressguard.config.ports import RAW_SERVICES
from egressguard.config.settings import Settings
from egressguard.core.policy.model import Policy

logger = logging.getLogger(__name__)

APPROVAL_SECONDS = 3600
_TRUNCATED = "This request is too long to show in full. A yes also sends the part that you have not seen."


class Unrecorded(Exception):
    def __init__(self) -> None:
        super().__init__("the decision log cannot be written, so everything is refused")


@dataclass(frozen=True, slots=True)
class Reply:
    """What a person says, before it is applied to a question."""

    yes: bool
    by: str
    seconds: float = APPROVAL_SECONDS
    once: bool = False
    # None leaves the protocol as the question has it.
    raw_tcp: bool | None = None


class Asking:
    def __init__(
        self,
        settings: Settings,
        questions: Questions,
        policy: Callable[[], Policy],
        policy_file: Path,
    ) -> None:
        self.questions = questions
        # It is set once the review page exists.
        self.page_url: str | None = None
        self._settings = settings
        self._policy = policy
        self.policy_file = policy_file
        self._commands: set[asyncio.Task[None]] = set()

    def announce(self, question: Question) -> None:
        """Tells of a new question, and starts --ask-command if there is one."""
        target = f"{question.subject.host}:{question.subject.port}"
        if question.subject.request:
            logger.info("a request to %s is waiting. To read it: %s", target, self._command("asks"))
        else:
            logger.info("%s is waiting for an answer: %s", target, self._command("approve", question.id))
        if command := self._settings.ask_command:
            self._commands.add(task := asyncio.create_task(self._run_command(command, question)))
            task.add_done_callback(self._commands.discard)

    def _command(self, *words: str) -> str:
        """A command to print. It names a question by its id, so it holds no text of a sandbox's."""
        state = self._settings.state
        return shlex.join(
            ["egressguard", *words, *([] if state == default_state() else ["--state", str(state)])]
        )

    async def _run_command(self, command: str, question: Question) -> None:
        if question.closed.is_set():
            return
        yes = await run_ask_command(command, self._describe(question), question)
        if yes is not None and not question.closed.is_set():
            self.questions.answer(question.subject, _answer(Reply(yes, "ask-command"), question.raw_tcp))

    def listing(self) -> list[Message]:
        """The open questions, oldest first."""
        self.questions.release_departed()
        return [self._describe(question) for question in self.questions.open.values()]

    def _describe(self, question: Question) -> Message:
        (sandbox, host, port, request), policy = question.subject, self._policy()
        # A reload may have removed the client, and its worker has yet to withdraw the question.
        scope = policy.scope(sandbox.client) if sandbox.client in policy.clients else policy.top
        warnings = [_TRUNCATED] * request.truncated if request else warnings_for(scope, host, port)
        if question.raw_tcp:
            warnings.append(f"This is {RAW_SERVICES[port]}'s port, so a yes lets any protocol through.")
        left = question.timer.when() - asyncio.get_running_loop().time()
        return self._about(question.subject, question.raw_tcp) | {
            "id": question.id,
            "time": question.time,
            "peer": question.peer,
            "waiting": len(question.waiting),
            "seconds_left": max(0, round(left)),
            "warnings": warnings,
            "command": self._command("approve", question.id),
        }

    def _about(self, subject: Subject, raw_tcp: bool) -> Message:
        return {
            "host": str(subject.host),
            "port": subject.port,
            "protocol": "tcp" if raw_tcp else "http",
            "client": subject.sandbox.client,
            "sandbox": subject.sandbox.name,
            "run": self._settings.run,
            "policy_file": str(self.policy_file),
            "request": asdict(subject.request) if subject.request else None,
        }

    def answer_question(self, question_id: str, reply: Reply) -> list[Message]:
        """Returns what was answered: nothing if the question has closed. Raises Unrecorded."""
        self.questions.release_departed()
        subjects = [each.subject for each in self.questions.open.values() if each.id == question_id]
        return [self._apply(subject, reply) for subject in subjects]

    def answer_open(self, wanted: Callable[[Subject], bool], reply: Reply) -> list[Message]:
        """A yes passes over held requests. Whoever gives it by a host's name may not have seen them."""
        self.questions.release_departed()
        subjects = [each for each in self.questions.open if wanted(each) and not (each.request and reply.yes)]
        return [self._apply(subject, reply) for subject in subjects]

    def change_answers(self, wanted: Callable[[Subject], bool], reply: Reply) -> list[Message]:
        """Approves what had timed out or was rejected, or takes an approval back."""
        approvals = self.questions.approvals
        earlier = approvals.answered(time.time())
        subjects = [each for each in filter(wanted, earlier) if earlier[each].yes != reply.yes]
        for subject in subjects:
            approvals.apply(Change(subject, None, []))
        return [self._apply(subject, reply) for subject in subjects]

    def _apply(self, subject: Subject, reply: Reply) -> Message:
        question = self.questions.open.get(subject)
        answer = _answer(reply, question.raw_tcp if question else subject.port in RAW_SERVICES)
        waiting = len(question.waiting) if question else 0
        if not self.questions.answer(subject, answer):
            raise Unrecorded
        until = None if subject.request else stamp(answer.until)
        return self._about(subject, answer.raw_tcp) | {"until": until, "waiting": waiting}

    def stop(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are ending their commands."""
        self.questions.watchers.clear()
        for task in self._commands:
            task.cancel()
        return list(self._commands)


def _answer(reply: Reply, raw_tcp: bool) -> Answer:
    if not reply.yes:
        return Answer(False, reply.by, time.time() + REJECTION_SECONDS)
    raw_tcp = raw_tcp if reply.raw_tcp is None else reply.raw_tcp
    return Answer(True, reply.by, time.time() + reply.seconds, reply.once, raw_tcp)
