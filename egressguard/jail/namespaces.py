"""The backend of a plain `run`: bubblewrap's namespaces, in the order in which they are set up."""

import os
import signal
import socket
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

from egressguard.config.importing import without_collection
from egressguard.guest.relay.capture import FALLBACK_NOTICE
from egressguard.jail import JailError, first
from egressguard.jail.bubblewrap import Bubblewrap, fix
from egressguard.jail.home import furnish
from egressguard.jail.mounting import carry_out
from egressguard.jail.operations import list_operations
from egressguard.jail.options import Options
from egressguard.jail.paths import homes, real
from egressguard.jail.plan import Plan
from egressguard.jail.streams import say
from egressguard.jail.terminal import terminal_streams
from egressguard.jail.trust import Trust


def _end_child(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


class Namespaces:
    """A `Backend`."""

    def __init__(self, options: Options, plan: Plan, variables: Mapping[str, str]) -> None:
        self._plan = plan
        self._network = options.network
        has_terminal = bool(terminal_streams())
        command = () if options.harness else options.command
        self._bubblewrap = Bubblewrap(plan.view, command, variables, has_terminal, self._network)
        self.streams = self._bubblewrap.streams

    def build(self, guard_socket: Path, trust: Trust, cleanup: ExitStack) -> list[int]:
        files = {**self._plan.files, **self._furnish_home(trust)}
        self._jail, self._control = self._bubblewrap.start(guard_socket, trust.folder, files)
        assert self._jail.stderr
        self._errors = self._jail.stderr
        cleanup.callback(self.kill)
        trust.write()
        # These are needed only at the end. Loading them now costs nothing, since we wait for bubblewrap.
        with without_collection():
            import_module("egressguard.jail.conclusion")
            import_module("egressguard.jail.record")
        self._stores = trust.fill_stores(self._plan.view)
        message, handles, _, _ = socket.recv_fds(self._control, 1, 4)
        if message != first.BUILT:
            said = self._errors.read().decode(errors="replace").strip()
            raise JailError(f"the jail cannot be built: {said}\n{fix(self._bubblewrap.program)}")
        self._mounts, network, *terminal = handles
        helper, self._has_nftables = self._network.start(network)
        cleanup.callback(_end_child, helper)
        if not self._has_nftables:
            say(FALLBACK_NOTICE)
        return terminal

    def _furnish_home(self, trust: Trust) -> dict[Path, bytes]:
        """Writes the home folder's files into a lasting home, or else returns them for bubblewrap to make."""
        files = self._plan.files_for_home(trust.home_files())
        if self._plan.lasting_home:
            furnish(self._plan.lasting_home, files)
            return {}
        return {real(homes()[0]) / name: content for name, content in files.items()}

    def protect(self) -> None:
        carry_out(list_operations(self._plan, self._stores), self._mounts)

    def verify(self) -> bytes:
        reader, writer = os.pipe()
        self._ask(first.VERIFY, [writer])
        os.close(writer)
        with open(reader, "rb") as report:
            return report.read()

    def start(self, streams: list[int]) -> int:
        self._ask(first.GO, streams)
        return self._control.fileno()

    def _ask(self, step: bytes, handles: list[int]) -> None:
        socket.send_fds(self._control, [step + bytes([self._has_nftables])], handles)

    def has_ended(self) -> bool:
        with suppress(ConnectionError):
            return not self._control.recv(1)
        return True

    def signal(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(bytes([number]))

    def kill(self) -> None:
        self._jail.kill()
        self._jail.wait()
        # Its first process holds this pipe until the end.
        self._errors.read()

    def wait(self) -> int:
        status = self._jail.wait()
        return status if status >= 0 else 128 - status
