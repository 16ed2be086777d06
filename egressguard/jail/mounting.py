"""Making the mounts that bubblewrap cannot: the workspace, overlays, a lasting home, and the covers.

Bubblewrap makes its mount points while it can still see the host, so it must not make them in a folder where
an earlier jail may have left links. It only brings each source to `STAGING`. A helper process, which sees
nothing but the jail, moves them from there, and removes `STAGING` before the command starts.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.jail import EMPTY_FILE, EMPTY_FOLDER, JailError, kernel
from egressguard.jail.covers import Kind
from egressguard.jail.plan import Plan
from egressguard.jail.view import View, real
from egressguard.workspace import files

STAGING = "/run/egressguard-staging"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


def staging_arguments(view: View) -> Iterator[str]:
    yield from ("--tmpfs", STAGING)
    for number, placement in enumerate(view.placed.values()):
        how = "--bind" if placement.writable else "--ro-bind"
        yield from (how, str(placement.source), f"{STAGING}/{number}")


def mount_all(plan: Plan, namespace: int) -> None:
    """`namespace` is the jail's mount namespace. It forks, so no thread may be running. Raises JailError."""
    view, covers = plan.view, plan.covers_now()
    sockets = [
        place
        for path in (*plan.sockets, *_bound_sockets())
        if path not in view.asked
        for place in view.places(path)
    ]

    def enter() -> None:
        kernel.enter(namespace, os.CLONE_NEWNS)
        # Only for one of the jail's processes does its /proc have a `self`, so a second child does the work.
        with open("/proc/1/ns/pid", "rb") as processes:
            os.setns(processes.fileno(), os.CLONE_NEWPID)
        _in_child(mount)

    def mount() -> None:
        _place_all(view)
        _close_folders_above(view)
        _cover_all(covers, sockets)

    _in_child(enter)


def _in_child(job: Callable[[], None]) -> None:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            job()
            os._exit(0)
        except OSError as error:
            place = f" {error.filename}" if error.filename else ""
            os.write(
                writer,
                os.fsencode(f"cannot protect{place}: {error.strerror}. The jail needs Linux 5.12 or later."),
            )
        except Exception as error:
            os.write(writer, os.fsencode(str(error)))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        said = os.fsdecode(pipe.read())
    if os.waitpid(child, 0)[1]:
        raise JailError(said or "the jail's folders could not be mounted.")


def _bound_sockets() -> list[Path]:
    """The sockets that programs outside are listening on, wherever they lie."""
    names = {line.partition(b" /")[2] for line in Path("/proc/net/unix").read_bytes().split(b"\n")}
    return [real(Path("/", os.fsdecode(name))) for name in names if name]


def _place_all(view: View) -> None:
    with ExitStack() as handles:

        def hold(path: Path | str) -> int:
            handles.callback(os.close, handle := kernel.open_path(path))
            return handle

        sources = {place: hold(f"{STAGING}/{number}") for number, place in enumerate(view.placed)}
        # The user's own dependency folders, before the workspace hides them.
        lowers = {place: hold(place) for place, placement in view.placed.items() if placement.overlay}
        places = {*view.placed, *view.isolated}
        # A new mount hides those that bubblewrap made below it, so they are made again on top.
        below = {
            path: hold(path)
            for path in view.mounts
            if not places.isdisjoint(path.parents) and os.path.lexists(path)
        }
        empty = hold(EMPTY_FOLDER)
        for path in sorted({*places, *below}):
            try:
                if path in below:
                    _bind(below[path], path)
                if path in lowers:
                    _copy_on_write(lowers[path], sources[path], path)
                elif path in view.placed:
                    _bind(sources[path], path)
                elif path in view.isolated:
                    # It needs a kernel and a file system with overlays. The folder is read-only without.
                    with suppress(OSError), files.opened(path, os.O_PATH) as lower:
                        kernel.mount_overlay(
                            lower, f"lowerdir={_named(lower)}:{_named(empty)}", read_only=True
                        )
            except OSError as error:
                raise JailError(f"cannot mount {path} in the jail: {error.strerror}.") from None
    for path, target in view.own_links().items():
        if not places.isdisjoint(path.parents):
            with suppress(OSError), files.reach(path, make=True) as here:
                here.unlink(missing_ok=True)
                here.symlink_to(target)
    kernel.unmount(STAGING)
    os.rmdir(STAGING)


def _named(handle: int) -> str:
    """Also spares escaping the commas and colons of a real name."""
    return f"/proc/self/fd/{handle}"


def _copy_on_write(lower: int, source: int, path: Path) -> None:
    layers = f"lowerdir={_named(lower)},upperdir={_named(source)}/upper,workdir={_named(source)}/scratch"
    with files.opened(path, os.O_PATH | os.O_DIRECTORY) as target:
        try:
            kernel.mount_overlay(target, layers)
        except OSError:
            # The kernel refuses an overlay on some file systems, such as NFS.
            kernel.bind(lower, target, read_only=True)


def _bind(source: int, path: Path) -> None:
    is_folder = files.is_folder(os.fstat(source))
    for step in (*reversed(path.parents[:-1]), path):
        # What an earlier jail left in a lasting home must not move or stop this mount.
        if files.is_link(found := files.status(step)) or (
            found and files.is_folder(found) != (is_folder or step != path)
        ):
            with files.reach(step) as here:
                here.rename(here.with_name(f"{step.name}.in-the-way-{os.urandom(4).hex()}"))
    if is_folder:
        files.make_folder(path)
    elif not files.status(path):
        files.write(path, b"")
    with files.opened(path, os.O_PATH) as target:
        kernel.bind(source, target, read_only=False)


def _close_folders_above(view: View) -> None:
    """They are in memory, so work that was put beside the project would vanish at exit without a word."""
    if not view.project:
        return
    scratch = view.scratch_folders()
    above = [
        path for path in reversed(view.project.parents) if path not in scratch and not view.visible(path)
    ]
    # Each needs a mount of its own, to be read-only or to stay writable below one that is.
    for path in (*scratch, *above[1:]):
        _mount(path, Kind.PINNED)
    for path in above:
        kernel.make_read_only(path)


def _cover_all(covers: dict[Path, Kind], sockets: list[Path]) -> None:
    # Root owns the host's device files, and could otherwise chmod them.
    for name in _DEVICES:
        _mount(Path("/dev", name), Kind.READ_ONLY)
    for path, kind in covers.items():
        # What is absent, as from a workspace, needs no cover.
        with suppress(*files.ABSENT):
            _mount(path, kind)
    # A read-only mount does not stop a `connect`.
    for path in sockets:
        with suppress(*files.ABSENT, PermissionError):
            if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                _mount(path, Kind.HIDDEN)


def _mount(path: Path, kind: Kind) -> None:
    with ExitStack() as handles:
        target = source = handles.enter_context(files.opened(path, os.O_PATH))
        if kind is Kind.HIDDEN:
            empty = EMPTY_FOLDER if files.is_folder(os.fstat(target)) else EMPTY_FILE
            handles.callback(os.close, source := kernel.open_path(empty))
        try:
            kernel.bind(source, target, read_only=kind is not Kind.PINNED)
        except OSError as error:
            error.filename = path
            raise
