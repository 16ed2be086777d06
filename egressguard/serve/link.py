"""The socket between the supervisor and one worker. Messages are lines, and keep their order."""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from egressguard.core.net.tasks import start
from egressguard.serve.encoding import Message, decode, encode
from egressguard.serve.messages import Request, Result
from egressguard.serve.saved import SavedLink

logger = logging.getLogger(__name__)

_READ = 256 * 1024

type Handler = Callable[[Request], Awaitable[Result]]


class Tell(Message, frozen=True):
    """A request that gets no reply."""

    request: Request


class Call(Message, frozen=True):
    id: int
    request: Request


class Reply(Message, frozen=True):
    id: int
    result: Result


class Cancel(Message, frozen=True):
    id: int


class Pause(Message, frozen=True):
    """The sender may be silent for this long, because it is restarting."""

    seconds: float


type Frame = Tell | Call | Reply | Cancel | Pause


class Line(Message, frozen=True):
    frame: Frame


class Link:
    """Any fault closes the link, which ends the worker. `closed` is called when that happens."""

    def __init__(self, sock: socket.socket, handler: Handler, closed: Callable[[], None]) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.is_open = True
        # The owner adds to this in steps, so that time for which Ctrl-Z or a suspend stopped both ends does
        # not count. Each message from the other end resets it.
        self.silent_seconds = 0.0
        # For how many seconds the other end said, in its latest message, that it might be silent.
        self.expected_silence = 0.0
        self._handler = handler
        self._closed = closed
        self._loop = asyncio.get_running_loop()
        self._input = bytearray()
        self._output = bytearray()
        # The ids start from the clock, so that a late reply from before a restart matches no later call.
        self._ids = itertools.count(time.monotonic_ns())
        self._calls: dict[int, asyncio.Future[Result]] = {}
        # The other end's calls that have no reply yet, each with its line.
        self._serving: dict[int, tuple[asyncio.Task[None], bytes]] = {}
        self._loop.add_reader(sock, self._read)

    def tell(self, request: Request) -> None:
        self._send(Tell(request))

    def announce_pause(self, seconds: float) -> None:
        self._send(Pause(seconds))

    async def call(self, request: Request) -> Result:
        """The other end's result. Raises ConnectionError. Cancelling this cancels the other end's handler."""
        if not self.is_open:
            raise ConnectionError("the other process has gone")
        number = next(self._ids)
        reply: asyncio.Future[Result] = self._loop.create_future()
        self._calls[number] = reply
        self._send(Call(number, request))
        try:
            return await reply
        finally:
            if self._calls.pop(number, None):
                self._send(Cancel(number))

    def _send(self, frame: Frame) -> None:
        if self.is_open:
            self._output += encode(Line(frame))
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
        if data:
            self._receive(data)
        else:
            self.close()

    def _receive(self, data: bytes) -> None:
        self._input += data
        if b"\n" in data:
            *lines, self._input = self._input.split(b"\n")
            for line in lines:
                if self.is_open:
                    self._handle(bytes(line))

    def _handle(self, line: bytes) -> None:
        try:
            frame = decode(line, Line).frame
            self.silent_seconds = self.expected_silence = 0.0
            match frame:
                case Tell(request):
                    start(self._answer(None, request))
                case Call(number, request):
                    if not (task := start(self._answer(number, request))).done():
                        self._serving[number] = (task, line)
                case Reply(number, result):
                    if (reply := self._calls.pop(number, None)) and not reply.done():
                        reply.set_result(result)
                case Cancel(number) if number in self._serving:
                    self._serving.pop(number)[0].cancel()
                case Pause(seconds):
                    self.expected_silence = seconds
        except Exception:
            self._fail()

    async def _answer(self, number: int | None, request: Request) -> None:
        try:
            result = await self._handler(request)
            if number is not None:
                self._serving.pop(number, None)
                self._send(Reply(number, result))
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
        """Blocks until a worker's last messages are sent."""
        with suppress(OSError):
            self.sock.settimeout(seconds)
            self.sock.sendall(self._output)

    def save(self) -> SavedLink:
        """After a restart, the new supervisor handles the unanswered calls again."""
        unanswered = b"".join(line + b"\n" for _, line in self._serving.values())
        return SavedLink(self.sock.fileno(), unanswered + self._input, bytes(self._output))

    def restore(self, saved: SavedLink) -> None:
        self._output += saved.unsent
        self._write()
        self._receive(saved.unread)
