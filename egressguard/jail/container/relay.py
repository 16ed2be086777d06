"""The relay's container, from the outside. guest/sidecar.py is its program."""

import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import egressguard.guest
from egressguard.guest.relay.capture import FALLBACK_NOTICE
from egressguard.guest.relay.links import Relay
from egressguard.guest.relay.text import RESOLVER
from egressguard.guest.sidecar import CONTROL
from egressguard.jail import PROXY, SOCKET, JailError
from egressguard.jail.container import CODE
from egressguard.jail.container.docker import CONFINED, NO_PROXIES, Docker, bind, capabilities
from egressguard.jail.container.folder import RunFolder
from egressguard.jail.network import Network, listen_outside
from egressguard.jail.streams import say

_START_SECONDS = 60
_FLAGS = (
    # This is the enforcement: the network is loopback and nothing else.
    "--network=none",
    *("--hostname=sandbox", "--add-host=sandbox:127.0.0.1", "--sysctl=net.ipv4.ip_unprivileged_port_start=0"),
    # The relay answers every name, so a search domain would always win.
    *(f"--dns={RESOLVER}", "--dns-search=."),
    # Docker gives capabilities to root alone. The relay keeps only KILL once it reads from the command.
    *("--user=0:0", *capabilities("NET_ADMIN", "SETUID", "SETGID", "KILL")),
    # If the engine added its own init, the relay would not be process 1.
    *("--init=false", "--read-only", "--memory=512m", *CONFINED, *NO_PROXIES),
)


def python(image: str, module: str, *arguments: object) -> list[str]:
    """The last arguments of `docker run`, which call a module's `main`. Nothing comes from the workspace."""
    start = f"import sys; sys.path.insert(0, {CODE!r}); from egressguard.guest.{module} import main"
    return ["--entrypoint=python3", "--", image, "-ISc", f"{start}; main(*{arguments!r})"]


def copy_code(target: Path) -> None:
    """A copy, since the container's user may be unable to read the installed files."""
    source = Path(egressguard.guest.__file__).parent
    for path in source.rglob("*.py"):
        copy = target / "egressguard/guest" / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    for path in (target, *target.rglob("*")):
        path.chmod(0o755)


class RelayContainer:
    """Making one starts it. Raises JailError or OSError."""

    def __init__(
        self, docker: Docker, folder: RunFolder, image: str, network: Network, guard: Path, cleanup: ExitStack
    ) -> None:
        self._docker, self._folder, self._image = docker, folder, image
        self._cleanup = cleanup
        self._user = ""
        self._published = [self._publish(outside) for outside, _ in network.published]
        self._door = self._listen("control.sock", socket.SOCK_SEQPACKET)
        # The relay connects before it knows which user to become. Nobody else can enter the folder.
        (folder.path / "control.sock").chmod(0o666)
        copy_code(folder.path / "code")
        self.code = bind(folder.path / "code", CODE)
        inner = [inside for _, inside in network.published]
        docker(
            *("run", "--detach", f"--name={folder.relay}", *_FLAGS, self.code),
            *(bind(guard, SOCKET), bind(folder.path / "control.sock", CONTROL)),
            *python(image, "sidecar", PROXY[1], str(network.stand_ins or ""), list(network.forwarded), inner),
        )

    def _listen(self, name: str, kind: int) -> socket.socket:
        listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, kind))
        listener.bind(self._folder.socket_path(name))
        listener.listen(socket.SOMAXCONN)
        return listener

    def _publish(self, port: int) -> socket.socket:
        """Only a listening Unix socket enters the container. Unlike a TCP socket, it can never dial."""
        outside, name = listen_outside(port), f"{port}.sock"
        carrier = Relay(self._folder.socket_path(name))
        carrier.serve(outside, carrier.pass_on)
        threading.Thread(target=carrier.run, daemon=True).start()
        return self._listen(name, socket.SOCK_STREAM)

    def wait_until_ready(self) -> str:
        """Returns the UID:GID that the user of `run` has inside a container."""
        if self._user:
            return self._user
        self._door.settimeout(_START_SECONDS)
        with suppress(OSError, ValueError):
            self._control = self._cleanup.enter_context(self._door.accept()[0])
            socket.send_fds(self._control, [b"."], [each.fileno() for each in self._published])
            uid, gid, has_nftables = map(int, self._control.recv(64).split())
            if not has_nftables:
                say(FALLBACK_NOTICE)
            self._user = f"{uid}:{gid}"
            return self._user
        raise JailError(
            f"the relay did not start: {self._docker.last_words(self._folder.relay)}\n"
            f"It runs in {self._image}, which needs Python 3.9 or later. Name another with --relay-image."
        )

    def stop(self) -> None:
        """The relay exits, and the kernel then kills the command's processes."""
        self._control.close()

    def signal(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(bytes([number]))
