"""The arguments of `relay`, and its three forms: a server, a server around a command, and ssh's helper."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import IPv4Network, ip_address

from egressguard.guest.relay.capture import FALLBACK_NOTICE, capture
from egressguard.guest.relay.first_request import ProxyLink
from egressguard.guest.relay.links import PIECE, Relay
from egressguard.guest.relay.login import TokenFile
from egressguard.guest.relay.loop import listen_on
from egressguard.guest.relay.names import DEFAULT_RANGE, StandIns, name_servers, read_range
from egressguard.guest.relay.proxy import (
    DEFAULT_LISTEN,
    DEFAULT_SOCKET,
    PROXY_VARIABLES,
    Head,
    Proxy,
    host_and_port,
)
from egressguard.guest.relay.publish import listen_at, publish
from egressguard.guest.relay.redirect import redirect
from egressguard.guest.relay.text import escaped, explain, joined

_DESCRIPTION = "Pass a loopback port to the guard, or pass ssh through the proxy."
_SO_NETNS_COOKIE = 71
_CAPABILITY_VERSION = 0x20080522
_CANARY_SECONDS = 2


def _say(message: str, status: int = 1) -> int:
    with suppress(OSError):
        print(f"egressguard relay: {message}", file=sys.stderr, flush=True)
    return status


def pass_stdio(proxy: Proxy, target: str) -> int:
    """Join standard input and output to a tunnel, until the far end closes."""

    def upload() -> None:
        with suppress(OSError):
            while data := os.read(0, PIECE):
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    try:
        sock = proxy.send("CONNECT", target, target, timeout=60)
        head = Head(sock)
        if head.status // 100 != 2:
            return _say(f"the proxy did not open {target}: {head}")
        sock.settimeout(None)
        threading.Thread(target=upload, daemon=True).start()
        while rest := memoryview(sock.recv(PIECE)):
            while rest:
                rest = rest[os.write(1, rest) :]
    except BrokenPipeError:
        pass
    except OSError as error:
        return _say(f"{target} through the proxy at {proxy}: {explain(error)}")
    return 0


def _this_sandbox() -> str:
    """Names this network namespace, which may outlive the relay."""
    with open("/proc/sys/kernel/random/boot_id") as boot, socket.socket() as sock:
        # The kernel reuses inode numbers, and has had cookies only since 5.14.
        mark = str(os.stat("/proc/self/ns/net").st_ino)
        with suppress(OSError):
            mark = sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8).hex()
        return f"{boot.read().strip()} {mark}"


def _start_capture(relay: Relay, port: int, options: argparse.Namespace) -> None:
    """Sends the sandbox's direct connections and look-ups to the relay. Raises ValueError or OSError."""
    with open("/proc/net/route") as routes:
        if outward := {line.split()[0] for line in list(routes)[1:]} - {"lo"}:
            raise ValueError(
                f"--capture would take over the network of {escaped(min(outward))}. "
                "Run it in a sandbox that has only loopback."
            )
    stand_ins, servers = StandIns(options.capture_range or DEFAULT_RANGE), name_servers()
    if not servers:
        raise ValueError("--capture needs an IPv4 `nameserver` in /etc/resolv.conf. Any address will do.")
    try:
        if options.capture_state:
            stand_ins.keep_in(options.capture_state, _this_sandbox())
    except OSError as error:
        raise ValueError(f"cannot use {escaped(options.capture_state)}: {explain(error)}") from None
    try:
        with ExitStack() as sockets:
            nftables = redirect(port, servers, sockets)
    except OSError as error:
        raise ValueError(
            f"cannot capture ({explain(error)}). It needs loopback up, and root or the capability NET_ADMIN."
        ) from None
    if not nftables:
        _say(FALLBACK_NOTICE)
    if not options.token_file and any(map(os.environ.get, PROXY_VARIABLES)):
        proxy = Proxy()
        relay.login = lambda: proxy.login
    capture(relay, port, stand_ins, servers, nftables)


def _drop_capabilities() -> None:
    """Gives up every capability. This must happen before the first byte from the sandbox is read."""
    # Small builds of Python lack it, and nothing else here needs it.
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    if libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)):
        raise ValueError(f"cannot give up capabilities: {os.strerror(ctypes.get_errno())}")


def _become(command: Sequence[str]) -> None:
    """Replaces this process with the command, which keeps its id and signals.

    Returns only in a child, which becomes the relay.
    """
    if os.fork():
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvp(command[0], list(command))
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            os._exit(_say(f"cannot run {escaped(command[0])}: {explain(error)}", status))


def _end_with(parent: int) -> None:
    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(0)

    # Ctrl-C is for the command, and whoever reads its output must not wait for us.
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    threading.Thread(target=follow, daemon=True).start()


def _require_closed_network(canary: tuple[str, int]) -> None:
    """Raises ValueError if the canary answers, since the sandbox could then go round the guard."""
    with suppress(OSError), socket.create_connection(canary, _CANARY_SECONDS):
        raise ValueError(
            f"the network is not closed: {joined(*canary)} can be reached without the guard. "
            "In Kubernetes, check that the NetworkPolicy exists and that the network plugin enforces it."
        )


def _serve(listen: tuple[str, int], options: argparse.Namespace) -> None:
    for canary in options.canary:
        _require_closed_network(canary)
    relay = Relay((options.guard or options.socket) if options.vsock is None else options.vsock)
    if options.token_file is not None:
        relay.login, relay.replaces_logins = TokenFile(options.token_file).login, True
    for path, port in options.publish:
        try:
            publish(relay, listen_at(path), port)
        except OSError as error:
            raise ValueError(f"cannot listen on {escaped(path)}: {explain(error)}") from None
    if options.capture:
        _start_capture(relay, listen[1], options)
    else:
        relay.serve(listen_on(*listen), partial(ProxyLink, relay) if options.token_file else relay.pass_on)
    first = os.getpid()
    if options.command:
        _become(options.command)
    # Drop them before another thread starts, because each thread has capabilities of its own.
    if options.capture:
        _drop_capabilities()
    if options.command:
        _end_with(first)
    relay.run()


def _vsock_port(text: str) -> int:
    if not hasattr(socket, "AF_VSOCK"):
        raise argparse.ArgumentTypeError("this Python was built without vsock")
    if not (text.isdecimal() and int(text) < 2**32 - 1):
        raise argparse.ArgumentTypeError(f"'{escaped(text)}' is not a port")
    return int(text)


def _address_and_port(text: str) -> tuple[str, int]:
    """Accepts only an IP address.

    A sandbox has no resolver, and a look-up would hold up every other connection.
    """
    host, port = host_and_port(text)
    try:
        return str(ip_address(host)), port
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{escaped(host)}' is not an IP address") from None


def _socket_and_port(text: str) -> tuple[str, int]:
    path, _, port = text.rpartition(":")
    if not (path and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"'{escaped(text)}' is not a socket's path, a colon and a port")
    return path, int(port)


def _range(text: str) -> IPv4Network:
    try:
        return read_range(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _read_options(arguments: list[str], name: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        name,
        usage="%(prog)s [OPTIONS] [-- CMD [ARG]...]",
        description=_DESCRIPTION,
        epilog="CMD starts once the relay listens, and the relay ends when CMD does.",
        allow_abbrev=False,
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--socket", metavar="PATH", default=DEFAULT_SOCKET, help="the guard's socket (%(default)s)")
    add("--vsock", metavar="PORT", type=_vsock_port, help="a vsock port of this microVM's host")
    add("--guard", metavar="IP:PORT", type=_address_and_port, help="the guard's TCP port")
    add("--stdio", metavar="HOST:PORT", type=host_and_port, help="be ssh's ProxyCommand, through HTTPS_PROXY")
    add("--export", metavar="FILE", help="write this command as one file, for Python 3.9 or later")
    add = parser.add_argument
    add("--listen", metavar="HOST:PORT", type=host_and_port, help=f"({DEFAULT_LISTEN})")
    add("--token-file", metavar="FILE", help="send the token in this file, read again for each connection")
    add("--capture", action="store_true", help="also carry programs that use no proxy; needs NET_ADMIN")
    add("--capture-range", metavar="RANGE", type=_range, help=f"the stand-in addresses ({DEFAULT_RANGE})")
    add("--capture-state", metavar="FILE", help="keep the stand-in addresses here, for a relay that restarts")
    for flag, value, read, text in (
        ("--publish", "SOCKET:PORT", _socket_and_port, "pass this Unix socket to a port of the loopback"),
        ("--canary", "IP:PORT", _address_and_port, "do not start if this server can be reached directly"),
    ):
        add(flag, metavar=value, type=read, action="append", default=[], help=text)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    options.command = arguments[split + 1 :]
    if "--" in arguments and not options.command:
        parser.error("name a command after --")
    serving = options.listen or options.token_file or options.capture or options.command
    if (options.stdio or options.export) and (serving or options.publish or options.canary):
        parser.error("--stdio and --export take no other option and no command")
    if options.capture and options.canary:
        parser.error("--canary cannot go with --capture, where the relay itself accepts every connection")
    own_port = (options.listen or host_and_port(DEFAULT_LISTEN))[1]
    if any(port == own_port for _, port in options.publish):
        parser.error(f"--publish cannot name {own_port}, which is the relay's own port")
    if (options.capture_range or options.capture_state) and not options.capture:
        parser.error("--capture-range and --capture-state go with --capture")
    if options.capture and options.listen and options.listen[0] != "127.0.0.1":
        parser.error("with --capture, --listen must be a port of 127.0.0.1")
    return options


def main(
    export: Callable[[str, str], None], arguments: Sequence[str] | None = None, name: str | None = None
) -> int:
    """`export` carries out --export. It is passed in because guest/ imports nothing else of ours."""
    options = _read_options(list(sys.argv[1:] if arguments is None else arguments), name)
    listen = options.listen or host_and_port(DEFAULT_LISTEN)
    # As a container's first process, the relay would ignore a signal that has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        if options.stdio:
            return pass_stdio(Proxy(), joined(*options.stdio))
        if options.export:
            export("relay", options.export)
        else:
            _serve(listen, options)
    except (ValueError, ImportError) as error:
        return _say(str(error), 2)
    except OSError as error:
        action = f"write {options.export}" if options.export else f"listen on {joined(*listen)}"
        return _say(f"cannot {action}: {explain(error)}", 2)
    except KeyboardInterrupt:
        pass
    return 0
