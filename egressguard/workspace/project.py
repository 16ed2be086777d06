"""The user's side: which folder is the project, which of its files a workspace holds, and its git."""

import os
import stat
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from egressguard.workspace import STAGING, WorkspaceError, files
from egressguard.workspace.git import Git, GitError, Runner, split
from egressguard.workspace.ignoring import ALWAYS_IGNORED
from egressguard.workspace.record import Repository
from egressguard.workspace.trees import git_can_store


def has_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git/HEAD")


def find_project(start: Path, git_for: Callable[[Path], Git], holds_home: Callable[[Path], bool]) -> Path:
    """The top of the working tree that `start` lies in, or else `start` itself."""
    top = next(filter(has_repository, (start, *start.parents)), start)
    if top == start or holds_home(top):
        return start
    # A copy of the repository would lack a folder that it ignores.
    inner = f"./{start.relative_to(top)}"
    return start if git_for(top).of_user(top)("check-ignore", inner, accept=(0, 1)) else top


def read_refs(git: Runner, seconds: float = 600) -> Repository:
    lines = git("show-ref", "--head", accept=(0, 1), seconds=seconds).split("\n")[:-1]
    refs = {name: commit for commit, _, name in (line.partition(" ") for line in lines)}
    branch = git("symbolic-ref", "--quiet", "HEAD", accept=(0, 1), seconds=seconds).removesuffix("\n")
    return Repository(branch, refs.pop("HEAD", ""), refs)


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()) + "\n"
    return ""


class UsersRepository:
    """Each attribute is read when it is first used. Raises GitError."""

    def __init__(self, git: Git, tree: Path) -> None:
        self.tree = tree
        self.git = git.of_user(tree)

    @cached_property
    def _facts(self) -> list[str]:
        asked = ("--show-object-format", "--path-format=absolute", "--git-dir", "--git-common-dir")
        try:
            return self.git("rev-parse", *asked).split("\n")
        except GitError as error:
            raise WorkspaceError(f"the repository in {self.tree} cannot be read: {error}") from None

    @property
    def object_format(self) -> str:
        return self._facts[0]

    @property
    def git_folder(self) -> Path:
        return Path(self._facts[1])

    @property
    def common_folder(self) -> Path:
        """In a linked worktree, this is the main one's git folder."""
        return Path(self._facts[2])

    @cached_property
    def state(self) -> Repository:
        return read_refs(self.git)

    @cached_property
    def settings(self) -> list[tuple[str, str, Path]]:
        """Each key and value that is in effect, with the file that sets it."""
        fields = split(self.git("config", "--list", "--null", "--show-origin"))
        found = []
        for origin, setting in zip(fields[::2], fields[1::2], strict=True):
            key, has_value, value = setting.partition("\n")
            if origin.startswith("file:"):
                found.append((key, value if has_value else "true", self.tree / origin.removeprefix("file:")))
        return found

    def setting(self, key: str) -> str | None:
        return next((value for name, value, _ in reversed(self.settings) if name == key), None)

    def ignore_list(self) -> str:
        """The rules that lie in no .gitignore: the user's global ones, then the repository's."""
        config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        named = os.path.expanduser(self.setting("core.excludesfile") or f"{config_home}/git/ignore")
        own = _text(self.common_folder / "info/exclude") if has_repository(self.tree) else ""
        return _text(self.tree / named) + own


@dataclass(slots=True)
class Listing:
    """The project as it is now. The fields that share a name with the record's mean the same."""

    # What a workspace holds, with each file's size.
    files: dict[str, int] = field(default_factory=dict)
    # Folders that may hold none of those files, and that a program may expect all the same.
    folders: list[str] = field(default_factory=list)
    repositories: dict[str, UsersRepository] = field(default_factory=dict)
    # Tracked files that are left out.
    withheld: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    ignore_files: dict[str, str] = field(default_factory=dict)
    ignore_lists: dict[str, str] = field(default_factory=dict)


def list_project(git: Git, project: Path, excluded: Collection[str], spare: Path) -> Listing:
    """`spare` is a git folder with no index, which stands in where the project is no repository."""
    listing, top, excluded = Listing(), f"{project}/", {*excluded, STAGING}
    # A hard link to a secret is that secret.
    found = filter(None, (files.status(project / name) for name in excluded))
    secret_inodes = {(each.st_dev, each.st_ino) for each in found if files.is_plain(each)}

    @cache
    def is_open(folder: str) -> bool:
        """Git still lists the tracked files of a folder that a link has replaced."""
        if not folder:
            return True
        return (
            folder not in excluded and is_open(folder.rpartition("/")[0]) and not os.path.islink(top + folder)
        )

    prefixes = [""]
    for prefix in prefixes:
        repository = UsersRepository(git, project / prefix)
        listing.ignore_lists[prefix] = repository.ignore_list()
        runner = repository.git
        if has_repository(repository.tree):
            listing.repositories[prefix] = repository
        else:
            runner = runner.using(GIT_DIR=spare, GIT_WORK_TREE=repository.tree)
        held, ignored, untracked = _list_names(runner, prefix)
        listing.ignored += (name for name in ignored if not files.is_within(name.rstrip("/"), excluded))
        listing.folders += (name[:-1] for name in untracked if name.endswith("/") and is_open(name[:-1]))
        for name in dict.fromkeys(each.rstrip("/") for each in held):
            if name in excluded or not is_open(name.rpartition("/")[0]):
                listing.withheld.append(name)
                continue
            try:
                status = os.lstat(top + name)
            except files.ABSENT:
                continue
            if stat.S_ISDIR(status.st_mode):
                listing.folders.append(name)
                if has_repository(project / name):
                    prefixes.append(f"{name}/")
            elif (status.st_dev, status.st_ino) in secret_inodes:
                listing.withheld.append(name)
            elif files.has_content(status) and git_can_store(name, is_link=files.is_link(status)):
                listing.files[name] = status.st_size
        # A .gitignore may ignore itself, as that of a virtual environment does.
        for name in (*held, *(f"{each}.gitignore" if each.endswith("/") else each for each in ignored)):
            if name.endswith(".gitignore") and (rules := files.read(project / name)):
                listing.ignore_files[name] = os.fsdecode(rules)
    _leave_out_git_folders(listing, project)
    return listing


def _list_names(git: Runner, prefix: str) -> list[list[str]]:
    """Those to copy, the ignored and the untracked. Each takes a walk of the tree, so they run together."""
    command = ("ls-files", "-z", "--others", "--exclude-standard", f"--exclude={ALWAYS_IGNORED}")
    kinds = (["--cached"], ["--ignored", "--directory"], ["--directory"])
    with ThreadPoolExecutor(len(kinds)) as pool:
        answers = [pool.submit(git, *command, *kind) for kind in kinds]
    return [[prefix + name for name in split(answer.result())] for answer in answers]


def _leave_out_git_folders(listing: Listing, project: Path) -> None:
    """Git lists one that is not named `.git` like any folder, with the tokens in its settings."""
    for repository in listing.repositories.values():
        folder = repository.common_folder
        if project in folder.parents and ".git" not in (inner := folder.relative_to(project)).parts:
            listing.files = {
                name: size for name, size in listing.files.items() if not name.startswith(f"{inner}/")
            }
