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
    try:
        # Nothing that the sandbox chose is in the command line. Standard output may be the decision log.
        process = await asyncio.create_subprocess_shell(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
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
    return None if status not in (0, 1) else status == 0


async def _end(group: int) -> None:
    """SIGINT comes first, because it makes notify-send take its notification off the screen."""
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(group, signal.SIGINT)
            await asyncio.sleep(_SECONDS_TO_TIDY)
        finally:
            os.killpg(group, signal.SIGKILL)
