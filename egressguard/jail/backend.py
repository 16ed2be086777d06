"""What a `Session` asks of the thing that isolates the command: bubblewrap's namespaces, or a container."""

from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from egressguard.jail.trust import Trust


class Backend(Protocol):
    """The first four methods are called in their order. Each may raise JailError or OSError."""

    # The user's descriptors that the command gets.
    streams: list[int]

    def build(self, guard_socket: Path, trust: Trust, cleanup: ExitStack) -> list[int]:
        """Does all that needs no serving guard. Returns the two ends of the command's terminal, if any.

        It has `trust` write its files. Afterwards `guard_socket` loses its name.
        """

    def protect(self) -> None:
        """The guard serves now, and has made its files. This is the last chance to fork."""

    def verify(self) -> bytes:
        """Only under --verify. The output of `verify --json`, run with the command's network and mounts."""

    def start(self, streams: list[int]) -> int:
        """Starts the command. Returns a descriptor that becomes readable when it stops or ends."""

    def has_ended(self) -> bool:
        """Once that descriptor is readable: False if the command has only stopped, as by Ctrl-Z."""

    def signal(self, number: int) -> None:
        """Sends it to the command's process group."""

    def kill(self) -> None:
        """Returns once no process of the sandbox is left. It may be called again."""

    def wait(self) -> int:
        """The command's exit status, as a shell gives it."""
