"""The sealed network of a benchmark, with its origin and its load generators."""

import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from tests.lab import network, wire
from tests.lab.servers import Pki

NATIVE = Path(__file__).parent / "native"

HOST = "origin.test"
DECRYPTED_HOST = "decrypted.test"
LIMITED_HOST = "limited.test"
REFUSED_HOST = "refused.test"
_HOSTS = (HOST, DECRYPTED_HOST, LIMITED_HOST, REFUSED_HOST)
# native/origin.c says what each port speaks.
HTTP, TLS, OPAQUE, ECHO = 80, 443, 8443, 9443
PORTS = (HTTP, TLS, OPAQUE, ECHO)

_WRK_SCRIPT = """
wrk.path = "%s"
wrk.headers["Host"] = "%s"
function done(run)
  local e = run.errors
  io.write(string.format('{"done": %%d, "failed": %%d, "seconds": %%f}\\n', run.requests - e.status,
    e.connect + e.read + e.write + e.status + e.timeout, run.duration / 1e6))
end
"""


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


@dataclass
class Outcome:
    done: int
    failed: int
    seconds: float
    bytes: int = 0
    median_us: float = 0
    longest_us: float = 0


def need(program: str, package: str) -> str:
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not path:
        raise CannotRun(f"{program} is missing. On Debian: apt-get install {package}")
    return path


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
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pki = Pki(folder)
        for program in ("load", "origin"):
            self._compile(program)
        for host in _HOSTS:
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
        with network.world():
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with process:
            if not process.stdout.readline():
                raise CannotRun("the origin did not start")
            yield

    def received(self) -> int:
        """The body bytes that have reached the origin so far."""
        with wire.connect((network.PUBLIC, HTTP)) as sock:
            return int(wire.ask(sock, "GET", "/received", HOST).headers["X-Received"])

    def start(self, job: str, route: Route, port: int, host: str = HOST, **settings: object) -> Job:
        """native/load.c lists the jobs and their settings."""
        defaults = {
            "address": "127.0.0.1" if route.port else network.PUBLIC,
            "via": route.port or port,
            "direct": int(not route.port),
            "host": host,
            "port": port,
            "hello": self.folder / f"{host}.hello",
            "ca": route.ca if route.ca and host == DECRYPTED_HOST else self.pki.file,
            "login": "",
            "clients": 1,
            "seconds": 120,
            "size": 0,
        }
        words = [f"{name}={value}" for name, value in (defaults | settings).items()]
        return Job([str(self.folder / "load"), job, *words])

    def run(self, job: str, route: Route, port: int, host: str = HOST, **settings: object) -> Outcome:
        return self.start(job, route, port, host, **settings).finish()

    def wrk(self, route: Route, *, clients: int, size: int, seconds: float) -> Outcome:
        script = self.folder / "wrk.lua"
        script.write_text(_WRK_SCRIPT % (f"{f'http://{HOST}' if route.port else ''}/bytes/{size}", HOST))
        url = f"http://127.0.0.1:{route.port}" if route.port else f"http://{network.PUBLIC}"
        options = ["-t1", f"-c{clients}", f"-d{max(1, round(seconds))}s", "-s", str(script)]
        return Job([need("wrk", "wrk"), *options, url]).finish()


@contextmanager
def open_stage() -> Iterator[Stage]:
    seal()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(Path(folder))
        with stage.origin():
            yield stage
