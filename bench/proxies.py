"""Starting each proxy with the same allowlist and its log on."""

import os
import re
import resource
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.stage import DECRYPTED_HOST, ECHO, HOST, OPAQUE, PORTS, CannotRun, Route, Stage, need
from tests.lab import network, wire
from tests.lab.guard import BIN, Guard, clean_environment

NO_PROXY, GUARD, SQUID, TINYPROXY, MITMDUMP = "no proxy", "egressguard", "Squid", "tinyproxy", "mitmdump"
SMALL_POLICY = 10


@dataclass(frozen=True)
class Proxy:
    name: str
    start: Callable[[Stage], AbstractContextManager[Route]]
    refuses: bool = True
    decrypts: bool = False


def filler(count: int, series: int = 0) -> list[str]:
    """Names that the load never asks for."""
    return [f"host{number}.team{number % 997}.s{series}.test" for number in range(count)]


ALLOWLIST = [*filler(SMALL_POLICY - 2), DECRYPTED_HOST, HOST]


def policy(entries: int = SMALL_POLICY, series: int = 0) -> str:
    """Every other `series` shares only the two hosts that the load uses, which come last."""
    lines = [
        *filler(entries - 2, series),
        f"{{host: {DECRYPTED_HOST}, methods: [GET, POST]}}",
        f"{{host: {HOST}, ports: {list(PORTS)}}}",
    ]
    return "allow:\n" + "".join(f"  - {line}\n" for line in lines)


@contextmanager
def running_guard(stage: Stage, text: str, carrier: str = "serve", **flags: object) -> Iterator[Guard]:
    # Compressing a rotated log would take a core from whichever proxy came next.
    guard = Guard(stage, stage.new_folder(), text, carrier, log_rotate="1GB", **flags)
    try:
        yield guard.start()
    finally:
        guard.stop()


def route_of(guard: Guard) -> Route:
    return Route(guard.port, guard.bundle.with_name("ca.pem"), guard.process.pid)


@contextmanager
def egressguard(stage: Stage, entries: int = SMALL_POLICY) -> Iterator[Route]:
    with running_guard(stage, policy(entries)) as guard:
        yield route_of(guard)


@contextmanager
def _listening(name: str, command: Sequence[object], port: int, folder: Path, **env: object) -> Iterator[int]:
    output = folder / "output.txt"

    def listens() -> bool:
        if process.poll() is not None:
            raise CannotRun(f"{name} exited with {process.returncode}:\n{output.read_text()[-2000:]}")
        with suppress(OSError), wire.connect(port):
            return True
        return False

    with output.open("wb") as file:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=clean_environment(folder, **env),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            # Not a session: Linux may share the cores out by session, which would favour this proxy.
            process_group=0,
        )
    try:
        try:
            wire.wait_for(listens, 60)
        except AssertionError:
            raise CannotRun(f"{name} does not listen on 127.0.0.1:{port}") from None
        yield process.pid
    finally:
        # Asked first, because a killed Squid leaves its shared memory behind.
        for request in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(3)


@contextmanager
def squid(stage: Stage) -> Iterator[Route]:
    folder, port = stage.new_folder(), network.free_port()
    settings = [
        f"http_port 127.0.0.1:{port}",
        # -n: no reverse look-up for an address.
        f"acl listed dstdomain -n {' '.join(ALLOWLIST)}",
        f"acl listed_ports port {' '.join(map(str, PORTS))}",
        "http_access allow listed listed_ports",
        "http_access deny all",
        "cache deny all",
        "cache_mem 0",
        f"access_log daemon:{folder}/access.log squid",
        f"cache_log {folder}/cache.log",
        f"max_filedescriptors {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}",
        "pid_filename none",
        "pinger_enable off",
        "visible_hostname bench.test",
        "shutdown_lifetime 0 seconds",
    ]
    (folder / "squid.conf").write_text("\n".join([*settings, ""]))
    # As root, Squid would switch to an account that a user namespace may not have.
    not_root = [need("unshare", "util-linux"), "--map-user=65534", "--map-group=65534"]
    command = [*not_root, need("squid", "squid"), "-N", "-n", f"bench{os.getpid()}x{port}"]
    with _listening(SQUID, [*command, "-f", folder / "squid.conf"], port, folder) as pid:
        yield Route(port, pid=pid)


@contextmanager
def tinyproxy(stage: Stage) -> Iterator[Route]:
    folder, port = stage.new_folder(), network.free_port()
    # It syncs its log after every line, which the others do not. In memory, that costs it nothing.
    logs = TemporaryDirectory(prefix="bench-", dir="/dev/shm")
    (folder / "filter").write_text("".join(f"^{re.escape(name)}$\n" for name in ALLOWLIST))
    settings = [
        f"Port {port}",
        "Listen 127.0.0.1",
        "MaxClients 16384",
        "Timeout 600",
        f'LogFile "{logs.name}/access.log"',
        "LogLevel Connect",
        f'Filter "{folder}/filter"',
        "FilterDefaultDeny Yes",
        *(f"ConnectPort {each}" for each in PORTS),
    ]
    (folder / "tinyproxy.conf").write_text("\n".join([*settings, ""]))
    command = [need("tinyproxy", "tinyproxy-bin"), "-d", "-c", folder / "tinyproxy.conf"]
    with logs, _listening(TINYPROXY, command, port, folder) as pid:
        yield Route(port, pid=pid)


@contextmanager
def mitmdump(stage: Stage) -> Iterator[Route]:
    folder, port = stage.new_folder(), network.free_port()
    options = {
        "confdir": folder,
        "ignore_hosts": f":({OPAQUE}|{ECHO})$",
        # Above the size of the small answers, which it passes on faster whole.
        "stream_large_bodies": "64k",
        "ssl_verify_upstream_trusted_ca": stage.pki.file,
    }
    command = [BIN / "mitmdump", "--listen-host", "127.0.0.1", "-p", port]
    command += [f"--set={name}={value}" for name, value in options.items()]
    with _listening(MITMDUMP, command, port, folder) as pid:
        yield Route(port, folder / "mitmproxy-ca-cert.pem", pid)


def other(name: str, port: int, command: str) -> Proxy:
    """A proxy that the user's shell command starts, inside the sealed network."""

    @contextmanager
    def start(stage: Stage) -> Iterator[Route]:
        folder = stage.new_folder()
        allowlist = folder / "allowlist.txt"
        allowlist.write_text("\n".join([*ALLOWLIST, ""]))
        shell = ["sh", "-c", command]
        with _listening(name, shell, port, folder, PORT=port, ALLOWLIST=allowlist) as pid:
            yield Route(port, pid=pid)

    return Proxy(name, start)


BUILT_IN = [
    Proxy(NO_PROXY, lambda _: nullcontext(Route()), refuses=False, decrypts=True),
    Proxy(GUARD, egressguard, decrypts=True),
    Proxy(SQUID, squid),
    Proxy(TINYPROXY, tinyproxy),
    Proxy(MITMDUMP, mitmdump, refuses=False, decrypts=True),
]
PROGRAMS = {SQUID: ("squid", "squid"), TINYPROXY: ("tinyproxy", "tinyproxy-bin")}
