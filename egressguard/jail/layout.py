"""What a jail sees of the host, as data that can be asked about any path."""

import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from egressguard.jail import JailError
from egressguard.jail.paths import SCRATCH, holds_devices, homes, is_within, real, upwards
from egressguard.workspace.files import way_to


class Access(Enum):
    WRITE = auto()
    READ = auto()
    # The jail's own: empty at the start and gone at exit.
    FRESH = auto()


@dataclass(frozen=True, slots=True)
class Placement:
    """A folder or file of the host's that the jail sees at another path."""

    source: Path
    writable: bool
    # The source then takes the writes to the host's folder at that path, through a kernel overlay.
    overlay: bool = False


def bind_flag(source: Path, writable: bool) -> str:
    """For bubblewrap, under whose other two flags no device can be opened."""
    if not writable:
        return "--ro-bind"
    return "--dev-bind" if holds_devices(source) else "--bind"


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
        return self.project is not None and self._nearest_mount(path) == self.project

    def shows_real(self, path: Path) -> bool:
        return len(self.places(path)) > self.in_workspace(path)

    def takes_writes(self, path: Path) -> bool:
        return self.writable(path) or self.in_workspace(path)

    def scratch_folders(self) -> list[Path]:
        """The jail's own folders that programs expect to write to."""
        return [
            path
            for path in (*map(Path, SCRATCH), real(homes()[0]))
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

    def _nearest_mount(self, path: Path) -> Path | None:
        """`path` lies under its real parent, as all paths do from here on."""
        return next(filter(self.mounts.__contains__, upwards(path)), None)

    def _access(self, path: Path) -> Access:
        return self.mounts[nearest] if (nearest := self._nearest_mount(path)) else Access.FRESH

    def visible(self, path: Path) -> bool:
        return bool(self.places(path))

    def writable(self, path: Path) -> bool:
        return self._access(path) is Access.WRITE or any(writable for _, writable in self._moved_places(path))

    def changeable(self, path: Path) -> bool:
        """Whether the jail, now or in an earlier run, has a say in what `path` leads to."""
        return any(self.takes_writes(step) for step in way_to(path))

    def asked_within(self, folder: Path) -> Path | None:
        return next((path for path in self.asked if is_within(path, folder)), None)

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
