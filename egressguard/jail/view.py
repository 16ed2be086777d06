"""Choosing what the jail sees of the host. What is not named here is absent."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from egressguard.core.policy.problems import BadValue
from egressguard.jail import INSIDE, JailError
from egressguard.jail.layout import Access, Layout, Placement
from egressguard.jail.paths import SCRATCH, holds_devices, homes, is_too_wide, is_within, real
from egressguard.workspace.files import way_to

_SYSTEM = (
    *("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/sys/devices/system/cpu"),
)
_NEVER_SHOWN = tuple(map(Path, ("/proc", "/dev", "/sys", INSIDE)))


@dataclass(frozen=True, slots=True)
class Mount:
    path: Path
    writable: bool
    # Where the jail sees it, if not at its own path.
    place: Path | None = None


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


def _refuse_read_only_device(path: Path) -> None:
    """The kernel lets a device be written to even on a read-only mount."""
    if holds_devices(path):
        raise JailError(
            f"a device cannot be shared read-only. To share {path} for writing too, drop the :ro."
        )


def _refuse_special(path: Path) -> None:
    if path in (Path("/dev"), Path("/run")) or any(map(path.is_relative_to, ("/proc", "/sys", INSIDE))):
        raise JailError(f"{path} cannot be shared with the jail. Name a narrower folder, or another.")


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
            mounts=dict.fromkeys(map(Path, (*SCRATCH, "/proc", "/dev")), Access.FRESH),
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
        if not os.path.exists(target) or any(is_within(target, each) for each in _NEVER_SHOWN):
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
