"""The guard inside mitmdump, mitmweb or mitmproxy.

mitmproxy carries on when a hook raises, and any addon can undo what a hook did. So no hook enforces anything.
`install` replaces three pieces of mitmproxy, for the life of the process:

- the handling of a client, which now gives the socket to the same `Connection` that `serve` uses;
- the replay of a flow, which now goes through the gate;
- its own dial, which now fails.

mitmproxy still listens, runs the other addons and shows the flows.
"""

import logging
import os
import socket
import sys
import time
from functools import partial
from typing import Any, NoReturn

from mitmproxy import ctx, exceptions
from mitmproxy.addonmanager import Loader
from mitmproxy.addons import clientplayback
from mitmproxy.connection import ConnectionState
from mitmproxy.proxy import events, mode_servers, mode_specs, server, server_hooks

from egressguard.config.settings import StartError
from egressguard.config.sockets import BACKLOG
from egressguard.core.net.quota import Quota
from egressguard.core.policy.hosts import Endpoint, socket_address
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.proxy.connection import Connection
from egressguard.mitm import options
from egressguard.mitm.flows import HookedFlow, publish
from egressguard.mitm.replay import Replay
from egressguard.serve.control import describe
from egressguard.serve.guard import Guard
from egressguard.serve.listener import caller_at
from egressguard.serve.local_user import OwnUserCheck
from egressguard.serve.notices import notices

logger = logging.getLogger(__name__)

LISTENER_NAME = "mitmdump"
# Their work is the guard's now. Without `tlsconfig`, mitmproxy also makes no CA of its own.
_REPLACED_ADDONS = ("tlsconfig", "dnsresolver", "upstreamauth")
_HELD_BODIES = 128 * 1024 * 1024


def install() -> None:
    """Put the guard into the running mitmproxy. Exits if it cannot enforce.

    It joins the chain directly, because a script's own addons go when the script is edited or deleted.
    """
    addons: Any = ctx.master.addons
    if addons.get(GuardAddon.name):
        return
    addon = GuardAddon()
    addons.add(addon)
    for name in _REPLACED_ADDONS:
        if replaced := addons.get(name):
            addons.remove(replaced)
    addon.prepare()
    _replace(
        mode_servers.ProxyConnectionHandler, "handle_client", lambda handler: addon.handle_client(handler)
    )
    _replace(clientplayback, "ReplayHandler", lambda flow, _options: addon.replay(flow))
    _replace(server.ConnectionHandler, "open_connection", _refuse_to_dial)


def _replace(owner: object, name: str, replacement: object) -> None:
    if not hasattr(owner, name):
        _exit(f"this mitmproxy has no {name}, so the guard cannot enforce. Install mitmproxy 12.3.2.", 2)
    setattr(owner, name, replacement)


async def _refuse_to_dial(handler: Any, command: Any) -> None:
    await handler.server_event(events.OpenConnectionCompleted(command, "only egressguard's gate dials"))


def _exit(message: str, status: int) -> NoReturn:
    """mitmproxy's own shutdown would open its listener first."""
    print(f"egressguard: {message}", file=sys.stderr, flush=True)
    os._exit(status)


class GuardAddon:
    name = "egressguard"

    def __init__(self) -> None:
        self._guard: Guard | None = None
        self._started = False
        self._held = Quota(_HELD_BODIES)

    def load(self, loader: Loader) -> None:
        options.declare(loader)

    def prepare(self) -> None:
        if found := options.objections(ctx.options):
            _exit("; ".join(found) + ".", 2)
        try:
            self._guard = Guard(options.settings(ctx.options))
        except (BadValue, PolicyError) as error:
            _exit(options.with_option_names(str(error)), 2)
        except StartError as error:
            _exit(options.with_option_names(str(error)), 1)
        if self._proxyserver.is_running:
            self.running()

    @property
    def _proxyserver(self) -> Any:
        addons: Any = ctx.master.addons
        return addons.get("proxyserver")

    def configure(self, updated: set[str]) -> None:
        if not self._guard:
            return
        found = options.objections(ctx.options)
        if not found and options.settings(ctx.options) != self._guard.settings:
            found.append("the guard's options and its upstream proxy are read only at start")
        if found:
            raise exceptions.OptionsError("; ".join(found))

    def running(self) -> None:
        if self._started or not (guard := self._guard):
            return
        guard.start(self._listeners())
        self._started = True
        # mitmproxy's queue of 100 overflows in one client's burst, and others then wait seconds to get in.
        for instance in self._proxyserver.servers:
            for listening in (each for opened in instance._servers for each in opened.sockets):
                with listening.dup() as sock:
                    sock.listen(BACKLOG)
        logger.info("egressguard: policy %s: %s", guard.policy_file.path, describe(guard.gate.policy))
        for notice in notices(guard, [LISTENER_NAME]):
            logger.warning("egressguard: %s", notice)

    def _listeners(self) -> list[Endpoint]:
        """The addresses that no entry can allow. mitmweb's is one, since its page can switch addons off."""
        own = [(socket_address(host), port) for host, port, *_ in self._proxyserver.listen_addrs()]
        if "web_port" in ctx.options:
            own.append((socket_address("::"), ctx.options.web_port))
        return own

    def _running_guard(self) -> Guard:
        if not self._guard:
            raise RuntimeError("the guard has stopped")
        # A client can arrive before `running`, and listeners can be added later.
        self.running()
        self._guard.traffic.listening_on(self._listeners())
        return self._guard

    async def handle_client(self, handler: Any) -> None:
        client, streams = handler.client, handler.transports.pop(handler.client)
        try:
            guard = self._running_guard()
            sock: socket.socket = streams.writer.get_extra_info("socket").dup()
            early = bytes(streams.reader._buffer)
        finally:
            streams.writer.transport.abort()

        def closed() -> None:
            client.state, client.timestamp_end = ConnectionState.CLOSED, time.time()
            publish(server_hooks.ClientDisconnectedHook(client))

        try:
            sock.setblocking(False)
            # Read before the hook, in which an addon could rewrite the caller's address.
            caller = caller_at(LISTENER_NAME, client.peername)
            if not client.proxy_mode.listen_host(ctx.options.listen_host):
                # The operator chose no address, so mitmproxy listens on all of them.
                caller.may_use_credentials = OwnUserCheck(client.peername, client.sockname)
            original = None
            if isinstance(client.proxy_mode, mode_specs.TransparentMode):
                original = (socket_address(client.sockname[0]), client.sockname[1])
            await ctx.master.addons.handle_lifecycle(server_hooks.ClientConnectedHook(client))
            if client.error:
                sock.close()
                closed()
                return
            flows = partial(HookedFlow, self._held, guard.traffic.resources, client)
            connection = Connection(guard.context, caller, flows, closed)
            connection.start(sock, early, original)
        except BaseException:
            sock.close()
            raise

    def replay(self, flow: Any) -> Replay:
        caller = caller_at(LISTENER_NAME, flow.client_conn.peername)
        return Replay(self._running_guard().traffic, caller, self._held, flow)

    def done(self) -> None:
        if self._guard:
            self._guard.stop()
            self._guard = None
