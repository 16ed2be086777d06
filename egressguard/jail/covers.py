"""What must be read-only or hidden within the jail's view. Each cover becomes a mount on its path."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from egressguard.jail import JailError
from egressguard.jail.layout import Layout
from egressguard.jail.paths import real
from egressguard.workspace.files import way_to


class Kind(IntEnum):
    """Each kind also gives the protection of those before it."""

    # The path is only made a mount point, which cannot be renamed, removed or replaced.
    PINNED = 0
    READ_ONLY = 1
    HIDDEN = 2


class Covers:
    """Collects the covers while a plan is made. Its methods raise JailError."""

    def __init__(self, view: Layout, paths: Mapping[Path, Kind] | None = None) -> None:
        self.view = view
        self.paths = dict(paths or {})
        self.notices: list[str] = []

    def add(self, path: Path, kind: Kind) -> None:
        self.paths[path] = max(kind, self.paths.get(path, kind))

    def kind(self, path: Path) -> Kind:
        return strongest(self.paths, path)

    def pin(self, path: Path) -> None:
        """Otherwise the jail could rename a parent, or repoint a link, and put its own file in that place."""
        for step in way_to(path):
            self.view.refuse_closed(step)
            if self.view.writable(step) and step not in self.view.mounts and os.path.lexists(step):
                self.add(step, Kind.PINNED)

    def read_only(self, path: Path, *, make: Callable[[Path], object] | None = None) -> None:
        """`make` creates the path if it is missing, because otherwise the jail could create it."""
        self._protect(path, Kind.READ_ONLY if self.view.writable(real(path)) else None, make)

    def hide(self, path: Path, *, make: Callable[[Path], object] | None = None) -> None:
        self._protect(path, Kind.HIDDEN if self.view.visible(real(path)) else None, make)

    def _protect(self, path: Path, cover: Kind | None, make: Callable[[Path], object] | None) -> None:
        target = real(path)
        if cover and make and self.view.writable(target) and not os.path.lexists(target):
            # Where we cannot make it, the jail cannot either.
            with suppress(OSError):
                target.parent.mkdir(parents=True, exist_ok=True)
                make(target)
        self.pin(path)
        if not cover or not os.path.exists(target):
            return
        if shared := self.view.asked_within(target):
            what = "hidden" if cover is Kind.HIDDEN else "read-only"
            raise JailError(
                f"{target} must be {what} in the jail, so {shared} cannot be its working directory or a "
                "--mount. Keep the guard's code and files in folders of their own."
            )
        self.add(target, cover)


def strongest(covers: Mapping[Path, Kind], path: Path) -> Kind:
    """The strongest cover on `path` or above it."""
    return max((covers[each] for each in (path, *path.parents) if each in covers), default=Kind.PINNED)


def in_order(covers: Mapping[Path, Kind], view: Layout) -> dict[Path, Kind]:
    """By their paths in the jail, parents first. Those that a parent's cover makes needless are left out."""
    needed: dict[Path, Kind] = {}
    for path, cover in sorted(covers.items()):
        above = strongest(covers, path.parent)
        if above is Kind.PINNED or cover > above:
            needed |= dict.fromkeys(view.places(path), cover)
    return dict(sorted(needed.items()))
