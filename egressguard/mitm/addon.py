"""The guard inside a stock mitmdump.

mitmproxy carries on when a hook raises, so nothing here depends on a hook finishing: each one first makes
mitmproxy's own handling refuse, and never undoes that. Traffic moves only once the engine has the socket.
"""

import logging
import os
import socket
import sys
from typing import Any, NoReturn

from mitmproxy import ctx, exceptions
from mitmproxy.addonmanager import Loader
from mitmproxy.connection import Client
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import CommandGenerator, Layer, NextLayer
from mitmproxy.proxy.server_hooks import ServerConnectionHookData

from egressguard.config.settings import Endpoint, StartError
from egressguard.config.sockets import socket_address
from egressguard.mitm import options
from egressguard.mitm.engine import Engine
from egressguard.policy.problems import BadValue, PolicyError
from egressguard.proxy.doorman import Doorman, caller_at
from egressguard.server.guard import describe
from egressguard.server.notices import notices

logger = logging.getLogger(__name__)

LISTENER_NAME = "mitmdump"
# Without these, a connection that somehow got past us would stall, and mitmdump makes no CA of its own.
_UNWANTED = ("nextlayer", "tlsconfig", "dnsresolver")


def install() -> None:
    """Put the guard into the running mitmproxy, for the life of the process. Exits if it cannot enforce.

    A script's own addons are removed when the script is edited or deleted, which would leave an open proxy.
    """
    addons: Any = ctx.master.addons
    if addons.get(GuardAddon.name):
        return
    addon = GuardAddon()
    addons.register(addon)
    # After the addon that drops clients by address, and before any script.
    addons.chain.insert(addons.chain.index(addons.get("block")) + 1, addon)
    for name in _UNWANTED:
        if unwanted := addons.get(name):
            addons.remove(unwanted)
    addon.prepare()


def _exit(message: str, status: int) -> NoReturn:
    """mitmdump's own shutdown would open its listener first."""
    print(f"egressguard: {message}", file=sys.stderr, flush=True)
    os._exit(status)


class _HangUp(Layer):
    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        yield commands.CloseConnection(self.context.client)


class GuardAddon:
    name = "egressguard"

    def __init__(self) -> None:
        self._their_options = sorted(ctx.options.keys())
        self._engine: Engine | None = None
        self._doorman: Doorman | None = None

    def load(self, loader: Loader) -> None:
        options.declare(loader)

    def prepare(self) -> None:
        if found := options.objections(ctx.options, self._their_options):
            _exit("; ".join(found) + ".", 2)
        try:
            self._engine = Engine(options.read_settings(ctx.options))
        except (BadValue, PolicyError) as error:
            _exit(str(error), 2)
        if self._proxyserver.is_running:
            self.running()

    @property
    def _proxyserver(self) -> Any:
        addons: Any = ctx.master.addons
        return addons.get("proxyserver")

    def configure(self, updated: set[str]) -> None:
        if not self._engine:
            return
        found = options.objections(ctx.options, self._their_options)
        if self._doorman:
            found += [f"{name} is read only at start" for name in updated if name.startswith(options.PREFIX)]
        if found:
            raise exceptions.OptionsError("; ".join(found))

    def running(self) -> None:
        if self._doorman or not self._engine:
            return
        try:
            guard = self._engine.assemble()
        except StartError as error:
            _exit(str(error), 1)
        guard.start(self._listeners())
        self._doorman = Doorman(guard.gate)
        logger.info("egressguard: policy %s: %s", guard.policy_file.path, describe(guard.gate.policy))
        for notice in notices(guard, [LISTENER_NAME]):
            logger.warning("egressguard: %s", notice)
        if len(ctx.options.scripts) > 1:
            logger.warning("egressguard: other scripts see none of the traffic.")

    def _listeners(self) -> list[Endpoint]:
        return [(socket_address(host), port) for host, port, *_ in self._proxyserver.listen_addrs()]

    def client_connected(self, client: Client) -> None:
        blocked, client.error = client.error, client.error or "carried by egressguard"
        if blocked:
            return
        self.running()
        assert self._engine and self._doorman
        self._engine.guard.listening_on(self._listeners())
        caller = caller_at(LISTENER_NAME, client.peername)
        sock, data = self._take_socket(client)
        try:
            if self._doorman.let_in(sock, caller):
                self._engine.carry_connection(sock, caller, data)
        except Exception as error:
            self._doorman.turn_away(sock, caller, error)

    def _take_socket(self, client: Client) -> tuple[socket.socket, bytes]:
        """A duplicate of the client's socket, and what mitmproxy has read of it. It then closes its own."""
        handler = self._proxyserver.connections[client.id]
        stream = handler.transports[client]
        sock = stream.writer.get_extra_info("socket").dup()
        sock.setblocking(False)
        stream.writer.transport.abort()
        # It would tell of killing a connection that is alive and well.
        handler.log = lambda *_, **__: None
        return sock, bytes(stream.reader._buffer)

    def next_layer(self, undecided: NextLayer) -> None:
        """Reached only by a connection that `client_connected` never saw."""
        undecided.layer = _HangUp(undecided.context)

    def server_connect(self, data: ServerConnectionHookData) -> None:
        data.server.error = "only egressguard's gate dials"

    def done(self) -> None:
        if self._engine and self._doorman:
            self._engine.guard.stop()
        self._engine = self._doorman = None
