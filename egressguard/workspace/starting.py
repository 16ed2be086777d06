"""Choosing the workspace for a run, and filling it or bringing it up to date."""

import os
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from egressguard.workspace import Conflict, WorkspaceError, files
from egressguard.workspace.commits import TAGS
from egressguard.workspace.folders import Workspace, Workspaces
from egressguard.workspace.git import DEPENDENCY_FOLDERS
from egressguard.workspace.git_folder import copy_git_folder, share_history
from egressguard.workspace.operation import finish_unfinished
from egressguard.workspace.project import Listing, UsersRepository, has_repository, list_project
from egressguard.workspace.review import Work
from egressguard.workspace.trees import differences, entries
from egressguard.workspace.writing import modes_of, write_tree

MOST_FILES, MOST_BYTES = 250_000, 5 * 1000**3
_SECONDS_BETWEEN_REPORTS = 2

type Say = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Request:
    """What one run asks of its workspace. Paths count from the top of the project."""

    excluded: Collection[str] = ()
    included: Sequence[str] = ()
    # Whether the workspace was named, so that the run goes on even if it cannot be brought up to date.
    insist: bool = False
    # They were built for this machine, so they are of no use in a container.
    with_dependency_folders: bool = True


def choose(
    workspaces: Workspaces, project: Path, name: str, say: Say, *, named: bool, fresh: bool
) -> Workspace:
    """A claimed workspace. It has the given name, unless it holds the work of the folder's last run."""
    workspaces.empty_trash()
    with workspaces.choosing():
        return _choose(workspaces, project, name, say, named=named, fresh=fresh)


def _choose(
    workspaces: Workspaces, project: Path, name: str, say: Say, *, named: bool, fresh: bool
) -> Workspace:
    here = [each for each in workspaces.listed(with_trash=True) if each.project == project]
    chosen = None
    if name in workspaces.names():
        chosen, name = _named(workspaces.load(name), project, say, fresh=fresh)
    elif here and not named and not fresh and not here[0].in_trash:
        if here[0].try_claim():
            chosen = here[0]
            with chosen.locked():
                if not chosen.record.waiting and not chosen.record.delivered_work:
                    chosen.rename(name)
        else:
            say(f"the run {here[0].name} is still going in this folder, so this one gets its own workspace.")
    is_extra = not chosen and not named and any(not each.in_trash for each in here[:1])
    chosen = chosen or workspaces.create(name, project)
    with chosen.locked():
        chosen.record.disposable = fresh or is_extra
        chosen.save()
    others = (each for each in here if each.record.waiting and not each.in_trash and each.name != chosen.name)
    if other := next((each for each in others if each.folder.exists() and not each.in_use()), None):
        say(f"this run does not see the work that waits in {other.name}. See: {other.command()}")
    return chosen


def _named(existing: Workspace, project: Path, say: Say, *, fresh: bool) -> tuple[Workspace | None, str]:
    name, spare = existing.name, f"{existing.name[:57]}-{os.urandom(3).hex()}"
    if not existing.try_claim():
        say(f"the run {name} is still going, so this one gets its own workspace, named {spare}.")
        return None, spare
    if existing.project == project and not fresh:
        return existing, name
    if existing.project != project and existing.record.waiting:
        raise WorkspaceError(
            f"an earlier run named {name} has work waiting in {existing.project}. "
            f"Choose another --name, or see: {existing.command()}"
        )
    with existing.locked():
        existing.rename(spare)
    existing.release()
    say(f"the earlier workspace of this name is kept as {spare}.")
    return None, name


def prepare(workspace: Workspace, request: Request, say: Say) -> None:
    """Raises Conflict if waiting work stands in the way, and has then changed nothing."""
    with workspace.locked():
        record = workspace.record
        if record.base:
            for note in finish_unfinished(workspace):
                say(note)
        else:
            _start_empty(workspace)
        listing = list_project(workspace.git, workspace.project, request.excluded, workspace.store.folder)
        _refuse_too_large(workspace, listing)
        if not record.base:
            _fill(workspace, listing, request, say)
        else:
            try:
                _update(workspace, listing, request, say)
            except WorkspaceError as error:
                if not request.insist:
                    raise Conflict(str(error)) from None
                say(f"carrying on with {workspace.name} as it was, without your later changes: {error}.")
                # What this run hides is covered in the jail, and keeps the version that it had.
                record.excluded = sorted({*record.excluded, *request.excluded})
                held = entries(workspace.store.git, record.base)
                hidden = {path: "" for path in held if files.is_within(path, request.excluded)}
                record.base = workspace.store.patch(record.base, hidden)
        _include(workspace, listing, request)
        signs = (each.setting("commit.gpgsign") for each in listing.repositories.values())
        if any((value or "false").lower() not in ("false", "no", "off", "0") for value in signs):
            say("you sign your commits, but the jail has no key, so commits made there are unsigned.")
        # If the run is killed, nothing else will say that work may be waiting.
        record.waiting, record.used = True, time.time()
        workspace.save()


def choices(workspace: Workspace, conflict: Conflict) -> str:
    state = workspace.all.state_flags()
    rows = [
        ("put it on a branch", workspace.command("--branch")) if workspace.record.repositories else None,
        ("read it", workspace.command("--diff")),
        ("drop it", workspace.command("--discard")),
        (
            "carry on without your changes",
            shlex.join(["--name", workspace.name, *state]) + " on this command",
        ),
        ("leave it waiting and start anew", "--fresh on this command"),
    ]
    lines = "".join(f"\n  {what + ':':<33} {how}" for what, how in filter(None, rows))
    return f"the work that waits in {workspace.name} cannot be brought up to date: {conflict}. You can{lines}"


def _start_empty(workspace: Workspace) -> None:
    """An earlier first copy may have been cut off."""
    for name in ("files", "store", "history"):
        files.remove_tree(workspace.folder / name)
        (workspace.folder / name).mkdir()
    workspace.copy.chmod(workspace.project.stat().st_mode & 0o777 | 0o700)
    if has_repository(workspace.project):
        object_format = UsersRepository(workspace.git, workspace.project).object_format
        workspace.git.create(workspace.history(""), object_format)
        workspace.store.create(object_format, workspace.history(""))
    else:
        workspace.store.create("sha1", None)


def _refuse_too_large(workspace: Workspace, listing: Listing) -> None:
    count, size = len(listing.files), sum(listing.files.values())
    if count > MOST_FILES or size > MOST_BYTES:
        why = f"the limit is {MOST_FILES:,} files and {MOST_BYTES // 1000**3} GB"
    elif not workspace.record.base and size > shutil.disk_usage(workspace.folder).free:
        why = f"{workspace.all.state} has too little free space"
    else:
        return
    weights: Counter[str] = Counter()
    for path, each in listing.files.items():
        weights[path.partition("/")[0]] += 1 if count > MOST_FILES else each
    raise WorkspaceError(
        f"{workspace.project} is too large to copy: it has {count:,} files and {size / 1000**3:.1f} GB, and "
        f"{why}. Leave out the largest part with {_hiding(workspace, weights.most_common(1)[0][0])}, or work "
        "in place with --no-overlay."
    )


def _hiding(workspace: Workspace, path: str) -> str:
    """By its whole path, since the run may start in a folder below the project's top."""
    return shlex.join(["--hide", str(workspace.project / path)])


def _fill(workspace: Workspace, listing: Listing, request: Request, say: Say) -> None:
    project, copy, store = workspace.project, workspace.copy, workspace.store
    for prefix, repository in listing.repositories.items():
        workspace.record.repositories[prefix] = repository.state
        share_history(workspace, prefix, repository)
    for folder in sorted({parent for path in listing.files for parent in files.parents(path)}):
        os.mkdir(f"{copy}/{folder}")
    copied, due = [], time.monotonic() + _SECONDS_BETWEEN_REPORTS
    for path in listing.files:
        try:
            files.copy(f"{project}/{path}", f"{copy}/{path}")
            copied.append(path)
        except FileNotFoundError:
            continue
        except PermissionError:
            fix = f"Leave it out with: {_hiding(workspace, path)}"
            raise WorkspaceError(f"{project / path} cannot be read. {fix}") from None
        if time.monotonic() > due:
            say(f"copying the project: {len(copied):,} of {len(listing.files):,} files.")
            due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
    # No jail has had this copy yet.
    base = store.snapshot(copy, copied, store.folder / "copy-index", trusted=True)
    for prefix, repository in listing.repositories.items():
        copy_git_folder(workspace, prefix, repository, listing.withheld, {})
    _note_start(workspace, listing, request, base)


def _note_start(workspace: Workspace, listing: Listing, request: Request, base: str) -> None:
    record = workspace.record
    record.base, record.excluded, record.began = base, sorted(request.excluded), time.time()
    record.ignored, record.ignore_files = listing.ignored, listing.ignore_files
    record.ignore_lists = listing.ignore_lists
    for folder in listing.folders:
        _make_folder(workspace, folder)


def _make_folder(workspace: Workspace, folder: str) -> bool:
    """Unless the jail has left something else in its place."""
    try:
        files.make_folder(workspace.copy / folder)
    except (NotADirectoryError, PermissionError):
        return False
    return True


def _kept_git_folders(work: Work, listing: Listing) -> set[str]:
    """The prefixes of the git folders that hold waiting commits. Git folders are never merged."""
    kept = set()
    for prefix, commits in work.repositories.items():
        yours = listing.repositories.get(prefix)
        position = yours and (yours.state.branch, yours.state.commit)
        has_moved = position != (commits.start and (commits.start.branch, commits.start.commit))
        # A submodule that the jail added keeps its commits in the git folder above it.
        inner = (
            each for each in work.repositories.values() if each.prefix.startswith(prefix) and not each.start
        )
        has_commits = (
            commits.log or commits.head_moved or commits.problem or any(each.waiting for each in inner)
        )
        if has_commits and has_moved:
            raise Conflict(f"it has commits, and your branch in {work.workspace.project / prefix} has moved")
        if has_commits or (commits.waiting and not has_moved):
            kept.add(prefix)
    return kept


def _update(workspace: Workspace, listing: Listing, request: Request, say: Say) -> None:
    record, store, copy = workspace.record, workspace.store, workspace.copy
    for path in set(record.excluded).difference(request.excluded):
        # An earlier --mount of a file has left its empty mount point.
        if (found := files.status(copy / path)) and files.is_plain(found) and not found.st_size:
            files.remove(copy / path)
    # The two snapshots have separate indexes, and each mostly waits for git, so they are taken together.
    with ThreadPoolExecutor(1) as pool:
        snapshot = pool.submit(
            store.snapshot, workspace.project, listing.files, store.folder / "project-index"
        )
        work = Work(workspace, listing.files)
    yours = snapshot.result()
    kept = _kept_git_folders(work, listing)
    merged = store.merge(record.base, yours, work.tree)
    paths = [each.path for each in differences(store.git, work.tree, merged)]
    for folder in {parent for path in paths for parent in files.parents(path)}:
        if (found := files.status(copy / folder)) and files.is_folder(found):
            files.set_mode(copy / folder, found.st_mode & 0o777 | 0o700)
    write_tree(store, copy, (work.tree, merged), modes_of(workspace.project, paths))
    _note_start(workspace, listing, request, yours)
    for prefix in record.repositories.keys() - listing.repositories.keys() - kept:
        files.remove_tree(copy / prefix / ".git")
        del record.repositories[prefix]
    for prefix, repository in listing.repositories.items():
        if prefix not in kept and _make_folder(workspace, prefix):
            record.repositories[prefix] = repository.state
            share_history(workspace, prefix, repository)
            tags = work.repositories[prefix].changed(TAGS) if prefix in work.repositories else {}
            copy_git_folder(workspace, prefix, repository, listing.withheld, tags)
    if applied := record.applied:
        # A git folder that was copied afresh no longer holds the delivered work, so --undo must leave it.
        still_held = {*kept, *applied.created}
        applied.moves = [each for each in applied.moves if each.checked_out or each.prefix in still_held]
    if kept or merged != yours:
        say(f"continuing the work that waits in {workspace.name}. To start without it, pass --fresh.")
    else:
        record.delivered_work = ""


def _include(workspace: Workspace, listing: Listing, request: Request) -> None:
    """Brings in the ignored files and folders that this run gets, and takes away those of the last run."""
    record, store, project, copy = workspace.record, workspace.store, workspace.project, workspace.copy
    ignored = {path.rstrip("/") for path in listing.ignored}
    wanted = [path for path in request.included if files.is_within(path, ignored)]
    wanted += (each for path in request.included for each in ignored if each.startswith(f"{path}/"))
    folders = set(wanted)
    if request.with_dependency_folders:
        folders.update(path for path in ignored if os.path.basename(path) in DEPENDENCY_FOLDERS)
    folders = {path for path in folders if files.is_folder(files.status(project / path))}
    record.overlays = []
    for folder in sorted(folders):
        # A folder that an earlier run made and filled in the copy is the one that this run expects.
        is_covered = files.is_within(folder, record.overlays)
        if not is_covered and _make_folder(workspace, folder) and not files.listing(copy / folder):
            record.overlays.append(folder)
            for name in ("upper", "scratch"):
                (workspace.overlay(folder) / name).mkdir(parents=True, exist_ok=True)

    earlier = [path for path in record.included if files.has_content(files.status(copy / path))]
    for path, entry in store.read(copy, earlier).items():
        if entry == record.shared_ignored.get(path):
            files.remove(copy / path)
            del record.shared_ignored[path]
    record.included = [
        path for path in dict.fromkeys(wanted) if files.has_content(files.status(project / path))
    ]
    missing = [path for path in record.included if not files.status(copy / path)]
    for path in missing:
        with files.reach(copy / path, make=True) as here:
            files.copy(str(project / path), str(here))
    record.shared_ignored |= store.read(copy, missing)
