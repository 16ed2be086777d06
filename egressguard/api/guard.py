"""`egressguard.Guard`: a guard for the length of a `with` block.

The guard runs in a child process: see serve/child.py. It handles signals, tunes the interpreter and holds
thousands of sockets, none of which belongs in the user's program. That program's forks and busy threads must
not disturb the guard either.
"""

import asyncio
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote

from egressguard.api import shared
from egressguard.api.shared import Decision, Error, PolicySource, StrPath
from egressguard.config.settings import declared, read_settings, read_workers
from egressguard.config.trust import BUNDLE_FILE, public_folder
from egressguard.config.variables import client_variables
from egressguard.serve.encoding import encode
from egressguard.serve.events import REFRESH_SECONDS, Failed, ListenAt, Ready, StartRequest, read_outcome

logger = logging.getLogger("egressguard")

# How much longer than the limit `drain_timeout` the child gets to stop before it is killed.
_STOP_SECONDS = REFRESH_SECONDS + 10
# Of the messages of a child that ended before it served.
_MOST_LINES_SHOWN = 100


class Guard:
    """`flags` are those of `serve`: `report=True`, `dns=["192.0.2.53"]`. Raises Error."""

    def __init__(
        self,
        policy: PolicySource | None = None,
        *,
        allow: Iterable[str] = (),
        listen: str | int | None = None,
        log: StrPath | None = None,
        workers: int | str = 0,
        **flags: object,
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="egressguard-"))
        # Not at the end of the block, so that `decisions` still works after it.
        weakref.finalize(self, _remove, self._folder, os.getpid())
        self._log = shared.log_file(log, self._folder)
        defaults = {
            "admin": "off",
            "run": f"api-{os.urandom(6).hex()}",
            "state": None if log else self._folder,
        }
        given = _as_settings(
            defaults
            | {name: value for name, value in flags.items() if value is not None}
            | {"policy": shared.policy_file(policy, self._folder), "allow": allow, "log": self._log}
        )
        # Leaving the block does not wait for idle connections, unless the user asks for that.
        given["limit"] = ["drain_timeout=0", *given.get("limit", ())]
        with shared.as_error():
            self._settings = read_settings(given)
            address = ListenAt("127.0.0.1:0" if listen is None else str(listen), chosen=listen is not None)
            self._request = StartRequest(given, address, read_workers(str(workers)))
        self._process: subprocess.Popen[bytes] | None = None
        self._ready: Ready | None = None
        self._began = time.time()

    def __enter__(self) -> Self:
        answer = self._start()
        try:
            self._ready = answer.result()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    async def __aenter__(self) -> Self:
        answer = self._start()
        try:
            self._ready = await asyncio.wrap_future(answer)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._process
        # The signal is sent first, since the loop's threads may all be busy or this task be cancelled again.
        self._process.terminate()
        await asyncio.to_thread(self._wait)

    @property
    def url(self) -> str:
        """Such as http://127.0.0.1:41873, or unix:PATH."""
        return self._started().url

    @property
    def admin_url(self) -> str | None:
        """Where /metrics and /healthz are, if `admin` was given."""
        return self._started().admin_url

    def env(self, token: str | None = None) -> dict[str, str]:
        """What `egressguard env` prints: the proxy, the CA if there is one, and credentials' placeholders."""
        if not self.url.startswith("http://"):
            raise Error("clients cannot use a Unix socket. Run `egressguard relay` in the sandbox.")
        url = self.url.replace("//", f"//sandbox:{quote(token, '')}@") if token else self.url
        public = public_folder(self._settings.state)
        trust = str(public) if (public / BUNDLE_FILE).is_file() else None
        ssh_relay = shlex.join([*shared.own_module("egressguard"), "relay", "--stdio"])
        return self._started().placeholders | client_variables(url, trust, ssh_relay)

    def decisions(self, sandbox: str | None = None) -> list[Decision]:
        """The decisions so far, or only those of one sandbox, oldest first. It also works after the block."""
        self._started()
        records = shared.records_of_run(self._log, str(self._settings.run), self._began)
        return [each for each in records if isinstance(each, Decision) and sandbox in (None, each.sandbox)]

    def _started(self) -> Ready:
        if not self._ready:
            raise Error("the guard has not started. Use it in a `with` block.")
        return self._ready

    def _start(self) -> Future[Ready]:
        if self._process:
            raise Error("a Guard runs only once. Make another.")
        self._process = process = subprocess.Popen(
            shared.own_module("egressguard.cli.api_guard"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C is for the user's program.
            start_new_session=True,
        )
        answer: Future[Ready] = Future()
        answer.set_running_or_notify_cancel()
        arguments = (process, self._request, answer)
        threading.Thread(target=_follow, args=arguments, name="egressguard", daemon=True).start()
        return answer

    def _stop(self) -> None:
        assert self._process
        self._process.terminate()
        self._wait()

    def _wait(self) -> None:
        assert self._process
        try:
            self._process.wait(self._settings.limits.drain_timeout + _STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _as_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Turns keyword arguments into the texts and switches that `read_settings` takes."""
    settings = dict(declared())
    given: dict[str, Any] = {}
    for name, value in flags.items():
        if name not in settings:
            raise TypeError(f"Guard() got an unexpected keyword argument {name!r}")
        if not settings[name].read:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False")
            given[name] = value
        elif settings[name].repeatable:
            given[name] = shared.texts(value)
        elif len(values := shared.texts(value)) > 1:
            raise TypeError(f"{name} takes one value")
        elif values:
            given[name] = values[0]
    return given


def _follow(process: subprocess.Popen[bytes], request: StartRequest, answer: Future[Ready]) -> None:
    """Sends the request, sets `answer` from the child's event, and returns when the child has ended."""
    assert process.stdin and process.stdout and process.stderr
    latest: deque[str] = deque(maxlen=_MOST_LINES_SHOWN)
    arguments = (process.stderr, latest)
    messages = threading.Thread(target=_log_messages, args=arguments, name="egressguard", daemon=True)
    messages.start()
    # The child stops when its standard input ends, so that stays open until the child has gone.
    with suppress(BrokenPipeError), process.stdin, process.stdout:
        process.stdin.write(encode(request))
        process.stdin.flush()
        match read_outcome(process.stdout):
            case Ready() as ready:
                answer.set_result(ready)
            case Failed(reason):
                answer.set_exception(Error(reason))
        messages.join()
    if not answer.done():
        messages.join()
        answer.set_exception(Error("\n".join([f"the guard ended with status {process.wait()}.", *latest])))


def _log_messages(stream: IO[bytes], latest: deque[str]) -> None:
    with stream:
        for line in stream:
            text = line.decode(errors="replace").rstrip()
            latest.append(text)
            logger.warning("%s", text.removeprefix("warning: "))


def _remove(folder: Path, owner: int) -> None:
    """A fork of the user's program must not remove the folder when it exits."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
