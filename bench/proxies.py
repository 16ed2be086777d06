"""Starting each proxy with the same allowlist and its log on."""

import re
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import trustme

from bench import nginx, processes
from bench.builds import RELEASE
from bench.stage import (
    DECRYPTED_HOST,
    ECHO,
    HOST,
    HTTP,
    HTTP2,
    OPAQUE,
    PORTS,
    RESOLVED_HOST,
    TLS,
    CannotRun,
    Route,
    Stage,
    listens,
    need,
)
from tests.lab import network, wire
from tests.lab.guard import BIN, Guard, clean_environment

NO_PROXY, GUARD, SQUID, TINYPROXY, MITMDUMP = "no proxy", "egressguard", "Squid", "tinyproxy", "mitmdump"
NGINX = "nginx"
RELEASED = f"release {RELEASE}"
SMALL_POLICY = 10


@dataclass(frozen=True)
class Proxy:
    name: str
    start: Callable[[Stage], AbstractContextManager[Route]]
    refuses: bool = True
    decrypts: bool = False
    speaks_http2: bool = False


def filler(count: int, series: int = 0) -> list[str]:
    """Names that the load never asks for."""
    return [f"host{number}.team{number % 997}.s{series}.test" for number in range(count)]


ALLOWLIST = [*filler(SMALL_POLICY - 3), RESOLVED_HOST, DECRYPTED_HOST, HOST]


def policy(entries: int = SMALL_POLICY, series: int = 0) -> str:
    """Every other `series` shares only the three hosts that the load uses, which come last."""
    lines = [
        *filler(entries - 3, series),
        f"{{host: {RESOLVED_HOST}, ports: [{ECHO}]}}",
        f"{{host: {DECRYPTED_HOST}, ports: [{TLS}, {HTTP2}], methods: [GET, POST]}}",
        f"{{host: {HOST}, ports: {list(PORTS)}}}",
    ]
    return "allow:\n" + "".join(f"  - {line}\n" for line in lines)


@contextmanager
def running_guard(stage: Stage, text: str, carrier: str = "serve", **flags: object) -> Iterator[Guard]:
    # Compressing a rotated log would take a core from whichever proxy came next.
    flags = {"program": stage.build.program, "log_rotate": "1GB", "log_budget": "none"} | flags
    guard = Guard(stage, stage.new_folder(), text, carrier, **flags)
    try:
        yield guard.start()
    finally:
        if guard.process and guard.process.poll() is None:
            processes.kill(guard.process.pid)
        guard.stop()


def route_of(guard: Guard) -> Route:
    return Route(guard.port, guard.bundle.with_name("ca.pem"), guard.process.pid)


@contextmanager
def egressguard(stage: Stage, **flags: object) -> Iterator[Route]:
    workers = stage.build.workers
    with running_guard(stage, policy(), workers=workers if workers > 1 else None, **flags) as guard:
        yield route_of(guard)


def release(program: Path) -> Proxy:
    return Proxy(RELEASED, partial(egressguard, program=program), decrypts=True, speaks_http2=True)


@contextmanager
def _listening(name: str, command: Sequence[object], port: int, folder: Path, **env: object) -> Iterator[int]:
    output = folder / "output.txt"

    def ready() -> bool:
        if process.poll() is not None:
            raise CannotRun(f"{name} exited with {process.returncode}:\n{output.read_text()[-2000:]}")
        return listens(port)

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
            wire.wait_for(ready, 60)
        except AssertionError:
            raise CannotRun(f"{name} does not listen on 127.0.0.1:{port}") from None
        yield process.pid
    finally:
        if process.poll() is None:
            processes.kill(process.pid)
            process.wait()


@contextmanager
def squid(stage: Stage) -> Iterator[Route]:
    folder, workers = stage.new_folder(), stage.build.workers
    program = need("squid", "squid-openssl")
    if "--with-openssl" not in subprocess.check_output([program, "-v"], text=True):
        raise CannotRun("this Squid cannot decrypt. On Debian: apt-get install squid-openssl")
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.private_key_pem.write_to_path(folder / "ca.key")
    # On a port that decrypts, Squid makes a handshake even to refuse. So the other rows get a plain port.
    port, decrypting_port = network.free_port(), network.free_port()
    # Without a queue for each, one worker accepts most of the connections.
    queues = "worker-queues" if workers > 1 else ""
    settings = [
        f"workers {workers}",
        f"http_port 127.0.0.1:{port} {queues}",
        f"http_port 127.0.0.1:{decrypting_port} {queues} ssl-bump tls-cert={folder}/ca.pem"
        f" tls-key={folder}/ca.key generate-host-certificates=on dynamic_cert_mem_cache_size=16MB",
        "sslcrtd_program /usr/lib/squid/security_file_certgen",
        "sslcrtd_children 1 startup=0",
        # After `ssl_bump peek`, Squid would not use its cache of certificates.
        "ssl_bump server-first all",
        f"tls_outgoing_options cafile={stage.pki.file} default-ca=off",
        f"dns_nameservers {network.DNS}",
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
    ]
    (folder / "squid.conf").write_text("\n".join([*settings, ""]))
    # Its workers meet in /run/squid and /dev/shm, so it gets its own, which vanish with it.
    private = "mount -t tmpfs bench /run; mkdir /run/squid; mount -t tmpfs bench /dev/shm"
    command = [need("unshare", "util-linux"), "--mount", "sh", "-ec", f'{private}; exec "$@"', "sh"]
    # As root, Squid would switch to an account that a user namespace may not have.
    command += ["unshare", "--map-user=65534", "--map-group=65534"]
    command += [program, "--foreground" if workers > 1 else "-N", "-f", folder / "squid.conf"]
    with _listening(SQUID, command, port, folder) as pid:
        log = folder / "cache.log"
        wire.wait_for(lambda: log.read_text().count("Accepting SSL") >= workers, 30, "Squid's workers")
        yield Route(port, folder / "ca.pem", pid, decrypting_port)


@contextmanager
def nginx_proxy(stage: Stage) -> Iterator[Route]:
    folder, port, plain_port = stage.new_folder(), network.free_port(), network.free_port()
    listed = """
        if ($listed != 1) { return 403; }
        if ($listed_port != 1) { return 403; }
    """
    http = f"""
        access_log {folder}/access.log combined buffer=64k flush=1s;
        resolver {network.DNS} ipv6=off;
        keepalive_requests 1000000;
        map $host $listed {{ {" ".join(f"{name} 1;" for name in ALLOWLIST)} }}
        map $request_port $listed_port {{ "" 1; {" ".join(f"{each} 1;" for each in PORTS)} }}
        upstream {HOST} {{ server {network.PUBLIC}:{HTTP}; keepalive 64; keepalive_requests 1000000; }}
        server {{
            listen 127.0.0.1:{port} reuseport backlog=4096; {listed}
            tunnel_buffer_size 256k; tunnel_read_timeout 10m;
            tunnel_pass;
        }}
        server {{
            listen 127.0.0.1:{plain_port} reuseport backlog=4096; {listed}
            location / {{ proxy_pass http://$host; proxy_http_version 1.1; proxy_buffering off; }}
        }}
    """
    with _listening(NGINX, nginx.command(folder, stage.build.workers, http), port, folder) as pid:
        yield Route(port, pid=pid, plain_port=plain_port)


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
        "ignore_hosts": f"^({HOST}|{RESOLVED_HOST}):({TLS}|{OPAQUE}|{ECHO})$",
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
    Proxy(NO_PROXY, lambda _: nullcontext(Route()), refuses=False, decrypts=True, speaks_http2=True),
    Proxy(GUARD, egressguard, decrypts=True, speaks_http2=True),
    Proxy(NGINX, nginx_proxy),
    Proxy(SQUID, squid, decrypts=True),
    Proxy(TINYPROXY, tinyproxy),
    Proxy(MITMDUMP, mitmdump, refuses=False, decrypts=True, speaks_http2=True),
]
PROGRAMS = {
    NGINX: (str(nginx.PROGRAM), "nginx"),
    SQUID: ("squid", "squid-openssl"),
    TINYPROXY: ("tinyproxy", "tinyproxy-bin"),
}
