"""Putting folders in places that are not their own: overlays, private copies, a lasting home.

Bubblewrap makes its mount points while it can still see the host, so it must not make them in a folder where
an earlier jail may have left links. It only brings each source to `STAGING`. The warden, which sees nothing
but the jail, moves them from there, and removes `STAGING` before the command starts.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.jail import EMPTY_FOLDER, JailError, kernel
from egressguard.jail.view import Placement, View

STAGING = "/run/egressguard-staging"


def staging_arguments(view: View) -> Iterator[str]:
    yield from ("--tmpfs", STAGING)
    for number, placement in enumerate(view.placed.values()):
        yield from (
            "--bind" if placement.writable else "--ro-bind",
            str(placement.source),
            f"{STAGING}/{number}",
        )


def place_all(view: View) -> None:
    """Called in the jail's mount namespace. Raises JailError or OSError.

    A child among the jail's processes does the work, since only for such a one does its /proc have a `self`.
    """
    with open("/proc/1/ns/pid", "rb") as namespace:
        os.setns(namespace.fileno(), os.CLONE_NEWPID)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _place_all(view)
            os._exit(0)
        except Exception as error:
            os.write(writer, os.fsencode(str(error)))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        said = os.fsdecode(pipe.read())
    if os.waitpid(child, 0)[1]:
        raise JailError(said or "the jail's folders could not be mounted.")


def _place_all(view: View) -> None:
    with ExitStack() as handles:

        def hold(path: Path | str) -> int:
            handles.callback(os.close, handle := kernel.open_path(path))
            return handle

        sources = {place: hold(f"{STAGING}/{number}") for number, place in enumerate(view.placed)}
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
                if path in view.placed:
                    _place(view.placed[path], sources[path], path)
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
            with suppress(OSError), files.replacing(path) as fresh:
                fresh.unlink()
                fresh.symlink_to(target)
    kernel.unmount(STAGING)
    os.rmdir(STAGING)


def _named(handle: int) -> str:
    """Also spares escaping the commas and colons of a real name."""
    return f"/proc/self/fd/{handle}"


def _place(placement: Placement, source: int, path: Path) -> None:
    if not placement.overlay:
        _bind(source, path)
        return
    layer = _named(source)
    with files.opened(path, os.O_PATH) as lower:
        try:
            kernel.mount_overlay(
                lower, f"lowerdir={_named(lower)},upperdir={layer}/upper,workdir={layer}/scratch"
            )
        except OSError as error:
            raise JailError(
                f"the kernel refuses an overlay on {path} ({error.strerror}). "
                "Nothing may be mounted below it, and the state folder must be on a local file system "
                "such as ext4, XFS or Btrfs. Choose another --state, or pass --no-overlay."
            ) from None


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
