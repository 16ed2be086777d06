"""What must be read-only or hidden within the jail's view. Each cover becomes a mount on its path."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from egressguard.guest.layer.places import way_to
from egressguard.jail import JailError
from egressguard.jail.view import View, real


class Kind(IntEnum):
    """Each holds what those before it do."""

    # As it was, but a mount point cannot be renamed, removed or replaced.
    PINNED = 0
    READ_ONLY = 1
    HIDDEN = 2


@dataclass(frozen=True, slots=True)
class Cover:
    kind: Kind
    # The guard reads it again while it runs, so the run ends if the jail may have written to it.
    live: bool = False
    # Whether to look out for its being replaced from outside, which removes the mount.
    watched: bool = True


class Covers:
    """Raises JailError."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.paths: dict[Path, Cover] = {}
        # Logs whose rotated files must be hidden as they appear.
        self.logs: set[Path] = set()
        self.notices: list[str] = []

    def add(self, path: Path, cover: Cover) -> None:
        old = self.paths.get(path, cover)
        self.paths[path] = Cover(
            max(old.kind, cover.kind), old.live or cover.live, old.watched or cover.watched
        )

    def kind(self, path: Path) -> Kind:
        """The strongest cover on `path` or above it."""
        found = (self.paths[each].kind for each in (path, *path.parents) if each in self.paths)
        return max(found, default=Kind.PINNED)

    def pin(self, path: Path, *, live: bool = False) -> None:
        """Otherwise the jail could rename a parent, or repoint a link, and put its own file in that place."""
        for step in way_to(path):
            self.view.refuse_closed(step)
            if self.view.writable(step) and step not in self.view.mounts and os.path.lexists(step):
                self.add(step, Cover(Kind.PINNED, live))

    def read_only(
        self, path: Path, *, make: Callable[[Path], object] | None = None, live: bool = False
    ) -> None:
        """`make` creates what is missing, since the jail could."""
        target = real(path)
        self._protect(path, Cover(Kind.READ_ONLY, live) if self.view.writable(target) else None, make)

    def hide(self, path: Path, *, make: Callable[[Path], object] | None = None, live: bool = False) -> None:
        self._protect(path, Cover(Kind.HIDDEN, live) if self.view.visible(real(path)) else None, make)

    def _protect(self, path: Path, cover: Cover | None, make: Callable[[Path], object] | None) -> None:
        target = real(path)
        if cover and make and self.view.writable(target) and not os.path.lexists(target):
            # Where we cannot make it, the jail cannot either.
            with suppress(OSError):
                target.parent.mkdir(parents=True, exist_ok=True)
                make(target)
        self.pin(path, live=bool(cover and cover.live))
        if not cover or not os.path.exists(target):
            return
        if shared := self.view.asked_within(target):
            what = "hidden" if cover.kind is Kind.HIDDEN else "read-only"
            raise JailError(
                f"{target} must be {what} in the jail, so {shared} cannot be its working directory or a "
                "--mount. Keep the guard's code and files in folders of their own."
            )
        self.add(target, cover)

    def in_order(self) -> dict[Path, Cover]:
        """By their paths in the jail, parents first. Without those that a parent's cover makes needless."""
        needed: dict[Path, Cover] = {}
        for path, cover in sorted(self.paths.items()):
            above = self.kind(path.parent)
            if above is Kind.PINNED or cover.kind > above:
                places = self.view.places(path)
                if (cover.live or path in self.logs) and cover.kind is not Kind.PINNED and places != [path]:
                    raise JailError(
                        f"{path} is the guard's, so its folder can be shared only at its own path."
                    )
                needed |= dict.fromkeys(places, cover)
        return dict(sorted(needed.items()))
