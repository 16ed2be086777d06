"""The guard's end of `asks`, `approve` and `reject`."""

import asyncio
import json
import os
import pwd
import socket
import struct
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from egressguard.asking import socket_client as ask_sockets
from egressguard.asking.approvals import Subject
from egressguard.asking.desk import Asking, Reply, Unrecorded
from egressguard.asking.socket_client import VERSION, Message
from egressguard.config.settings import StartError

_CONNECTION_SECONDS = 5
_LONGEST_APPROVAL = 3650 * 86400


class AskSocket:
    """Raises StartError."""

    def __init__(
        self, asking: Asking, state: Path, run: str | None, inherited: tuple[socket.socket, Path] | None
    ) -> None:
        self._asking = asking
        self._run = run
        self._cleanup = ExitStack()
        try:
            self.listener, self.path = inherited or self._cleanup.enter_context(ask_sockets.listening(state))
        except OSError as error:
            cause = error.strerror or error
            raise StartError(f"--ask needs a socket in {state}: {cause}. Choose another --state.") from None

    async def serve(self) -> None:
        """Until cancelled."""
        with closing(await asyncio.start_unix_server(self._serve_connection, sock=self.listener)):
            await asyncio.Event().wait()

    def close(self) -> None:
        self._cleanup.close()
        with suppress(OSError):
            self.path.unlink()

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            user = _user(writer.get_extra_info("socket"))
            async with asyncio.timeout(_CONNECTION_SECONDS):
                try:
                    reply = self._handle(json.loads(await reader.readline()), user)
                except (ValueError, KeyError, TypeError, RecursionError):
                    reply = {"error": "the guard cannot read the request. Is it of another release?"}
                except Unrecorded as error:
                    reply = {"error": str(error)}
                writer.write(ask_sockets.encode(reply))
                await writer.drain()

    def _handle(self, request: Message, user: str | None) -> Message:
        if user is None:
            return {"error": "questions cannot be seen or answered from inside a sandbox"}
        if request["v"] != VERSION:
            raise ValueError
        if request["do"] == "list":
            return {
                "questions": self._asking.listing(),
                "run": self._run,
                "page": self._asking.page_url,
                "policy_file": str(self._asking.policy_file),
            }
        yes, seconds = {"approve": True, "reject": False}[request["do"]], float(request["seconds"])
        if not 0 < seconds <= _LONGEST_APPROVAL:
            raise ValueError
        raw_tcp = {None: None, "tcp": True, "http": False}[request.get("protocol")]
        reply = Reply(yes, user, seconds, request.get("once") is True, raw_tcp)
        if "id" in request:
            return {"answered": self._asking.answer_question(request["id"], reply)}

        def wanted(subject: Subject) -> bool:
            facts = {"port": subject.port, "client": subject.sandbox.client, "run": self._run}
            return subject.host == request["host"] and all(request.get(k) in (None, facts[k]) for k in facts)

        answer = self._asking.change_answers if request.get("again") else self._asking.answer_open
        return {"answered": answer(wanted, reply)}


def _user(sock: Any) -> str | None:
    """The user at the other end, for the log. None for a process in a jail or container below the guard.

    The folder's mode is what keeps others out. This check is for a sandbox that was given the folder by
    mistake: a socket works even on a read-only mount.
    """
    if not hasattr(socket, "SO_PEERCRED"):
        return "user"
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    # A process outside the guard's own container has the id 0.
    if pid and _has_own_proc() and _pid_namespaces(pid) != _pid_namespaces(os.getpid()):
        return None
    try:
        return f"user:{pwd.getpwuid(uid).pw_name}"
    except KeyError:
        return f"user:{uid}"


def _has_own_proc() -> bool:
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def _pid_namespaces(pid: int) -> int | None:
    """How deeply the process is nested. None if it has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    except OSError:
        return None
    return sum(len(line.split()) for line in lines if line.startswith(b"NSpid:"))
