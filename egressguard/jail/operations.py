"""The mounts that are made inside a new jail, as plain data. `mounting` carries them out in order.

Bubblewrap makes its mount points while it can still see the host, so it must not make them in a folder where
an earlier jail may have left links. It only brings each such source to `STAGING`. These operations move the
sources from there to their places, and then put the covers on top.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from egressguard.jail.covers import Covers, Kind, in_order
from egressguard.jail.layout import Layout, bind_flag
from egressguard.jail.memory import folder_sizes
from egressguard.jail.own_files import rotated_beside
from egressguard.jail.paths import holds_devices, real
from egressguard.jail.plan import Plan
from egressguard.log.texts import folder_beside

STAGING = "/run/egressguard-staging"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


class Resize(Struct, frozen=True):
    """Bounds the tmpfs at `path`. Bubblewrap cannot give a size to the root or to /dev."""

    path: Path
    size: int


class Bind(Struct, frozen=True):
    """Shows the staged `source` at `path`."""

    path: Path
    source: Path


class CopyOnWrite(Struct, frozen=True):
    """Shows the user's own folder at `path`, and sends the writes to the staged `source`."""

    path: Path
    source: Path


class Remount(Struct, frozen=True):
    """Makes one of bubblewrap's mounts again, because an earlier operation has hidden it."""

    path: Path


class Isolate(Struct, frozen=True):
    """Shows a read-only folder through an overlay, where no named pipe or socket leads outside."""

    path: Path


class AddFiles(Struct, frozen=True):
    """Shows what the folder `source` holds in the read-only folder `path`, beside what is there."""

    path: Path
    source: Path


class Symlink(Struct, frozen=True):
    path: Path
    target: Path


class RemoveStaging(Struct, frozen=True):
    pass


class Cover(Struct, frozen=True):
    path: Path
    kind: Kind
    # A workspace may lack the path, and then it needs no cover.
    may_be_absent: bool = False


class MakeReadOnly(Struct, frozen=True):
    """Changes the mount at `path`, and not the mounts below it."""

    path: Path


class HideSocket(Struct, frozen=True):
    """Hides a socket or a named pipe, if there is one. A read-only mount would not stop a `connect`."""

    path: Path


type Placing = Bind | CopyOnWrite | Remount | Isolate
type Operation = Resize | Placing | AddFiles | Symlink | RemoveStaging | Cover | MakeReadOnly | HideSocket


def staging_arguments(view: Layout) -> Iterator[str]:
    """For bubblewrap."""
    yield from ("--tmpfs", STAGING)
    for place, source in _staged(view).items():
        placement = view.placed[place]
        yield from (bind_flag(placement.source, placement.writable), str(placement.source), str(source))


def list_operations(plan: Plan, stores: Iterable[Operation] = ()) -> tuple[Operation, ...]:
    """Call it once the guard serves, since the guard makes its log, and may have compressed an older one."""
    view = plan.view
    return (
        *(Resize(path, size) for path, size in folder_sizes(view.tmpfs_mounts()).items()),
        *_place_folders(view),
        RemoveStaging(),
        *stores,
        *_close_folders_above_project(view),
        # Root owns the host's device files, and could otherwise chmod or delete them. They can still be used.
        *(Cover(path, Kind.READ_ONLY) for path in _devices(view)),
        *list_covers(plan),
    )


def list_covers(plan: Plan) -> Iterator[Cover | HideSocket]:
    """The part of the operations that a container needs too."""
    yield from (Cover(path, kind, may_be_absent=True) for path, kind in _covers_now(plan).items())
    yield from _hide_sockets(plan)


def _devices(view: Layout) -> Iterator[Path]:
    yield from (Path("/dev", name) for name in _DEVICES)
    for path in filter(holds_devices, view.asked):
        yield from view.places(path)


def _staged(view: Layout) -> dict[Path, Path]:
    return {place: Path(STAGING, str(number)) for number, place in enumerate(view.placed)}


def _place_folders(view: Layout) -> Iterator[Operation]:
    staged, places = _staged(view), {*view.placed, *view.isolated}
    hidden = {path for path in view.mounts if not places.isdisjoint(path.parents)}
    # Sorting puts each folder before what lies below it.
    for path in sorted(places | hidden):
        if path in hidden:
            yield Remount(path)
        if path in view.placed:
            yield CopyOnWrite(path, staged[path]) if view.placed[path].overlay else Bind(path, staged[path])
        elif path in view.isolated:
            yield Isolate(path)
    for path, target in view.own_links().items():
        if not places.isdisjoint(path.parents):
            yield Symlink(path, target)


def _close_folders_above_project(view: Layout) -> Iterator[Operation]:
    """They are in memory, so work that was put beside the project would vanish at exit without a word."""
    if not view.project:
        return
    scratch = view.scratch_folders()
    above = [
        path for path in reversed(view.project.parents) if path not in scratch and not view.visible(path)
    ]
    # Each needs a mount of its own, to be read-only or to stay writable below one that is.
    yield from (Cover(path, Kind.PINNED) for path in (*scratch, *above[1:]))
    yield from map(MakeReadOnly, above)


def _covers_now(plan: Plan) -> dict[Path, Kind]:
    covers = Covers(plan.view, plan.covers)
    for path in (plan.log, *rotated_beside(plan.log), *plan.store):
        if path.is_file():
            covers.hide(path)
    # The guard has made this folder by now, so the texts of later policies are hidden too.
    if (texts := folder_beside(plan.log)).is_dir():
        covers.hide(texts)
    return in_order(covers.paths, plan.view)


def _hide_sockets(plan: Plan) -> Iterator[HideSocket]:
    for path in (*plan.sockets, *_bound_sockets()):
        if path not in plan.view.asked:
            yield from map(HideSocket, plan.view.places(path))


def _bound_sockets() -> list[Path]:
    """The sockets that programs outside are listening on, wherever they lie."""
    names = {line.partition(b" /")[2] for line in Path("/proc/net/unix").read_bytes().split(b"\n")}
    return [real(Path("/", os.fsdecode(name))) for name in names if name]
