"""One socket of a session, with the bytes that it has not yet taken."""

import socket

from mitmproxy.connection import Connection, ConnectionState

from egressguard.gate.poller import Socket


class Wire:
    __slots__ = ("broken", "connection", "reading", "shut", "sock", "unsent")

    def __init__(self, sock: Socket, connection: Connection) -> None:
        self.sock = sock
        self.connection = connection
        connection.state = ConnectionState.OPEN
        self.unsent = bytearray()
        self.reading = True
        # No more will be written once `unsent` is out.
        self.shut = False
        self.broken = False

    def flush(self) -> bool:
        """Whether any byte went out."""
        sent = 0
        try:
            if self.unsent:
                sent = self.sock.send(self.unsent)
                del self.unsent[:sent]
            if self.shut and not self.unsent and self.connection.state & ConnectionState.CAN_WRITE:
                self.connection.state &= ~ConnectionState.CAN_WRITE
                self.sock.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self.broken = True
            self.unsent.clear()
        return sent > 0
