"""What the jail sees of the host. What is not named here is absent."""

import os
import pwd
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType

from egressguard.core.policy.problems import BadValue
from egressguard.jail import INSIDE, JailError
from egressguard.workspace.files import way_to

_SYSTEM = (
    *("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/sys/devices/system/cpu"),
)
_SCRATCH = ("/tmp", "/var/tmp", "/run", "/sys")
_NEVER_SHOWN = tuple(map(Path, ("/proc", "/dev", "/sys", INSIDE)))


class Access(Enum):
    WRITE = auto()
    READ = auto()
    # The jail's own: empty at the start and gone at exit.
    FRESH = auto()


@dataclass(frozen=True, slots=True)
class Mount:
    path: Path
    writable: bool
    # Where the jail sees it, if not at its own path.
    place: Path | None = None


@dataclass(frozen=True, slots=True)
class Placement:
    """A folder or file of the host's that the jail sees at another path."""

    source: Path
    writable: bool
    # The source then takes the writes to the host's folder at that path, through a kernel overlay.
    overlay: bool = False


def read_mount(text: str) -> Mount:
    """`PATH[:DEST][:ro]`. A colon in the name of something that exists is part of that name."""
    name = text[:-3] if text.endswith((":ro", ":rw")) else text
    place = None
    if not os.path.exists(os.path.expanduser(name)) and ":" in name:
        name, _, written = name.rpartition(":")
        place = Path(os.path.normpath(os.path.expanduser(written)))
        if not place.is_absolute():
            raise BadValue(f"{written!r} is not an absolute path, nor `ro`", "Write it like ~/data:/data:ro")
    path = Path(os.path.expanduser(name)).absolute()
    if not name or not os.path.exists(path):
        raise BadValue(f"there is nothing at {name!r}", "Write it like ~/data, ~/data:ro or ~/data:/data")
    return Mount(path, not text.endswith(":ro"), None if place == path else place)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@lru_cache(maxsize=1024)
def _parents(path: Path) -> tuple[Path, ...]:
    """A plan asks about the same few folders hundreds of times, and paths are slow to make."""
    return () if (parent := path.parent) == path else (parent, *_parents(parent))


def _is_within(path: Path, folder: Path) -> bool:
    """As `is_relative_to`, for absolute paths, without making the parents again."""
    return path == folder or folder in _parents(path)


def entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def homes() -> list[Path]:
    """The one in use comes first. The account's own may differ, and is as private."""
    found = [Path.home().absolute()]
    with suppress(KeyError):
        found.append(Path(pwd.getpwuid(os.getuid()).pw_dir).absolute())
    return found


def holds_home(path: Path) -> bool:
    return any(_is_within(real(home), path) for home in homes())


def is_too_wide(path: Path) -> bool:
    """Whether it holds a whole home or scratch folder."""
    return holds_home(path) or any(_is_within(Path(name), path) for name in _SCRATCH)


def holds_devices(path: Path) -> bool:
    """Whether it is a device, or a folder of them such as /dev/dri."""
    is_in_dev = path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm")
    return is_in_dev or path.is_char_device() or path.is_block_device()


def bind_flag(source: Path, writable: bool) -> str:
    """For bubblewrap, under whose other two flags no device can be opened."""
    if not writable:
        return "--ro-bind"
    return "--dev-bind" if holds_devices(source) else "--bind"


def _refuse_read_only_device(path: Path) -> None:
    """The kernel lets a device be written to even on a read-only mount."""
    if holds_devices(path):
        raise JailError(
            f"a device cannot be shared read-only. To share {path} for writing too, drop the :ro."
        )


def _refuse_special(path: Path) -> None:
    if path in (Path("/dev"), Path("/run")) or any(map(path.is_relative_to, ("/proc", "/sys", INSIDE))):
        raise JailError(f"{path} cannot be shared with the jail. Name a narrower folder, or another.")


@dataclass(frozen=True, slots=True)
class Layout:
    """What a jail sees, as data. Its methods change nothing, and the `refuse_` ones raise JailError."""

    work: Path
    # If there is one, the jail sees a workspace in place of that folder.
    project: Path | None
    copy_is_writable: bool
    mounts: Mapping[Path, Access]
    # By the path in the jail. All else keeps its own path.
    placed: Mapping[Path, Placement]
    # Read-only folders that are shown through an overlay, where no named pipe or socket leads outside.
    isolated: Set[Path]
    # The host's paths that the user shared, and whether each is writable.
    asked: Mapping[Path, bool]
    # Each --mount that has a place of its own.
    moved: Sequence[tuple[Path, Placement]]
    # The links on the way to what is shown, with their targets.
    links: Mapping[Path, Path]

    def places(self, path: Path) -> list[Path]:
        """Where the jail sees a path of the host's."""
        found = [] if self._access(path) is Access.FRESH else [path]
        return found + [place for place, _ in self._moved_places(path)]

    def _moved_places(self, path: Path) -> Iterator[tuple[Path, bool]]:
        for place, moved in self.moved:
            if path.is_relative_to(moved.source):
                yield place / path.relative_to(moved.source), moved.writable

    def asked_places(self) -> list[Path]:
        """Where each --mount is in the jail."""
        return [path for path in self.asked if path in self.mounts] + [place for place, _ in self.moved]

    def in_workspace(self, path: Path) -> bool:
        """Whether the jail has a private copy at that path, whose changes the user may apply later."""
        nearest = next((each for each in (path, *_parents(path)) if each in self.mounts), None)
        return self.project is not None and nearest == self.project

    def shows_real(self, path: Path) -> bool:
        return len(self.places(path)) > self.in_workspace(path)

    def takes_writes(self, path: Path) -> bool:
        return self.writable(path) or self.in_workspace(path)

    def scratch_folders(self) -> list[Path]:
        """The jail's own folders that programs expect to write to."""
        return [
            path
            for path in (*map(Path, _SCRATCH), real(homes()[0]))
            if self.mounts.get(path) is Access.FRESH and not self.visible(path.parent)
        ]

    def refuse_planted_link(self, path: Path) -> None:
        """An earlier run could have left `./data` pointing at ~/.ssh."""
        for step in way_to(path):
            if os.path.islink(step) and self.takes_writes(step):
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
                    f"Share it with --mount {shlex.quote(f'{folder}:ro')}, "
                    f"or run: chmod u+rx {shlex.quote(str(folder))}"
                )

    def _access(self, path: Path) -> Access:
        """`path` lies under its real parent, as all paths do from here on."""
        return self.mounts.get(path) or next(filter(None, map(self.mounts.get, _parents(path))), Access.FRESH)

    def visible(self, path: Path) -> bool:
        return bool(self.places(path))

    def writable(self, path: Path) -> bool:
        return self._access(path) is Access.WRITE or any(writable for _, writable in self._moved_places(path))

    def changeable(self, path: Path) -> bool:
        """Whether the jail, now or in an earlier run, has a say in what `path` leads to."""
        return any(self.takes_writes(step) for step in way_to(path))

    def asked_within(self, folder: Path) -> Path | None:
        return next((path for path in self.asked if _is_within(path, folder)), None)

    def program(self, name: str, first: str = "/usr/bin") -> Path | None:
        """A program to run outside the jail. The system's first: a jail elsewhere may write to PATH too."""
        folders = map(Path, (first, "/usr/bin", "/bin", *os.get_exec_path()))
        for path in (folder / name for folder in folders if folder.is_absolute()):
            if os.path.isfile(path) and os.access(path, os.X_OK) and not self.changeable(path):
                return path
        return None

    def arguments(self) -> Iterator[str]:
        """For bubblewrap."""
        for path in sorted(self.mounts):
            name, access = str(path), self.mounts[path]
            if access is not Access.FRESH:
                yield from (bind_flag(path, access is Access.WRITE), name, name)
            elif name in ("/proc", "/dev"):
                yield from (f"--{path.name}", name)
            elif self._needs_tmpfs(path):
                yield from ("--tmpfs", name)
            elif self._access(path.parent) is Access.FRESH:
                # It is part of the tmpfs above it, so that /tmp and the home folder share one size limit.
                yield from ("--dir", name)
        for path, target in self.own_links().items():
            yield from ("--symlink", str(target), str(path))

    def _needs_tmpfs(self, path: Path) -> bool:
        """Whether a folder of the jail's own has to cover one of the host's."""
        return self._access(path.parent) is not Access.FRESH and os.path.exists(path)

    def tmpfs_mounts(self) -> list[Path]:
        """Each tmpfs that bubblewrap makes and the command can write to."""
        fresh = [path for path, access in self.mounts.items() if access is Access.FRESH]
        covering = [path for path in fresh if path != Path("/proc") and self._needs_tmpfs(path)]
        return [path for path in {Path("/"), Path("/dev"), *covering} if self._access(path) is Access.FRESH]

    def written_places(self) -> list[Path]:
        """The host's files and folders in which the jail's writes end up."""
        shared = [path for path, access in self.mounts.items() if access is Access.WRITE]
        placed = [placement.source for placement in self.placed.values() if placement.writable]
        return [path for path in shared if path not in self.placed] + placed

    def own_links(self) -> dict[Path, Path]:
        """Links on the way to what is shown, which lie where the host's folders are not."""
        absent = (
            path for path in self.links if self._access(path) is Access.FRESH and path not in self.mounts
        )
        return {path: self.links[path] for path in absent}


class View(Layout):
    """A layout that is still being added to. Without `system`, an image supplies that. Raises JailError."""

    mounts: dict[Path, Access]
    placed: dict[Path, Placement]
    isolated: set[Path]
    asked: dict[Path, bool]
    moved: list[tuple[Path, Placement]]
    links: dict[Path, Path]

    def __init__(
        self, work: Path, asked: Sequence[Mount], project: Path | None = None, *, system: bool = True
    ) -> None:
        super().__init__(
            work=work,
            project=project,
            copy_is_writable=all(m.writable for m in asked if not m.place and real(m.path) == project),
            mounts=dict.fromkeys(map(Path, (*_SCRATCH, "/proc", "/dev")), Access.FRESH),
            placed={},
            isolated=set(),
            asked={},
            moved=[(m.place, Placement(real(m.path), m.writable)) for m in asked if m.place],
            links={},
        )
        for path in map(Path, _SYSTEM if system else ()):
            if os.path.exists(path):
                self.mounts.setdefault(real(path), Access.READ)
                self.keep_links(path)
        # The real project is there, read-only, only until the workspace is mounted over it.
        given = [*asked, Mount(project, False)] if project else [Mount(work, True), *asked]
        for mount in given:
            _refuse_special(path := real(mount.path))
            if not mount.writable:
                _refuse_read_only_device(path)
            self.asked[path] = mount.writable
            if not mount.place:
                self.mounts[path] = Access.WRITE if mount.writable else Access.READ
        self.asked.update({path: self.writable(path) for path in self.asked})
        for mount in asked:
            self.refuse_planted_link(mount.path)
            if not mount.place:
                self.keep_links(mount.path)
        home = homes()[0]
        if real(home) != Path("/") and not any(
            real(home).is_relative_to(real(each.path)) for each in given if not each.place
        ):
            self.mounts[real(home)] = Access.FRESH
        self.keep_links(home)
        self.moved[:] = [(self._checked_place(place), moved) for place, moved in self.moved]
        self.placed.update(self.moved)
        if project and self.writable(project):
            raise JailError(
                f"a --mount would make the real {project} writable at another place. "
                "Add :ro to it, or pass --no-overlay."
            )

    def _checked_place(self, written: Path) -> Path:
        self.refuse_planted_link(written)
        _refuse_special(place := real(written))
        self.keep_links(written)
        if self.work.is_relative_to(place):
            raise JailError(f"a --mount at {written} would hide the working directory. Choose another place.")
        if self._access(place) is not Access.FRESH and not os.path.exists(place):
            raise JailError(
                f"{written} does not exist, and lies in a folder of the host's. Make it, or choose another."
            )
        return place

    def keep_links(self, path: Path) -> None:
        self.links.update({step: step.readlink() for step in way_to(path) if os.path.islink(step)})

    def show(self, path: Path) -> None:
        """Read-only, unless it is visible already. Never a whole home or scratch folder."""
        target = real(path)
        if not os.path.exists(target) or any(_is_within(target, each) for each in _NEVER_SHOWN):
            return
        if self._access(target) is Access.FRESH:
            if is_too_wide(target):
                return
            self.mounts[target] = Access.READ
            if os.path.isdir(target):
                self.isolated.add(target)
        self.keep_links(path)

    def blank(self, folder: Path) -> None:
        """Takes a folder out of what `show` has shown."""
        if os.path.isdir(folder) and not self.writable(real(folder)):
            self.mounts.setdefault(real(folder), Access.FRESH)

    def frozen(self) -> Layout:
        return Layout(
            work=self.work,
            project=self.project,
            copy_is_writable=self.copy_is_writable,
            mounts=MappingProxyType(dict(self.mounts)),
            placed=MappingProxyType(dict(self.placed)),
            isolated=frozenset(self.isolated),
            asked=MappingProxyType(dict(self.asked)),
            moved=tuple(self.moved),
            links=MappingProxyType(dict(self.links)),
        )
