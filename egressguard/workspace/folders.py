"""The workspaces in the state folder: finding, locking and removing them.

workspaces/NAME/workspace.json    the record
                files/            the copy, with its private git folders. The jail writes here
                overlays/ID/      what the jail wrote in a dependency folder
                history/ID/       a repository's objects, and the commits received. The jail reads this
                store/            our snapshots. The jail never sees this
workspaces/.trash/                what was discarded, for seven days
"""

import fcntl
import hashlib
import json
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import msgspec

from egressguard.config.places import default_state
from egressguard.workspace import WorkspaceError, files
from egressguard.workspace.git import Git
from egressguard.workspace.record import VERSION, Record
from egressguard.workspace.trees import Store

UNDO_SECONDS = 7 * 24 * 3600
_RECORD = "workspace.json"


def folder_id(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _read_record(folder: Path) -> Record:
    file = folder / _RECORD
    try:
        # The standard library's JSON can hold a file name that is not UTF-8.
        fields = json.loads(file.read_bytes())
        if fields["version"] != VERSION:
            raise WorkspaceError(f"{file} is from a later release of egressguard. Use that release.")
        return msgspec.convert(fields, Record)
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise WorkspaceError(f"{file} is damaged ({error}). The run's files are in {folder}/files.") from None


class Workspace:
    """Each method raises WorkspaceError or OSError."""

    def __init__(self, shelf: "Workspaces", folder: Path, record: Record) -> None:
        self.all, self.folder, self.record = shelf, folder, record
        self.project = Path(record.project)
        self._claim: int | None = None

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def copy(self) -> Path:
        return self.folder / "files"

    @cached_property
    def git(self) -> Git:
        return self.all.git_for(self.project)

    @property
    def store(self) -> Store:
        return Store(self.git, self.folder)

    def history(self, prefix: str) -> Path:
        return self.folder / "history" / folder_id(prefix)

    def overlay(self, path: str) -> Path:
        return self.folder / "overlays" / folder_id(path)

    def command(self, *words: str) -> str:
        """An `egressguard changes` command for this workspace, to print as advice."""
        return self.all.command(self.name, *words)

    def save(self) -> None:
        text = json.dumps(self.record, default=msgspec.structs.asdict)
        files.write(self.folder / _RECORD, text.encode(), flush=True)

    def try_claim(self) -> bool:
        """Keeps other runs, applies and discards out, until `release` or the end of this process."""
        if self._claim is None:
            handle = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(handle)
                return False
            self._claim = handle
        return True

    def claim(self) -> None:
        if not self.try_claim():
            raise WorkspaceError(
                f"the run {self.name} is still going. Wait for its end, or take its work so far with: "
                + self.command("--branch")
            )

    def release(self) -> None:
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None

    def in_use(self) -> bool:
        """Whether another process has claimed it."""
        if self._claim is not None:
            return False
        is_free = self.try_claim()
        self.release()
        return not is_free

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held while the store or the record is used, which `changes` may do beside a run."""
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.record = _read_record(self.folder)
            yield

    def move(self, folder: Path) -> None:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder = self.folder.rename(folder)

    def rename(self, name: str) -> None:
        self.move(self.all.folder / name)
        self.record.name = name
        self.save()

    @property
    def in_trash(self) -> bool:
        return self.folder.parent == self.all.trash

    def can_undo(self) -> bool:
        record = self.record
        return bool(record.applied or record.discarded) and time.time() - record.acted < UNDO_SECONDS

    def move_to_trash(self) -> None:
        self.move(self.all.trash / f"{self.name}.{os.urandom(4).hex()}")

    def remove(self) -> None:
        """It is renamed first, since half a workspace would read as a list of deletions."""
        self.move(self.all.trash / f".removed-{os.urandom(4).hex()}")
        # What cannot be removed now is tried again by `empty_trash`.
        with suppress(OSError):
            files.remove_tree(self.folder)

    def size(self) -> int:
        """The bytes that removing it would free. Objects that the user's repository shares are left out."""
        total, folders = 0, [self.folder]
        while folders:
            # The kernel closes an overlay's scratch folder to us, and the jail can close any of its own.
            with suppress(OSError):
                for name, found in files.listing(folder := folders.pop()).items():
                    folders += [folder / name] if files.is_folder(found) else []
                    total += found.st_blocks * 512 if found.st_nlink == 1 or files.is_folder(found) else 0
        return total


class Workspaces:
    """Those of one state folder. `shared` holds the folders that a jail can write to in place."""

    def __init__(self, state: Path, syscall_filter: Callable[[], int], shared: Iterable[Path] = ()) -> None:
        self.state = Path(os.path.realpath(state))
        self.folder = self.state / "workspaces"
        self.trash = self.folder / ".trash"
        self._filter, self._shared = syscall_filter, list(shared)
        self._gits: dict[Path, Git] = {}

    def git_for(self, project: Path) -> Git:
        return self._gits.setdefault(project, Git(self._filter, [project, self.state, *self._shared]))

    def state_flags(self) -> list[str]:
        return [] if str(self.state) == os.path.realpath(default_state()) else ["--state", str(self.state)]

    def command(self, *words: str) -> str:
        return shlex.join(["egressguard", "changes", *words, *self.state_flags()])

    def names(self) -> list[str]:
        return [name for name in files.listing(self.folder) if not name.startswith(".")]

    def load(self, name: str) -> Workspace:
        record = _read_record(self.folder / name)
        # A crash may have come between the two steps of a rename.
        record.name = name
        return Workspace(self, self.folder / name, record)

    def listed(self, *, with_trash: bool = False) -> list[Workspace]:
        """The last used comes first. Those that cannot be read are left out."""
        found = []
        for name in self.names():
            with suppress(WorkspaceError, OSError):
                found.append(self.load(name))
        for name in files.listing(self.trash) if with_trash else ():
            with suppress(WorkspaceError, OSError):
                if not name.startswith("."):
                    found.append(Workspace(self, self.trash / name, _read_record(self.trash / name)))
        return sorted(found, key=lambda each: -each.record.used)

    @contextmanager
    def choosing(self) -> Iterator[None]:
        """Held by one process at a time, so that runs which start together get different workspaces."""
        for each in (self.state, self.folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.opened(self.folder) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield

    def create(self, name: str, project: Path) -> Workspace:
        """An empty workspace, already claimed. It gets its name only then, so no other run can take it."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        (folder := self.folder / f".new-{os.urandom(4).hex()}").mkdir(mode=0o700)
        workspace = Workspace(self, folder, Record(VERSION, name, str(project), time.time(), time.time()))
        try:
            workspace.claim()
            workspace.save()
            workspace.move(self.folder / name)
        except OSError:
            files.remove_tree(folder)
            raise
        return workspace

    def empty_trash(self) -> None:
        """Removes what is too old for --undo, and what an interrupted removal left."""
        for name in files.listing(self.trash):
            with suppress(WorkspaceError, OSError):
                folder = self.trash / name
                if name.startswith("."):
                    files.remove_tree(folder)
                elif time.time() - (record := _read_record(folder)).acted > UNDO_SECONDS:
                    Workspace(self, folder, record).remove()
