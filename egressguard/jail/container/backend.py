"""The backend of `run --image`, in the order in which a container is set up."""

import fcntl
import json
import os
import subprocess
import termios
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from egressguard.jail import CANNOT_BUILD, TRUST, VERIFY_FLAGS, VERIFY_VARIABLES, JailError, kernel
from egressguard.jail.container.account import copy_to_home
from egressguard.jail.container.docker import CONFINED, Docker, bind, capabilities
from egressguard.jail.container.folder import RunFolder
from egressguard.jail.container.image import Image
from egressguard.jail.container.mounts import (
    Mounts,
    behind,
    folder_to_close,
    make_mount_points,
    refuse_what_the_image_undoes,
    shared_folders,
    with_covers,
)
from egressguard.jail.container.read_only import search_read_only
from egressguard.jail.container.relay import RelayContainer, python
from egressguard.jail.home import furnish
from egressguard.jail.layout import Placement
from egressguard.jail.options import Options
from egressguard.jail.paths import homes, real
from egressguard.jail.plan import Plan
from egressguard.jail.streams import say
from egressguard.jail.terminal import terminal_streams
from egressguard.jail.trust import Trust

_MOST_PROCESSES = 4096
# What a package manager needs. With Docker's usual MKNOD, root could leave a device in the workspace.
_ROOTS_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
# Docker would hold back Ctrl-P, which programs use. Ctrl-] is ours, and never gets that far.
_DETACH_KEYS = "--detach-keys=ctrl-],ctrl-]"
# Root works in the user's workspace as it is, and git distrusts a repository of another user's.
_TRUSTING_GIT = b"[safe]\n\tdirectory = *\n"
# Profiles tell the agent to run this, and an image may have no Python.
_WHY = b"""#!/bin/sh
[ "$*" = why ] || { echo "In a container, only 'egressguard why' works." >&2; exit 2; }
command -v curl >/dev/null && exec curl --silent --show-error http://egressguard.internal/why
exec wget -q -O - http://egressguard.internal/why
"""


class Container:
    """A `Backend`."""

    def __init__(self, options: Options, plan: Plan, variables: Mapping[str, str], name: str) -> None:
        self._options, self._plan, self._name = options, plan, name
        self._variables = dict(variables)
        self._docker = Docker(plan.view)
        self.streams = [0, 1, 2]
        # Nothing in a Sandbox's empty folder is the user's, so it is lent like a workspace.
        self._scratch = [plan.view.work] if options.starts_empty else []
        self._as_the_user = False
        self._client: subprocess.Popen[bytes] | None = None

    def build(self, guard_socket: Path, trust: Trust, cleanup: ExitStack) -> list[int]:
        options, docker = self._options, self._docker
        assert options.image
        self._trust = trust
        trust.write()
        docker.need(options.relay_image, options.image)
        folder = self._folder = RunFolder.create(docker, options.state)
        cleanup.callback(folder.clear)
        self._mounts = shared_folders(self._plan)
        shared = {placement.source for _, placement in self._plan.view.moved}
        self._lent = self._scratch + [
            each.source
            for path, each in self._mounts.items()
            if each.writable and each.source != path and each.source not in shared
        ]
        folder.note(options.relay_image, self._lent)
        # Each of the two mostly waits for the engine.
        with ThreadPoolExecutor() as meanwhile:
            image = meanwhile.submit(Image, docker, options.image, folder.helper)
            self._relay = RelayContainer(
                docker, folder, options.relay_image, options.network, guard_socket, cleanup
            )
        self._image = image.result()
        self._terminal = list(os.openpty()) if terminal_streams() else []
        return self._terminal

    def protect(self) -> None:
        self._read_only = search_read_only(self._plan)
        with closing(self._image):
            user_flags = self._choose_account()
            self._place_home()
            self._shared_flags = self._flags_shared_with_verify(self._final_mounts())
            self._create(*user_flags)
            self._furnish_home()
        if str(self._account) != self._relay.wait_until_ready() and self._account.uid:
            self._folder.lend(str(self._account))

    def _choose_account(self) -> list[str]:
        """Returns the flags that ask for it."""
        account = self._account = self._image.account
        flags = []
        if any(writable for path, writable in self._plan.view.asked.items() if path not in self._scratch):
            # There, root could write what the user cannot, and another user nothing at all.
            reason = "a real folder is shared"
        elif self._read_only.doubt:
            reason = self._read_only.doubt
        elif self._plan.lasting_home and account.uid:
            # If the image's user borrowed it, the other runs that use it would be locked out.
            reason = "the home folder lasts"
            flags.append(f"--group-add={account.gid}")
        else:
            return flags
        uid, gid = map(int, self._relay.wait_until_ready().split(":"))
        if uid != account.uid:
            say(f"{reason}, so the command runs as you and not as the image's user.")
        self._as_the_user, self._account = True, replace(account, uid=uid, gid=gid)
        return [*flags, f"--user={self._account}"]

    def _place_home(self) -> None:
        """The command keeps the image's home folder, unless it has a lasting one or runs as the user."""
        home, self._own_home = real(homes()[0]), self._plan.lasting_home
        if self._as_the_user and not self._own_home and not behind(self._mounts, home) and home.name:
            self._own_home = self._folder.path / "home"
            self._own_home.mkdir()
            self._mounts[home] = Placement(self._own_home, writable=True)
        if self._own_home or self._as_the_user:
            self._variables.setdefault("HOME", str(home))
        self._account = replace(self._account, home=self._variables.get("HOME") or self._account.home)

    def _final_mounts(self) -> Mounts:
        closed, empty_folder, empty_file = (self._folder.path / name for name in ("closed", "empty", "file"))
        closed.mkdir()
        empty_folder.mkdir()
        empty_file.touch()
        mounts, own = dict(self._mounts), list(filter(None, (closed, self._own_home)))
        if above := folder_to_close(self._plan.view, self._image, self._account.in_home("")):
            mounts[above] = Placement(closed, writable=False)
        make_mount_points(mounts, [*self._lent, *own])
        for path in (closed, *closed.rglob("*"), empty_folder, empty_file):
            path.chmod(0o555)
        mounts = with_covers(mounts, self._plan, self._read_only.sockets, empty_file, empty_folder)
        refuse_what_the_image_undoes(mounts, self._image, own)
        return mounts

    def _flags_shared_with_verify(self, mounts: Mounts) -> list[str]:
        (why := self._folder.path / "why").write_bytes(_WHY)
        why.chmod(0o555)
        return [
            *(f"--{kind}=container:{self._folder.relay}" for kind in ("network", "pid")),
            *(*CONFINED, f"--pids-limit={_MOST_PROCESSES}", "--log-driver=none"),
            *(() if self._as_the_user else capabilities(*_ROOTS_CAPABILITIES)),
            *(bind(each.source, path, writable=each.writable) for path, each in sorted(mounts.items())),
            *(bind(self._trust.folder, TRUST), bind(why, "/usr/bin/egressguard")),
        ]

    def _create(self, *more_flags: str) -> None:
        options, name = self._options, self._folder.command
        memory = options.memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        flags = [f"--name={name}", f"--label=egressguard.run={self._name}", "--interactive", *more_flags]
        flags += [f"--workdir={self._plan.view.work}", f"--memory={memory}", f"--memory-swap={memory}"]
        flags += [f"--cpus={options.cpus}"] if options.cpus else []
        # Docker's terminal carries all three streams, and would mix a redirected one with the others.
        flags += ["--tty"] if len(terminal_streams()) == len(self.streams) else []
        command = [f"--entrypoint={options.command[0]}", "--", self._image.id, *options.command[1:]]
        self._docker.with_variables(
            "create", self._with_images_options(), *flags, *self._shared_flags, *command
        )
        if not (options.memory or options.cpus):
            return
        (created,) = json.loads(self._docker("container", "inspect", name))
        # An engine that cannot enforce a limit only warns, and drops it.
        for flag, asked, kept in (
            ("--memory", options.memory, "Memory"),
            ("--cpus", options.cpus, "NanoCpus"),
        ):
            if asked and not created["HostConfig"].get(kept):
                raise JailError(f"this engine cannot enforce {flag}. See the warnings of `docker info`.")

    def _with_images_options(self) -> dict[str, str]:
        """The command's variables. Our options for Java add to the image's, unless --env replaces both."""
        name = "JAVA_TOOL_OPTIONS"
        if name in dict(self._options.env) or name not in self._image.variables:
            return self._variables
        return self._variables | {name: f"{self._image.variables[name]} {self._variables[name]}"}

    def _furnish_home(self) -> None:
        files = self._plan.files_for_home(self._trust.home_files())
        if not self._account.uid and os.geteuid():
            files[".gitconfig"] = files.get(".gitconfig", b"") + _TRUSTING_GIT
        if self._own_home:
            furnish(self._own_home, files)
            return
        # Docker would copy into a mount too.
        files = {name: files[name] for name in files if not behind(self._mounts, self._account.in_home(name))}
        if ".gitconfig" in files and (own := self._image.read(self._account.in_home(".gitconfig"))):
            # Where both have a setting, the later one wins.
            files[".gitconfig"] = own + b"\n" + files[".gitconfig"]
        if files:
            copy_to_home(self._docker, self._folder.command, self._account, files, self._image.status)

    def verify(self) -> bytes:
        """In the relay's image, since the command's may have no Python, or one that lies."""
        kept = {name: value for name, value in self._variables.items() if name in VERIFY_VARIABLES}
        flags = ["--rm", f"--name={self._folder.helper}", f"--user={self._account}", self._relay.code]
        program = python(self._options.relay_image, "verify.main", None, VERIFY_FLAGS)
        return self._docker.with_variables("run", kept, *flags, *self._shared_flags, *program)

    def start(self, streams: list[int]) -> int:
        # With our terminal as its own, the client hears of each resize.
        adopt = partial(fcntl.ioctl, self._terminal[1], termios.TIOCSCTTY, 0) if self._terminal else None
        self._client = subprocess.Popen(
            [self._docker.program, "start", "--attach", "--interactive", _DETACH_KEYS, self._folder.command],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd="/",
            start_new_session=True,
            preexec_fn=adopt,
        )
        return kernel.hold_process(self._client.pid)

    def has_ended(self) -> bool:
        """The command leads its own session, so Ctrl-Z does not stop it."""
        return True

    def signal(self, number: int) -> None:
        self._relay.signal(number)

    def kill(self) -> None:
        if self._client:
            self._client.kill()
            self._client.wait()
        self._relay.stop()
        # If this fails, the folder tries again and says so.
        with suppress(JailError):
            self._folder.remove_containers()

    def wait(self) -> int:
        assert self._client
        status = self._client.wait()
        if status == 1:
            # The client also exits with 1 if the command could not be started.
            (ended,) = json.loads(self._docker("container", "inspect", self._folder.command))
            if ended["State"]["Error"] or ended["State"]["ExitCode"] != 1:
                code = ended["State"]["ExitCode"]
                return int(code) if code in (126, 127) else CANNOT_BUILD
        return status if status >= 0 else 128 - status
