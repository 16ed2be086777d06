"""The sealed network of a benchmark, with its origin and its load generators."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.lab import network, wire
from tests.lab.dns_server import DnsServer
from tests.lab.guard import BIN
from tests.lab.servers import Pki

NATIVE = Path(__file__).parent / "native"

HOST = "origin.test"
DECRYPTED_HOST = "decrypted.test"
LIMITED_HOST = "limited.test"
REFUSED_HOST = "refused.test"
_HOSTS = (HOST, DECRYPTED_HOST, LIMITED_HOST, REFUSED_HOST)
# The one name that is not in the hosts file.
RESOLVED_HOST = "resolved.test"
# native/origin.c says what each port speaks.
HTTP, TLS, OPAQUE, ECHO = 80, 443, 8443, 9443
PORTS = (HTTP, TLS, OPAQUE, ECHO)
# nghttpd's port, and one for a row that brings a server of its own.
HTTP2, SPARE = 7443, 7444
GIB = 1024**3
ANSWER_SIZE = 1024


class CannotRun(Exception):
    """The message says what to do about it."""


@dataclass(frozen=True)
class Route:
    """How the load reaches the origin."""

    # The proxy's port on loopback, or None for no proxy.
    port: int | None = None
    # The only root that a client trusts for DECRYPTED_HOST, so that a proxy that did not decrypt would fail.
    ca: Path | None = None
    pid: int | None = None
    # For a proxy that decrypts on a port of its own.
    decrypting_port: int | None = None
    # For a proxy that serves plain HTTP on a port of its own.
    plain_port: int | None = None


@dataclass(frozen=True)
class Build:
    """The guard that is measured."""

    program: Path = BIN / "egressguard"
    # For the rows that compare proxies. Squid gets as many.
    workers: int = 1


@dataclass
class Outcome:
    done: int
    failed: int
    seconds: float
    bytes: int = 0
    median_us: float = 0
    slowest_percent_us: float = 0
    longest_us: float = 0


def need(program: str, package: str) -> str:
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not path:
        raise CannotRun(f"{program} is missing. On Debian: apt-get install {package}")
    return path


def listens(address: int | tuple[str, int]) -> bool:
    with suppress(OSError), wire.connect(address):
        return True
    return False


def seal() -> None:
    """Enter the lab's network, set up so that no run is limited by ports or by descriptors."""
    try:
        network.seal()
    except network.Unavailable as error:
        raise CannotRun(str(error)) from None
    for side in (nullcontext(), network.world()):
        with side:
            # Both settings belong to the namespace. Without TIME_WAIT, no run inherits another's ports.
            Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
            Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("30000 65000")
    # This is the lab's copy. Every proxy reads it, so none waits for a DNS server.
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"{network.PUBLIC} {' '.join(_HOSTS)}\n")
    # Unwind, so that the proxies are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 32_768), hard))


class Job:
    """A load generator at work."""

    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ready(self) -> int:
        """Wait until the job is under way. Returns how much it has done by then."""
        return int(self._process.stdout.readline().split()[1])

    def finish(self) -> Outcome:
        output, _ = self._process.communicate()
        if self._process.returncode:
            raise CannotRun(f"{self._process.args[0]} exited with {self._process.returncode}: {output}")
        return Outcome(**json.loads(output.splitlines()[-1]))


class Stage:
    def __init__(self, folder: Path, build: Build) -> None:
        self.folder = folder
        self.build = build
        self.pki = Pki(folder)
        self.dns = DnsServer()
        for program in ("load", "origin"):
            self._compile(program)
        for host in (*_HOSTS, RESOLVED_HOST):
            (folder / f"{host}.hello").write_bytes(wire.real_hello(host))

    def _compile(self, program: str) -> None:
        command = [need("gcc", "gcc libssl-dev"), "-O2", "-Wall", "-pthread", NATIVE / f"{program}.c"]
        if subprocess.run([*command, "-o", self.folder / program, "-lssl", "-lcrypto"]).returncode:
            raise CannotRun(f"{program}.c did not compile. On Debian: apt-get install gcc libssl-dev")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @contextmanager
    def origin(self) -> Iterator[None]:
        identity = self.folder / "origin.pem"
        self.pki.ca.issue_cert(*_HOSTS).private_key_and_cert_chain_pem.write_to_path(identity)
        command = [self.folder / "origin", network.PUBLIC, identity]
        files = self.new_folder()
        for name, size in (("small", ANSWER_SIZE), ("large", GIB)):
            with (files / name).open("wb") as file:
                file.truncate(size)
        nghttpd = [need("nghttpd", "nghttp2-server"), "-d", files, str(HTTP2), identity, identity]
        with network.world():
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            http2 = subprocess.Popen(nghttpd)
        with process, http2:
            try:
                if not process.stdout.readline():
                    raise CannotRun("the origin did not start")
                wire.wait_for(lambda: listens((network.PUBLIC, HTTP2)), 20, "nghttpd to start")
                yield
            finally:
                http2.kill()

    def received(self) -> int:
        """The body bytes that have reached the origin so far."""
        with wire.connect((network.PUBLIC, HTTP)) as sock:
            return int(wire.ask(sock, "GET", "/received", HOST).headers["X-Received"])

    def start(self, job: str, route: Route, port: int, host: str = HOST, **settings: object) -> Job:
        """native/load.c lists the jobs and their settings."""
        own_port = route.plain_port if port == HTTP else host == DECRYPTED_HOST and route.decrypting_port
        defaults = {
            "address": "127.0.0.1" if route.port else network.PUBLIC,
            "via": own_port or route.port or port,
            "direct": int(not route.port),
            "host": host,
            "port": port,
            "hello": self.folder / f"{host}.hello",
            "ca": route.ca if route.ca and host == DECRYPTED_HOST else self.pki.file,
            "login": "",
            "clients": 1,
            "seconds": 120,
            "size": 0,
            "interval": 0,
            "lead_in": 0,
        }
        words = [f"{name}={value}" for name, value in (defaults | settings).items()]
        return Job([str(self.folder / "load"), job, *words])

    def run(self, job: str, route: Route, port: int, host: str = HOST, **settings: object) -> Outcome:
        return self.start(job, route, port, host, **settings).finish()

    def h2load(self, route: Route, *, clients: int, streams: int, seconds: float, lead_in: float) -> Outcome:
        """h2load knows no proxy, so the `forward` job opens its tunnels."""
        port = network.free_port()
        tunnels = self.start("forward", route, HTTP2, DECRYPTED_HOST, clients=clients, listen=port)
        tunnels.ready()
        command = [need("h2load", "nghttp2-client"), f"-c{clients}", f"-m{streams}"]
        command += [f"--duration={seconds * 1000:.0f}ms", f"--warm-up-time={lead_in * 1000:.0f}ms"]
        command += [f"--connect-to=127.0.0.1:{port}", f"https://{DECRYPTED_HOST}:{HTTP2}/small"]
        said = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60).stdout
        counts = re.search(r"(?s)protocol: h2\n.* (\d+) succeeded, (\d+) failed", said)
        done, failed = map(int, counts.groups()) if counts else (0, 1)
        return Outcome(done, failed + tunnels.finish().failed, seconds)


@contextmanager
def open_stage(build: Build | None = None) -> Iterator[Stage]:
    seal()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(Path(folder), build or Build())
        with closing(stage.dns), stage.origin():
            yield stage
