"""A run's folder under the state folder. It lasts, also through a crash, until nothing in it is waiting."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from egressguard.guest.layer import LayerError, files
from egressguard.guest.layer.git.command import Git
from egressguard.guest.layer.git.names import is_repository
from egressguard.guest.layer.git.private import Agreed, PrivateGit, nested_in
from egressguard.guest.layer.overlay import record_start

_VERSION = 1


class Facts(Struct):
    """`run.json`."""

    version: int
    work: str
    overlay: bool
    git: str | None
    # By the file system's clock, in nanoseconds.
    started: int = 0
    # The folders that the jail could write to, and those in them that it could not.
    shared: list[str] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)
    # Those of `shared` where no overlay takes the writes.
    direct: list[str] = field(default_factory=list)
    repositories: dict[str, Agreed] = field(default_factory=dict)
    # What git takes commands from, outside its own folders; and the names of those within a working tree.
    git_sources: list[str] = field(default_factory=list)
    source_names: list[str] = field(default_factory=list)
    # Where a program would be found before the real `egressguard`.
    programs: list[str] = field(default_factory=list)
    # Files and folders of which the layer holds the jail's whole version.
    copied: list[str] = field(default_factory=list)
    # Folders of hooks: those of which the jail has a copy, and those, or programs, that are missing outside.
    hooks: list[str] = field(default_factory=list)
    open_hooks: list[str] = field(default_factory=list)
    # The empty folders of submodules. The jail fills a private one, which comes out after the run.
    submodules: list[str] = field(default_factory=list)
    # For each path that was the same on both sides at some time, its stamps then: inside and outside.
    settled: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    # The `.git` files and folders that were there at the start.
    markers: list[str] = field(default_factory=list)
    # False if the search for them reached its limit.
    all_found: bool = False
    # The copies, under new names, of the repositories that were moved or deleted outside during the run.
    moved: dict[str, Agreed] = field(default_factory=dict)
    # Whether `direct` has been searched for the jail's repositories since the jail last ran.
    swept: bool = False


class Layer:
    """Raises LayerError or OSError."""

    def __init__(self, folder: Path, facts: Facts) -> None:
        self.folder, self.facts = folder, facts
        self.state, self.name, self.work = folder.parent.parent, folder.name, Path(facts.work)
        self.upper, self.scratch = folder / "upper", folder / "scratch"
        self.start_file = folder / "start.sqlite"
        self._repositories: dict[Path, PrivateGit] = {}

    @classmethod
    def create(cls, state: Path, name: str, work: Path, overlay: bool, git: Path | None) -> "Layer":
        """Raises FileExistsError if the name is taken."""
        folder = _runs(state) / name
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700)
        layer = cls(folder, Facts(_VERSION, str(work), overlay, str(git) if git else None))
        layer.facts.started = folder.stat().st_ctime_ns
        layer.lock()
        layer.save()
        return layer

    @classmethod
    def load(cls, state: Path, name: str) -> "Layer":
        file = _runs(state) / name / "run.json"
        try:
            fields = json.loads(file.read_bytes())
            if fields["version"] != _VERSION:
                raise LayerError(f"{file} is from another release of egressguard. Use that one.")
            return cls(file.parent, msgspec.convert(fields, Facts))
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise LayerError(f"{file} is damaged ({error}). The run's files are still beside it.") from None

    def lock(self) -> None:
        """Until this process ends, or `unlock`."""
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise LayerError(
                f"the run {self.name} is still going, or being applied. Wait for its end."
            ) from None
        self.lock_handle = handle

    def unlock(self) -> None:
        os.close(self.lock_handle)

    def in_use(self) -> bool:
        with suppress(LayerError):
            self.lock()
            self.unlock()
            return False
        return True

    def save(self) -> None:
        # The standard library's JSON, as it can hold a file name that is not UTF-8.
        with files.replacing(self.folder / "run.json") as fresh:
            files.fill(fresh, json.dumps(self.facts, default=msgspec.structs.asdict).encode(), flush=True)

    def remove(self) -> None:
        """Renamed first, since half a layer would read as a list of deletions."""
        doomed = self.folder.with_name(f".{self.name}.{os.urandom(4).hex()}")
        self.folder.rename(doomed)
        files.remove_tree(doomed)

    def copy_of(self, path: Path) -> Path:
        return self.folder / "copies" / path.relative_to("/")

    def copy_whole(self, folder: Path) -> None:
        files.make_folder(copy := self.copy_of(folder))
        self.facts.hooks.append(str(folder))
        if str(folder) in self.facts.copied:
            # The run carries on, with what it changed there before.
            return
        for name, found in files.walk(folder):
            if files.is_folder(found):
                files.make_folder(copy / name)
            elif files.is_plain(found) or files.is_link(found):
                with files.replacing(copy / name) as fresh:
                    files.fill_like(fresh, folder / name, found)
        for name in ("", *(name for name, _ in files.walk(copy))):
            stamps = [files.stamp(files.status(side / name)) for side in (copy, folder)]
            self.facts.settled[str(folder / name)] = (stamps[0], stamps[1])
        self.facts.copied.append(str(folder))

    def forget(self, path: Path) -> None:
        """What a mount kept from the jail is gone from outside, so the jail can make its own there."""
        facts, aside = self.facts, path.with_name(f"{path.name}.moved-{os.urandom(4).hex()}")
        facts.closed = [name for name in facts.closed if name != str(path)]
        if str(path) not in (*facts.markers, *facts.repositories, *facts.hooks):
            self.save()
            return
        gone = [Path(name) for name in facts.repositories if Path(name).is_relative_to(path)]
        for real in gone:
            facts.moved[str(aside / real.relative_to(path))] = facts.repositories.pop(str(real))
            self._repositories.pop(real, None)
        facts.settled = {name: v for name, v in facts.settled.items() if not Path(name).is_relative_to(path)}
        facts.open_hooks += [name for name in facts.hooks if Path(name).is_relative_to(path)]
        for names in (facts.copied, facts.markers, facts.closed, facts.hooks):
            names[:] = [name for name in names if not Path(name).is_relative_to(path)]
        with suppress(*files.ABSENT), files.reach(self.copy_of(path)) as here:
            here.rename(here.with_name(aside.name))
        self.save()
        for real in gone:
            files.remove_tree(self._base(real))

    def _base(self, real: Path) -> Path:
        return self.folder / "base" / hashlib.sha256(os.fsencode(real)).hexdigest()[:16]

    def holds_work(self) -> bool:
        """More than hooks and settings: files or commits that a later run would miss."""
        return self.facts.overlay or not self.facts.swept or any(self.folder.glob("base/*/quarantine"))

    def prepare_overlay(self) -> None:
        if not self.upper.exists():
            record_start(self.work, self.start_file)
            self.scratch.mkdir()
            self.upper.mkdir()
            self.upper.chmod(self.work.stat().st_mode & 0o7777)

    def programs(self) -> list[Path]:
        """As the links on the way lead now."""
        return [Path(os.path.realpath(path.parent), path.name) for path in map(Path, self.facts.programs)]

    def is_direct(self, path: Path) -> bool:
        """Whether the nearest shared folder above it has no overlay."""
        above = (name for name in map(str, (path, *path.parents)) if name in self.facts.shared)
        return next(above, None) in self.facts.direct

    def is_shared_folder(self, path: Path) -> bool:
        facts = self.facts
        # The nearest decides: a writable folder may lie in a read-only mount.
        above = (name for name in map(str, (path, *path.parents)) if name in (*facts.shared, *facts.closed))
        if next(above, None) in (None, *facts.closed) or any(map(path.is_relative_to, facts.repositories)):
            return False
        sides = [path]
        if self.facts.overlay and path.is_relative_to(self.work):
            sides.insert(0, self.upper / path.relative_to(self.work))
        return files.is_folder(next(filter(None, map(files.status, sides)), None))

    def git_obeys(self, name: str) -> bool:
        # With one of these, the folder that holds it can be a bare repository.
        if name.rpartition("/")[2] in ("HEAD", "commondir"):
            return True
        sources = self.facts.source_names
        return any(f"{name}/".startswith(f"{each}/") or each.startswith(f"{name}/") for each in sources)

    def is_git_folder(self, path: Path) -> bool:
        return path in self._repositories or str(path) in self.facts.repositories

    def repository(self, real: Path, copy: Path | None = None) -> PrivateGit:
        """One that is not known yet counts as made by the jail."""
        if real not in self._repositories:
            facts = self.facts
            agreed = facts.repositories.get(str(real)) or facts.moved.get(str(real)) or Agreed(new=True)
            is_worktree = real.parent.name == "worktrees" and self.is_git_folder(real.parent.parent)
            parent = self.repository(real.parent.parent) if is_worktree else None
            owner = parent and (parent.owner or parent)
            self._repositories[real] = PrivateGit(
                real, copy or self.copy_of(real), self._base(real), agreed, Git(facts.git), self, owner
            )
        return self._repositories[real]

    def repositories(
        self, made: Iterable[Path] = (), clashes: list[PrivateGit] | None = None
    ) -> Iterator[PrivateGit]:
        """Parents first. `made` are the git folders in the overlay. Those with no room go to `clashes`."""
        known = self.facts.repositories
        waiting = [self.repository(real, self.upper / real.relative_to(self.work)) for real in made]
        waiting += [self.repository(real) for real in map(Path, known) if files.status(self.copy_of(real))]
        seen = set()
        while waiting:
            repository = waiting.pop(0)
            real = repository.real
            if real in seen:
                continue
            seen.add(real)
            if str(real) not in known and not self._has_room_for(real):
                if clashes is not None:
                    clashes.append(repository)
                continue
            yield repository
            waiting += [
                self.repository(real / name, repository.copy / name) for name in nested_in(repository.copy)
            ]

    def _has_room_for(self, real: Path) -> bool:
        """A new repository must not be poured into one outside, where its refs would be other files."""
        known = list(map(Path, self.facts.repositories))
        if is_repository(real) or any(
            each.is_relative_to(real) for each in known if not self.facts.repositories[str(each)].new
        ):
            return False
        if not any(map(real.is_relative_to, known)):
            return True
        nearest = next(each for each in real.parents if each in known or is_repository(each))
        return real.relative_to(nearest).parts[0] in ("modules", "worktrees")

    def sync(self, repository: PrivateGit, *, reviewed: bool) -> list[str]:
        """For good, once the jail has ended."""
        self.facts.repositories[str(repository.real)] = repository.agreed
        # Or nothing might seem to wait after a failure, and the layer would go with what comes last.
        repository.agreed.unfinished = True
        self.save()
        try:
            notes = repository.sync(self.name, live=False, reviewed=reviewed)
            repository.agreed.unfinished = False
        finally:
            self.save()
        return notes


def _runs(state: Path) -> Path:
    return Path(os.path.realpath(state)) / "runs"


def layer_names(state: Path) -> list[str]:
    return [name for name in files.listing(_runs(state)) if not name.startswith(".")]


def layers(state: Path) -> list[Layer]:
    """The latest first, and without those that cannot be read."""
    found = []
    for name in layer_names(state):
        with suppress(LayerError, OSError):
            found.append(Layer.load(state, name))
    return sorted(found, key=lambda layer: -layer.facts.started)
