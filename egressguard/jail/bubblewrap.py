"""Starting bubblewrap with the jail's first process in it, and explaining why it would not start."""

import marshal
import os
import re
import shlex
import socket
import stat
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from egressguard import jail
from egressguard.jail import JailError, kernel, own_code, seccomp
from egressguard.jail.home import file_mode
from egressguard.jail.layout import Layout
from egressguard.jail.network import Network
from egressguard.jail.operations import staging_arguments
from egressguard.jail.paths import homes

# Each flag here and below is in bubblewrap 0.5.
_ISOLATION = (
    *("--unshare-user", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
    *("--unshare-cgroup-try", "--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1"),
)
# A setting, the value at which it stops bubblewrap, and the fix.
_OBSTACLES = (
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor keeps bubblewrap from using user namespaces, as on Ubuntu 24.04. As root, write\n"
        "  abi <abi/4.0>,\n  profile bwrap {bwrap} flags=(unconfined) {{ userns, }}\n"
        "to /etc/apparmor.d/bwrap, and run: apparmor_parser -r /etc/apparmor.d/bwrap",
    ),
    (
        "kernel/unprivileged_userns_clone",
        "0",
        "User namespaces are off. As root, run: sysctl kernel.unprivileged_userns_clone=1",
    ),
    (
        "user/max_user_namespaces",
        "0",
        "User namespaces are off. As root, run: sysctl user.max_user_namespaces=10000",
    ),
)
_OTHERWISE = (
    "The jail needs bubblewrap 0.5 or later and the right to make user namespaces. "
    "A container, or another jail, usually lacks that right: use the Docker set-up there."
)


def find(view: Layout) -> Path:
    if program := view.program("bwrap"):
        return program
    raise JailError("bubblewrap is not installed. Install it, as with: sudo apt install bubblewrap")


def fix(program: Path, settings: Path = Path("/proc/sys")) -> str:
    for name, blocking, advice in _OBSTACLES:
        with suppress(OSError):
            if (settings / name).read_text().strip() == blocking:
                return advice.format(bwrap=program.resolve())
    return _OTHERWISE


def _in_memory(content: bytes) -> int:
    handle = kernel.file_in_memory()
    with open(handle, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(handle, 0, os.SEEK_SET)
    return handle


def _own_folder(guard_socket: Path, trust: Path, program: int, empty: int) -> Iterator[str]:
    yield from ("--tmpfs", jail.INSIDE, "--dir", jail.EMPTY_FOLDER)
    yield from ("--perms", "0444", "--file", str(empty), jail.EMPTY_FILE)
    yield from ("--perms", "0555", "--file", str(program), jail.PROGRAM)
    yield from ("--ro-bind", str(guard_socket), jail.SOCKET, "--ro-bind", str(trust), jail.TRUST)
    yield from ("--remount-ro", jail.INSIDE)


def _named_pipes(command: Sequence[str]) -> Iterator[int]:
    """Those that the shell made for `<(...)`. Any other descriptor could be a way out."""
    for number in map(int, re.findall(r"/(?:dev|proc/self)/fd/([0-9]{1,9})\b", " ".join(command))):
        with suppress(OSError):
            if number > 2 and os.get_inheritable(number) and stat.S_ISFIFO(os.fstat(number).st_mode):
                yield number


class Bubblewrap:
    """Making one prepares all that can be done before the guard serves. Raises JailError."""

    def __init__(
        self,
        view: Layout,
        command: Sequence[str],
        variables: Mapping[str, str],
        terminal: bool,
        network: Network,
    ) -> None:
        self.program = find(view)
        # The user's descriptors that the command gets.
        self.streams = [0, 1, 2, *set(_named_pipes(command))]
        self._view = view
        self._arguments = [*_ISOLATION, *view.arguments(), *staging_arguments(view), "--chdir", "/"]
        if os.geteuid() == 0:
            # Root needs no capability to write /proc/sys/kernel/core_pattern, which the host then runs.
            self._arguments += ["--remount-ro", "/proc"]
        self._filter = seccomp.compile_filter()
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        orders = (list(map(os.fsencode, command)), encoded, os.fsencode(view.work), terminal, self.streams)
        ports = (str(network.stand_ins or ""), list(network.forwarded))
        # Not as arguments, which every user of the machine can read.
        self._orders = _in_memory(marshal.dumps(orders + ports))

    def start(
        self, guard_socket: Path, trust: Path, files: Mapping[Path, bytes]
    ) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """Returns the process, whose standard error is a pipe, and a socket to the jail's first process."""
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        script = f'#!/bin/sh\nexec {shlex.join(own_code.python("egressguard"))} "$@"\n'
        program, empty = _in_memory(os.fsencode(script)), _in_memory(b"")
        handles = [self._filter, self._orders, program, empty, theirs.detach()]
        arguments = [*self._arguments, *_own_folder(guard_socket, trust, program, empty)]
        first = [*own_code.python("egressguard.jail.first"), str(handles[-1]), str(self._orders)]
        for path, content in files.items():
            handles.append(_in_memory(content))
            how = "--ro-bind-data" if self._view.visible(path) else "--file"
            arguments += ["--perms", f"{file_mode(content):04o}", how, str(handles[-1]), str(path)]
        process = subprocess.Popen(
            [str(self.program), *arguments, "--seccomp", str(self._filter), "--", *first],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=handles,
            env={"HOME": str(homes()[0])},
            cwd="/",
            start_new_session=True,
        )
        for handle in handles:
            os.close(handle)
        return process, control
