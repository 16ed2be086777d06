"""What the jail sees of the host. Everything keeps its own path, and what is not named here is absent."""

import os
import pwd
import shlex
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from egressguard.policy.problems import BadValue
from egressguard.sandbox.jail import INSIDE, JailError

_SYSTEM = (
    *("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/sys/devices/system/cpu"),
)
_SCRATCH = ("/tmp", "/var/tmp", "/run", "/sys")
_MOST_LINKS = 40


class Access(Enum):
    WRITE = auto()
    READ = auto()
    # The jail's own: empty at the start and gone at exit.
    FRESH = auto()


@dataclass(frozen=True, slots=True)
class Mount:
    path: Path
    writable: bool


def read_mount(text: str) -> Mount:
    """`PATH[:ro]`."""
    name = text[:-3] if text.endswith((":ro", ":rw")) else text
    path = Path(os.path.expanduser(name)).absolute()
    if not name or not os.path.exists(path):
        raise BadValue(f"there is nothing at {name!r}", "Write it like ~/data or ~/data:ro")
    return Mount(path, not text.endswith(":ro"))


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def way_to(path: Path) -> list[Path]:
    """Every folder, link and file that the kernel passes to reach `path`, each under its real parent."""
    steps, here, ahead, links = [], Path("/"), list(reversed(path.parts[1:])), 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            here = here.parent
            continue
        steps.append(here / name)
        if not os.path.islink(steps[-1]):
            here = steps[-1]
            continue
        if (links := links + 1) > _MOST_LINKS:
            break
        target = steps[-1].readlink()
        if target.is_absolute():
            here = Path("/")
        ahead += reversed(target.parts[target.is_absolute() :])
    return steps


def homes() -> list[Path]:
    """The one in use comes first. The account's own may differ, and is as private."""
    found = [Path.home().absolute()]
    with suppress(KeyError):
        found.append(Path(pwd.getpwuid(os.getuid()).pw_dir).absolute())
    return found


def holds_home(path: Path) -> bool:
    return any(real(home).is_relative_to(path) for home in homes())


class View:
    """Raises JailError."""

    def __init__(self, work: Path, asked: Sequence[Mount]) -> None:
        self.work = work
        self.mounts = dict.fromkeys(map(Path, (*_SCRATCH, "/proc", "/dev")), Access.FRESH)
        # The jail's own files, with their content: read-only over a visible one, or else a writable copy.
        self.files: dict[Path, bytes] = {}
        self._links: dict[Path, Path] = {}
        for path in map(Path, _SYSTEM):
            if os.path.exists(path):
                self.mounts.setdefault(real(path), Access.READ)
                self.keep_links(path)
        wanted = [Mount(work, True), *asked]
        self.asked = {real(mount.path): mount.writable for mount in wanted}
        for path, writable in self.asked.items():
            if path in (Path("/dev"), Path("/run")) or any(
                map(path.is_relative_to, ("/proc", "/sys", INSIDE))
            ):
                raise JailError(f"{path} cannot be shared with the jail. Name a narrower folder, or another.")
            self.mounts[path] = Access.WRITE if writable else Access.READ
        for mount in asked:
            self.refuse_planted_link(mount.path)
            self.keep_links(mount.path)
        home = homes()[0]
        if real(home) != Path("/") and not any(map(real(home).is_relative_to, self.asked)):
            self.mounts[real(home)] = Access.FRESH
        self.keep_links(home)

    def refuse_planted_link(self, path: Path) -> None:
        """An earlier run could have left `./data` pointing at ~/.ssh."""
        for step in way_to(path):
            if os.path.islink(step) and self.writable(step):
                raise JailError(
                    f"{path} leads through {step}, a link that the jail can rewrite. "
                    f"If you mean {real(path)}, name that."
                )

    def refuse_closed(self, folder: Path | str) -> None:
        """An earlier run could have closed it, to open it again once we have found nothing to protect."""
        if os.access(folder, os.R_OK | os.X_OK) or not self.writable(Path(folder)):
            return
        with suppress(OSError):
            status = os.lstat(folder)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                raise JailError(
                    f"{folder} cannot be searched for what must be protected, and the jail could open it. "
                    f"Share it with --mount PATH:ro, or run: chmod u+rx {shlex.quote(str(folder))}"
                )

    def keep_links(self, path: Path) -> None:
        self._links |= {step: step.readlink() for step in way_to(path) if os.path.islink(step)}

    def access(self, path: Path) -> Access:
        """`path` lies under its real parent, as all paths do from here on."""
        return next(
            (self.mounts[each] for each in (path, *path.parents) if each in self.mounts), Access.FRESH
        )

    def visible(self, path: Path) -> bool:
        return self.access(path) is not Access.FRESH

    def writable(self, path: Path) -> bool:
        return self.access(path) is Access.WRITE

    def changeable(self, path: Path) -> bool:
        """Whether the jail, now or in an earlier run, has a say in what `path` leads to."""
        return any(self.writable(step) for step in way_to(path))

    def asked_within(self, folder: Path) -> Path | None:
        return next((path for path in self.asked if path.is_relative_to(folder)), None)

    def show(self, path: Path) -> None:
        """Read-only, unless it is visible already. Never a whole home or scratch folder."""
        target = real(path)
        if not os.path.exists(target) or any(map(target.is_relative_to, ("/proc", "/dev", "/sys", INSIDE))):
            return
        if not self.visible(target):
            if holds_home(target) or any(Path(name).is_relative_to(target) for name in _SCRATCH):
                return
            self.mounts[target] = Access.READ
        self.keep_links(path)

    def program(self, name: str) -> Path | None:
        """A program to run outside the jail. The system's first: a jail elsewhere may write to PATH too."""
        folders = map(Path, ("/usr/bin", "/bin", *os.get_exec_path()))
        for path in (folder / name for folder in folders if folder.is_absolute()):
            if os.path.isfile(path) and os.access(path, os.X_OK) and not self.changeable(path):
                return path
        return None

    def arguments(self) -> Iterator[str]:
        """For bubblewrap."""
        for path in sorted(self.mounts):
            name, access = str(path), self.mounts[path]
            if access is not Access.FRESH:
                device = "--dev-bind" if path.is_relative_to("/dev") else "--bind"
                yield from (device if access is Access.WRITE else "--ro-bind", name, name)
            elif name in ("/proc", "/dev"):
                yield from (f"--{path.name}", name)
            elif os.path.exists(path) or not self.visible(path.parent):
                yield from ("--tmpfs", name)
        for path, target in self._links.items():
            if not self.visible(path) and path not in self.mounts:
                yield from ("--symlink", str(target), str(path))
