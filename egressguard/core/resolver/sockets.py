"""A bounded pool of sockets to DNS servers.

While there is room, each query has a socket of its own, and so a port that the kernel picks at random.
Past that, queries share sockets and are told apart by their random ids. No query ever waits for a socket.
"""

import asyncio
import errno
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from egressguard.core.resolver.system import ServerAddress

MOST_UDP = 16
MOST_TCP = 15
# Kept for servers that have no socket yet, so that queries to a dead one cannot shut out the next.
_RESERVED = 3
_HEADER = 12
_LONGEST = 65535
_READS_AT_ONCE = 32


class Pool:
    def __init__(self, kind: socket.SocketKind, most: int, lifetime: float) -> None:
        self._kind = kind
        self._most = most
        # Older sockets get no new queries, so that they close and a flood cannot pin one port for good.
        self._lifetime = lifetime
        self._channels: list[_Channel] = []

    @classmethod
    def udp(cls, lifetime: float) -> Self:
        return cls(socket.SOCK_DGRAM, MOST_UDP, lifetime)

    @classmethod
    def tcp(cls, lifetime: float) -> Self:
        return cls(socket.SOCK_STREAM, MOST_TCP, lifetime)

    async def exchange(
        self, server: ServerAddress, query: bytes, client: str, waits: Iterator[float | None]
    ) -> bytes:
        """The reply. The query is sent again after each of `waits`, and a reply to any copy counts.

        The query's id is replaced. Raises OSError.
        """
        while True:
            channel = self._choose(server, client)
            message, reply = channel.add(query)
            try:
                while not reply.done():
                    channel.send(message)
                    await asyncio.wait([reply], timeout=next(waits))
            finally:
                channel.remove(message)
            outcome = reply.result()
            if isinstance(outcome, bytes):
                return outcome
            # Some servers close a connection after one reply. The other queries on it get a new one.
            if not (channel.is_tcp and channel.has_replied):
                raise OSError(outcome, "the DNS server cannot be reached")

    def _choose(self, server: ServerAddress, client: str) -> "_Channel":
        self._channels = [channel for channel in self._channels if channel.is_open]
        free = self._most - len(self._channels)
        usable = [channel for channel in self._channels if channel.server == server]
        own = [channel for channel in usable if channel.client == client]
        # A client takes at most half of what is free, which leaves sockets for the next one.
        if len(own) < free - _RESERVED or (free and not usable):
            self._channels.append(_Channel(self._kind, server, client))
            return self._channels[-1]
        if not usable:
            raise OSError(errno.EMFILE, "every socket for DNS is in use")
        shared, since = own or usable, time.monotonic() - self._lifetime
        return min([channel for channel in shared if channel.opened > since] or shared[-1:], key=len)


class _Channel:
    """One connected socket, so that only its server can reply. It closes when no query is left on it."""

    def __init__(self, kind: socket.SocketKind, server: ServerAddress, client: str) -> None:
        self.server = server
        self.client = client
        self.opened = time.monotonic()
        self.is_tcp = kind == socket.SOCK_STREAM
        self.is_open = True
        self.has_replied = False
        # By id: the question, and a future for the reply or for the number of an error.
        self._queries: dict[bytes, tuple[bytes, asyncio.Future[bytes | int]]] = {}
        self._unsent = bytearray()
        self._received = bytearray()
        self._loop = asyncio.get_running_loop()
        # `connect` would drop the interface of a link-local address given as text.
        family, *_, address = socket.getaddrinfo(*server, type=kind, flags=socket.AI_NUMERICHOST)[0]
        self._socket = socket.socket(family, kind)
        try:
            self._socket.setblocking(False)
            if self.is_tcp:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(BlockingIOError):
                self._socket.connect(address)
        except OSError:
            self._socket.close()
            raise
        self._loop.add_reader(self._socket.fileno(), self._read)

    def __len__(self) -> int:
        return len(self._queries)

    def add(self, query: bytes) -> tuple[bytes, asyncio.Future[bytes | int]]:
        while (query_id := secrets.token_bytes(2)) in self._queries:
            pass
        # The name ends at the first zero byte, and the type and class follow it.
        question = query[_HEADER : query.index(0, _HEADER) + 5].lower()
        self._queries[query_id] = question, self._loop.create_future()
        return query_id + query[2:], self._queries[query_id][1]

    def remove(self, message: bytes) -> None:
        del self._queries[message[:2]]
        if not self._queries:
            self._close(0)

    def send(self, message: bytes) -> None:
        if self.is_tcp:
            self._unsent += len(message).to_bytes(2) + message
            self._loop.add_writer(self._socket.fileno(), self._write)
            return
        try:
            self._socket.send(message)
        except OSError as error:
            # A full buffer is only a lost packet.
            if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                self._close(error.errno or 0)

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return
        except OSError:
            # Replies may still be unread. `_read` takes them, and then meets the end.
            self._unsent.clear()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            if self.is_tcp:
                self._read_stream()
            else:
                for _ in range(_READS_AT_ONCE):
                    self._deliver(self._socket.recv(_LONGEST))
        except BlockingIOError:
            pass
        except OSError as error:
            self._close(error.errno or 0)

    def _read_stream(self) -> None:
        if not (data := self._socket.recv(_LONGEST)):
            self._close(errno.ECONNRESET)
        self._received += data
        while len(self._received) >= (end := 2 + int.from_bytes(self._received[:2])):
            self._deliver(bytes(self._received[2:end]))
            del self._received[:end]

    def _deliver(self, message: bytes) -> None:
        """Anything but a reply to an open query is ignored, so a forged or garbled packet ends nothing."""
        if len(message) < _HEADER or message[:2] not in self._queries or not message[2] & 0x80:
            return
        question, reply = self._queries[message[:2]]
        # Some servers leave the question out of a refusal. Such a reply must hold no answer either.
        bare = not any(message[4:8]) and message[3] & 0x0F not in (0, 3)
        if (bare or message[_HEADER : _HEADER + len(question)].lower() == question) and not reply.done():
            self.has_replied = True
            reply.set_result(message)

    def _close(self, error_number: int) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        for _, reply in self._queries.values():
            if not reply.done():
                reply.set_result(error_number)
