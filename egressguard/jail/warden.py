"""Mounting the covers, and mounting them again when a save from outside removes one.

The warden is a process that shares the jail's mounts and not its process ids, so the jail cannot reach it.
"""

import fcntl
import os
import select
import signal
import socket
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from egressguard.jail import EMPTY_FILE, EMPTY_FOLDER, JailError, kernel
from egressguard.jail.covers import Cover, Kind
from egressguard.jail.placing import place_all
from egressguard.jail.plan import Plan, is_rotated, rotated_beside
from egressguard.jail.view import real

READY, FAILED = b"r", b"f"

_TICK_SECONDS = 0.2
# How long an editor may take to put a file in place and close it.
_SAVE_SECONDS = 2.0
_ARRIVAL = kernel.CREATE | kernel.MOVED_TO
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")


def start(plan: Plan, namespace: int, processes: Sequence[int]) -> tuple[int, socket.socket]:
    """The warden's id, and the line on which it reports. If it fails, it kills `processes` first."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    parent = os.getpid()
    if not (pid := os.fork()):
        _serve(plan, namespace, processes, parent, theirs)
    theirs.close()
    return pid, ours


def _serve(
    plan: Plan, namespace: int, processes: Sequence[int], parent: int, line: socket.socket
) -> NoReturn:
    def report(kind: bytes, text: str = "") -> None:
        with suppress(OSError):
            line.send(kind + os.fsencode(text), socket.MSG_DONTWAIT)

    handles = []
    try:
        os.setsid()
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        handles = [kernel.hold_process(pid) for pid in processes]
        warden = _Warden(plan)
        kernel.enter(namespace, os.CLONE_NEWNS)
        # After the change of credentials, which would clear it.
        kernel.die_with(parent)
        warden.mount_all()
        report(READY)
        warden.keep(line)
    except JailError as error:
        report(FAILED, str(error))
    except OSError as error:
        place = f" {error.filename}" if error.filename else ""
        report(FAILED, f"cannot protect{place}: {error.strerror}. The jail needs Linux 5.12 or later.")
    finally:
        for handle in handles:
            with suppress(OSError):
                kernel.kill_held(handle)
        os._exit(1)


class _Save:
    """A file that the guard reads is being replaced. Until its cover is back, the jail can write to it."""

    def __init__(self) -> None:
        self.deadline = time.monotonic() + _SAVE_SECONDS
        self.versions = 0
        self._modified = False

    def count(self, event: int) -> None:
        finished = event & kernel.MOVED_TO or (event & kernel.CLOSE_WRITE and self._modified)
        if finished or (self.versions and event & kernel.MODIFY):
            self.versions += 1
        self._modified = bool(event & kernel.MODIFY)


class _Warden:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._covers = plan.mounted_covers
        self._watched = {path: cover for path, cover in self._covers.items() if cover.watched}
        self._saves: dict[Path, _Save] = {}
        self._host = kernel.open_path("/")
        self._files = {path for path in self._watched if os.path.isfile(path) and not os.path.islink(path)}
        # It lists the sockets of the caller's network namespace, and so none that the jail makes.
        self._host_sockets = open("/proc/net/unix", "rb", buffering=0)  # noqa: SIM115
        self._socket_paths: dict[bytes, Path | None] = {}
        # While the host's own links can still be followed.
        self._listed_sockets()
        self._inotify = kernel.Inotify()

    def mount_all(self) -> None:
        place_all(self._plan.view)
        self._empty_file, self._empty_folder = kernel.open_path(EMPTY_FILE), kernel.open_path(EMPTY_FOLDER)
        # Root owns the host's device files, and could otherwise chmod them.
        for name in _DEVICES:
            self._mount(Path("/dev", name), Kind.READ_ONLY)
        covers = self._plan.covers
        live = {path.parent for path, cover in self._watched.items() if cover.live}
        for folder in {path.parent for path in (*self._watched, *covers.logs)}:
            more = (
                kernel.MODIFY | kernel.CLOSE_WRITE | kernel.MOVED_FROM | kernel.DELETE
                if folder in live
                else 0
            )
            with suppress(FileNotFoundError, PermissionError):
                self._inotify.watch(folder, _ARRIVAL | more)
        for path, cover in self._covers.items():
            with ExitStack() as stack:
                if not cover.live:
                    stack.enter_context(suppress(FileNotFoundError))
                self._mount(path, cover.kind)
        self._hide_sockets([*self._plan.sockets, *self._listed_sockets()])
        self._hide_rotated_logs()

    def _hide_rotated_logs(self) -> None:
        """Listed now, as the guard may have compressed one since the plan was made."""
        for log in self._plan.covers.logs:
            for path in rotated_beside(log):
                with suppress(FileNotFoundError):
                    if stat.S_ISREG(path.lstat().st_mode) and not kernel.is_mount_point(path):
                        self._mount(path, Kind.HIDDEN)

    def _mount(self, path: Path, kind: Kind) -> None:
        target = kernel.open_path(path)
        try:
            source = target
            if kind is Kind.HIDDEN:
                source = self._empty_folder if stat.S_ISDIR(os.fstat(target).st_mode) else self._empty_file
            kernel.bind(source, target, read_only=kind is not Kind.PINNED)
        except OSError as error:
            error.filename = path
            raise
        finally:
            os.close(target)

    def _listed_sockets(self) -> list[Path]:
        """Those that are bound now, in a place that the jail sees."""
        self._host_sockets.seek(0)
        names = {line.partition(b" /")[2] for line in self._host_sockets.readall().split(b"\n")} - {b""}
        known = self._socket_paths
        self._socket_paths = {name: known[name] if name in known else self._seen_at(name) for name in names}
        return [path for path in self._socket_paths.values() if path]

    def _seen_at(self, name: bytes) -> Path | None:
        path = real(Path("/", os.fsdecode(name)))
        return path if self._plan.view.visible(path) else None

    def _hide_sockets(self, paths: Iterable[Path]) -> None:
        """A read-only mount does not stop a `connect`."""
        view = self._plan.view
        for host_path in paths:
            for path in view.places(host_path) if host_path not in view.asked else ():
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                        self._mount(path, Kind.HIDDEN)

    def keep(self, line: socket.socket) -> NoReturn:
        """More pipes to hide are named on `line`."""
        covers = self._plan.covers
        poll = select.poll()
        poll.register(self._inotify.fd, select.POLLIN)
        poll.register(line, select.POLLIN)
        due = 0.0
        while True:
            poll.poll(10 if self._saves else _TICK_SECONDS * 1000)
            with suppress(BlockingIOError):
                self._hide_sockets([Path(os.fsdecode(line.recv(64 * 1024, socket.MSG_DONTWAIT)))])
            changed = self._read_events()
            # Events can be lost, so everything is looked at now and then.
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK_SECONDS
                changed |= set(self._watched)
                self._hide_rotated_logs()
                with suppress(OSError):
                    self._hide_sockets(self._listed_sockets())
            for path in sorted(changed | set(self._saves)):
                if path in self._watched:
                    self._restore(path, self._watched[path])
            if any(is_rotated(path.name, log) for log in covers.logs for path in changed):
                self._hide_rotated_logs()

    def _read_events(self) -> set[Path]:
        changed = set()
        for path, event in self._inotify.events():
            cover = self._watched.get(path)
            if event & (_ARRIVAL | kernel.MOVED_FROM | kernel.DELETE):
                changed.add(path)
                if cover and cover.live:
                    self._saves.setdefault(path, _Save())
            if path in self._saves:
                self._saves[path].count(event)
        return changed

    def _restore(self, path: Path, cover: Cover) -> None:
        present = True
        try:
            if not kernel.is_mount_point(path):
                if cover.live:
                    self._saves.setdefault(path, _Save())
                still_a_file = stat.S_ISREG(path.lstat().st_mode) and path in self._files
                if not still_a_file and (cover.live or path in self._plan.covers.logs):
                    _breach(path, "was replaced, and what it leads to now is not protected")
                self._mount(path, cover.kind)
        except (FileNotFoundError, NotADirectoryError):
            present = False
        if save := self._saves.get(path):
            settled = present and self._has_no_writer(path)
            late = self._read_events()
            if save.versions > 1 or (not settled and time.monotonic() > save.deadline):
                _breach(path, "was removed or replaced, and the jail may have written to it")
            if settled and path not in late:
                del self._saves[path]

    def _has_no_writer(self, path: Path) -> bool:
        """A descriptor or a hard link from before the cover would outlast it."""
        try:
            handle = os.open(
                path.relative_to("/"), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=self._host
            )
        except OSError:
            return False
        try:
            # The kernel grants a read lease only while nobody has the file open for writing.
            with suppress(PermissionError):
                fcntl.fcntl(handle, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return os.fstat(handle).st_nlink == 1
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            os.close(handle)


def _breach(path: Path, what: str) -> NoReturn:
    raise JailError(f"{path} {what}, so the run was ended. Check it, and keep it in a folder of its own.")
