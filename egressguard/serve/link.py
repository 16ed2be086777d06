"""The socket between the supervisor and one worker. Messages are lines of JSON, and keep their order.

After a restart the two ends run different code. So each message has a version, and VERSION goes up with any
change that the release before could not read: to a message, to the table in limits/counts.py or to what
handover.py passes on.
"""

import asyncio
import itertools
import json
import logging
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from egressguard.core.net.tasks import start

logger = logging.getLogger(__name__)

VERSION = 1
_READ = 256 * 1024

type Handlers = Mapping[str, Callable[..., Any]]


class Link:
    """Any fault closes it, which ends the worker. `closed` is then called."""

    def __init__(self, sock: socket.socket, handlers: Handlers, closed: Callable[[], None]) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.is_open = True
        # The owner adds to this in steps, so that time for which Ctrl-Z or a suspend stopped both ends does
        # not count. Each message from the other end resets it.
        self.silent_seconds = 0.0
        # For how many seconds the other end said, in its latest message, that it might be silent.
        self.expected_silence = 0.0
        self._handlers = handlers
        self._closed = closed
        self._loop = asyncio.get_running_loop()
        self._input = bytearray()
        self._output = bytearray()
        # From the clock, so that a late reply to the supervisor before a restart matches no call after it.
        self._ids = itertools.count(time.monotonic_ns())
        self._calls: dict[int, asyncio.Future[Any]] = {}
        # The other end's calls that have no reply yet, each with its line.
        self._serving: dict[int, tuple[asyncio.Task[None], bytes]] = {}
        self._loop.add_reader(sock, self._read)

    def tell(self, what: str, *arguments: object, silence: float = 0.0) -> None:
        self._send({"do": what, "with": arguments, "silence": silence})

    async def call(self, what: str, *arguments: object) -> Any:
        """The handler's result. Raises ConnectionError. Cancelling this cancels the handler."""
        if not self.is_open:
            raise ConnectionError("the other process has gone")
        number = next(self._ids)
        reply = self._calls[number] = self._loop.create_future()
        self._send({"do": what, "with": arguments, "id": number})
        try:
            return await reply
        finally:
            if self._calls.pop(number, None):
                self._send({"do": "cancel", "id": number})

    def _send(self, message: dict[str, object]) -> None:
        if self.is_open:
            self._output += json.dumps({"v": VERSION} | message).encode() + b"\n"
            self._write()

    def _write(self) -> None:
        try:
            del self._output[: self.sock.send(self._output)]
        except BlockingIOError:
            pass
        except OSError:
            # The other end has gone. Its last messages are still to be read.
            self._output.clear()
        if self._output:
            self._loop.add_writer(self.sock, self._write)
        else:
            self._loop.remove_writer(self.sock)

    def _read(self) -> None:
        try:
            data = self.sock.recv(_READ)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._receive(data) if data else self.close()

    def _receive(self, data: bytes) -> None:
        self._input += data
        if b"\n" in data:
            *lines, self._input = self._input.split(b"\n")
            for line in lines:
                if self.is_open:
                    self._handle(bytes(line))

    def _handle(self, line: bytes) -> None:
        try:
            message = json.loads(line)
            if message["v"] != VERSION:
                raise ValueError(f"it is of version {message['v']}, and this process reads {VERSION}")
            self.silent_seconds, self.expected_silence = 0.0, message.get("silence", 0.0)
            what, number = message["do"], message.get("id")
            if what == "reply":
                if (reply := self._calls.pop(number, None)) and not reply.done():
                    reply.set_result(message["result"])
            elif what == "cancel":
                if number in self._serving:
                    self._serving.pop(number)[0].cancel()
            elif number is None:
                start(self._answer(None, what, message["with"]))
            elif not (task := start(self._answer(number, what, message["with"]))).done():
                self._serving[number] = (task, line)
        except Exception:
            self._fail()

    async def _answer(self, number: int | None, what: str, arguments: list[Any]) -> None:
        try:
            result = self._handlers[what](*arguments)
            result = await result if isinstance(result, Coroutine) else result
            if number is not None:
                self._serving.pop(number, None)
                self._send({"do": "reply", "id": number, "result": result})
        except Exception:
            self._fail()

    def _fail(self) -> None:
        logger.exception("a message between the supervisor and a worker failed, so the worker ends")
        self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self.sock)
        self._loop.remove_writer(self.sock)
        self._closed()
        for task, _ in self._serving.values():
            task.cancel()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(ConnectionError("the other process has gone"))

    def flush(self, seconds: float) -> None:
        """Blocks. For a worker's last messages."""
        with suppress(OSError):
            self.sock.settimeout(seconds)
            self.sock.sendall(self._output)

    def save(self) -> list[str]:
        """For the supervisor after a restart, which handles the unanswered calls again."""
        unanswered = b"".join(line + b"\n" for _, line in self._serving.values())
        return [(unanswered + self._input).decode(), self._output.decode()]

    def restore(self, unread: str, unsent: str) -> None:
        self._output += unsent.encode()
        self._write()
        self._receive(unread.encode())
