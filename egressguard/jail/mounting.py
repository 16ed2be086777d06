"""Carrying out a jail's `operations`, in a helper process that sees nothing but the jail."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import assert_never

from egressguard.jail import EMPTY_FILE, EMPTY_FOLDER, JailError, kernel, memory
from egressguard.jail.covers import Kind
from egressguard.jail.operations import (
    STAGING,
    AddFiles,
    Bind,
    CopyOnWrite,
    Cover,
    HideSocket,
    Isolate,
    MakeReadOnly,
    Operation,
    Placing,
    Remount,
    RemoveStaging,
    Resize,
    Symlink,
)
from egressguard.workspace import files


def carry_out(operations: Sequence[Operation], namespace: int) -> None:
    """`namespace` is the jail's mount namespace. It forks, so no thread may be running. Raises JailError."""

    def enter() -> None:
        kernel.enter(namespace, os.CLONE_NEWNS)
        # Only for one of the jail's processes does its /proc have a `self`, so a second child does the work.
        with open("/proc/1/ns/pid", "rb") as processes:
            os.setns(processes.fileno(), os.CLONE_NEWPID)
        _in_child(partial(_apply_all, operations))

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


def _apply_all(operations: Sequence[Operation]) -> None:
    # Every source is opened before the first mount, which could hide it. They close when this process ends.
    held = {path: kernel.open_path(path) for path in {Path(EMPTY_FOLDER)}.union(*map(_sources, operations))}
    for operation in operations:
        _apply(operation, held)


def _sources(operation: Operation) -> list[Path]:
    match operation:
        case Bind(_, source) | AddFiles(_, source):
            return [source]
        case CopyOnWrite(path, source):
            return [path, source]
        case Remount(path) if os.path.lexists(path):
            return [path]
    return []


def _apply(operation: Operation, held: dict[Path, int]) -> None:
    match operation:
        case Resize(path, size):
            memory.resize(path, size)
        case Bind() | CopyOnWrite() | Remount() | Isolate():
            try:
                _place(operation, held)
            except OSError as error:
                raise JailError(f"cannot mount {operation.path} in the jail: {error.strerror}.") from None
        case AddFiles(path, source):
            # Without overlays, only the bundles get the CA.
            with suppress(OSError), files.opened(path, os.O_PATH) as lower:
                kernel.mount_overlay(
                    lower, f"lowerdir={_named(held[source])}:{_named(lower)}", read_only=True
                )
        case Symlink(path, target):
            with suppress(OSError), files.reach(path, make=True) as here:
                here.unlink(missing_ok=True)
                here.symlink_to(target)
        case RemoveStaging():
            kernel.unmount(STAGING)
            os.rmdir(STAGING)
        case Cover(path, kind, may_be_absent):
            with suppress(*(files.ABSENT if may_be_absent else ())):
                _cover(path, kind)
        case MakeReadOnly(path):
            kernel.make_read_only(path)
        case HideSocket(path):
            with suppress(*files.ABSENT, PermissionError):
                if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    _cover(path, Kind.HIDDEN)
        case _:
            assert_never(operation)


def _place(operation: Placing, held: dict[Path, int]) -> None:
    match operation:
        case Bind(path, source):
            _bind(held[source], path)
        case CopyOnWrite(path, source):
            _copy_on_write(held[path], held[source], path)
        case Remount(path) if path in held:
            _bind(held[path], path)
        case Isolate(path):
            # This needs a kernel and a file system with overlays. Without them the folder is only read-only.
            with suppress(OSError), files.opened(path, os.O_PATH) as lower:
                layers = f"lowerdir={_named(lower)}:{_named(held[Path(EMPTY_FOLDER)])}"
                kernel.mount_overlay(lower, layers, read_only=True)


def _named(handle: int) -> str:
    """A path to the descriptor. Unlike the real name, it has no comma or colon to escape."""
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


def _cover(path: Path, kind: Kind) -> None:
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
