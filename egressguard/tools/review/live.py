"""The review page of a running guard. A child process reads the log, so that no tunnel waits for that."""

import asyncio
import socket
import subprocess
import sys
from typing import Any

from egressguard.core.policy.text import printable
from egressguard.log.kept import KeptRefusals
from egressguard.log.record import encode
from egressguard.policy_file.modes import mode_of
from egressguard.serve.admin import AdminResponse
from egressguard.serve.control import Control
from egressguard.tools.review.page import content_policy, live_page
from egressguard.tools.review.policy_panel import policy_file_facts, rule_lines

# However many pages are open, the child is asked no more often than this.
_FRESH_SECONDS = 1.0
_SECONDS_TO_ANSWER = 60
_IDLE_SECONDS = 600
_MOST_ERRORS = 20


class LivePage:
    """`kept` holds the latest refusals if the log cannot be read back."""

    def __init__(self, guard: Control, kept: KeptRefusals | None) -> None:
        self._guard = guard
        self._kept = kept
        self._turn = asyncio.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._summary = b""
        self._fresh_until = 0.0
        self._rules: tuple[float, list[dict[str, str]]] = (0, [])

    def document(self) -> AdminResponse:
        asks = self._guard.asking is not None
        headers = {
            "Content-Security-Policy": f"{content_policy(live=True, asks=asks)}; frame-ancestors 'none'",
            "Referrer-Policy": "no-referrer",
            "Cross-Origin-Opener-Policy": "same-origin",
        }
        return AdminResponse(live_page(asks), content_type="text/html; charset=utf-8", headers=headers)

    async def data(self) -> AdminResponse:
        loop = asyncio.get_running_loop()
        async with self._turn:
            if loop.time() >= self._fresh_until:
                if self._idle:
                    self._idle.cancel()
                try:
                    async with asyncio.timeout(_SECONDS_TO_ANSWER):
                        self._summary = await self._ask()
                except (OSError, EOFError):
                    self.stop()
                    return AdminResponse(b"The process that reads the log did not answer.\n", 503)
                self._fresh_until = loop.time() + _FRESH_SECONDS
                self._idle = loop.call_later(_IDLE_SECONDS, self.stop)
        # The summary is passed on as it came: parsing it would cost the serving loop time.
        body = b'{"policy":%b,"log":%b}' % (encode(self._policy()), self._summary)
        return AdminResponse(body, content_type="application/json")

    async def _ask(self) -> bytes:
        guard = self._guard
        await guard.catch_up()
        if not self._streams:
            ours, theirs = socket.socketpair()
            with theirs:
                # -P keeps the working directory, where an agent could plant a module, out of the import path.
                command = [sys.executable, "-P", "-m", "egressguard.tools.review.watcher"]
                fd = theirs.fileno()
                self._child = subprocess.Popen(command, stdin=fd, stdout=fd, process_group=0)
            self._streams = await asyncio.open_connection(sock=ours)
        reader, writer = self._streams
        question = {
            "log": str(guard.settings.log) if self._kept is None else None,
            "records": self._kept.all() if self._kept else [],
            "policy_file": None if guard.policy_file.absent else str(guard.policy_file.path),
            "sha256": guard.policy.sha256,
            "allow": list(guard.settings.flags.allow),
            "report": guard.settings.flags.report,
            "profile_rules": list(guard.settings.flags.profile_rules),
        }
        writer.write(encode(question))
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))

    def _policy(self) -> dict[str, Any]:
        guard, policy, file = self._guard, self._guard.policy, self._guard.policy_file
        if self._rules[0] != guard.loaded_at:
            self._rules = (guard.loaded_at, rule_lines(policy))
        problems = file.error.problems[:_MOST_ERRORS] if file.error else []
        return policy_file_facts(None if file.absent else file.path, guard.settings.policy_shown_as) | {
            "mode": mode_of(policy),
            "sha256": policy.sha256,
            "entries": len(policy.rules),
            "loaded": guard.loaded_at,
            "errors": [printable(str(problem)) for problem in problems],
            "rules": self._rules[1],
            "logUnwritable": not guard.log_writable,
        }

    def stop(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        if self._child:
            self._child.kill()
            # A process of low priority may take a while even to die.
            asyncio.get_running_loop().run_in_executor(None, self._child.wait)
        self._child = self._streams = None
