"""Servers in the lab's world: bare TCP, and TLS under the lab's own root."""

import select
import socket
import ssl
import threading
from contextlib import suppress
from functools import cache

import trustme

from tests.lab import network


class TcpServer:
    """Calls `handle(socket)` in a thread for each connection. Port 0 takes a free one."""

    def __init__(self, handle, address=network.PUBLIC, port=0, connections=None):
        self._handle = handle
        self._connections = [] if connections is None else connections
        with network.world():
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, port), family=family, backlog=4096)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener.setblocking(False)
        self._accepting = threading.Lock()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def connections(self):
        """(address, port) of each connection that came, as it was dialled."""
        self.catch_up()
        return self._connections

    def catch_up(self):
        """A dial succeeds before our thread sees it. A test must not miss it, nor leave it to the next."""
        with suppress(OSError):
            self._accept_waiting()

    def _listen(self):
        with suppress(OSError, ValueError):
            (poll := select.poll()).register(self._listener, select.POLLIN)
            while poll.poll():
                self._accept_waiting()

    def _accept_waiting(self):
        with self._accepting, suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                self._connections.append(connection.getsockname()[:2])
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        with connection, suppress(OSError):
            self._handle(connection)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def echo(connection):
    while data := connection.recv(256 * 1024):
        connection.sendall(data)


class Pki:
    """A root that stands for the public ones. `file` is its PEM."""

    def __init__(self, folder):
        self.ca = trustme.CA()
        self.file = folder / "lab-root.pem"
        self.ca.cert_pem.write_to_path(self.file)
        self.context_for = cache(self._context_for)

    def _context_for(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(*names).configure_cert(context)
        return context

    def server_context(self):
        """Shows a valid certificate for whatever name is asked for, as a shared front end would."""
        context = self._context_for(*network.ORIGINS)

        def choose(connection, name, _context):
            if name:
                connection.context = self.context_for(name.lower().removesuffix("."))

        context.sni_callback = choose
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)
