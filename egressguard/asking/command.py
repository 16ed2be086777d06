"""--ask-command: the user's own program answers a question."""

import asyncio
import logging
import os
import signal
import subprocess
from contextlib import suppress

from egressguard.asking.questions import Question
from egressguard.asking.socket_client import Message, encode
from egressguard.core.net.tasks import start

logger = logging.getLogger(__name__)

# The command may have answered by running `egressguard approve --always`, which then has to finish.
_SECONDS_TO_FINISH = 5
_SECONDS_TO_TIDY = 0.5


async def run_ask_command(command: str, facts: Message, question: Question) -> bool | None:
    """The command's answer, or None if it gave none. The command is ended once the question closes."""
    needs_id = question.subject.request is not None
    # Our own standard output may be the decision log.
    output = subprocess.PIPE if needs_id else subprocess.DEVNULL
    try:
        # Nothing that the sandbox chose is in the command line.
        process = await asyncio.create_subprocess_shell(
            command, stdin=subprocess.PIPE, stdout=output, start_new_session=True
        )
    except OSError as error:
        logger.warning("--ask-command cannot be run: %s", error.strerror)
        return None
    ended, closed = start(process.communicate(encode(facts))), start(question.closed.wait())
    try:
        await asyncio.wait([ended, closed], return_when=asyncio.FIRST_COMPLETED)
        if question.answer and question.answer.yes:
            await asyncio.wait([ended], timeout=_SECONDS_TO_FINISH)
    finally:
        closed.cancel()
        if (status := process.returncode) is None:
            await _end(process.pid)
    if status in (126, 127):
        logger.warning("--ask-command was not found, or cannot be run. The question stays open.")
    # A command that was written to approve hosts must not release a request that it has never looked at.
    if status == 0 and needs_id and not (ended.done() and _names(question, ended.result()[0])):
        if not question.closed.is_set():
            logger.warning("--ask-command did not print the question's id, so the request still waits.")
        return None
    return None if status not in (0, 1) else status == 0


def _names(question: Question, output: bytes) -> bool:
    """The id must be alone on its line, or a command that only repeats its input would approve."""
    return question.id.encode() in map(bytes.strip, output.splitlines())


async def _end(group: int) -> None:
    """SIGINT comes first, because it makes notify-send take its notification off the screen."""
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(group, signal.SIGINT)
            await asyncio.sleep(_SECONDS_TO_TIDY)
        finally:
            os.killpg(group, signal.SIGKILL)
