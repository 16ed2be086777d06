"""Making the jail's private git folder. It is built from named parts, so no secret comes along unnoticed."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.workspace import HISTORY_INSIDE, files
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import joined, split
from egressguard.workspace.ignoring import ALWAYS_IGNORED
from egressguard.workspace.project import UsersRepository

# A remote can be named by a URL, with its password, so a name here holds no colon.
_SETTINGS = re.compile(
    r"(user|author|committer)\.(name|email)|index\.sparse|pull\.(rebase|ff)|push\.(default|autosetupremote)"
    r"|core\.(autocrlf|eol|safecrlf|filemode|symlinks|ignorecase|sparsecheckout|sparsecheckoutcone|hookspath)"
    r"|remote\.[^:]+\.(url|pushurl|fetch|promisor|partialclonefilter)|extensions\.partialclone"
    r"|branch\.[^:]+\.(remote|pushremote|merge|rebase)|submodule\.([^:]+\.)?(url|active)"
)
_FILTERS = re.compile(r"filter\.[^:]+\.(clean|smudge|process|required)")
_OWN_FILES = ("index", "sharedindex.*", "info/sparse-checkout", "MERGE_HEAD", "MERGE_MSG")
_COMMON_FILES = ("shallow", "info/attributes")
_OBJECT_FOLDERS = re.compile(r"[0-9a-f]{2}|pack")


def _without_login(value: str) -> str:
    """The user's name stays only for ssh. Elsewhere it is often a token."""
    if url := re.fullmatch(r"(.*?://)(?:([^/:]*)[^/]*@)?([^?#]*).*", value, re.DOTALL):
        return url[1] + (f"{url[2]}@" if url[2] and "ssh" in url[1] else "") + url[3]
    return value


def _config_text(repository: UsersRepository) -> str:
    text = "[core]\n\trepositoryformatversion = 1\n\tbare = false\n"
    if repository.object_format != "sha1":
        text += f"[extensions]\n\tobjectformat = {repository.object_format}\n"
    for key, value, origin in repository.settings:
        # Without its filter, git would commit a large file whole, or an encrypted one in the clear.
        is_own = origin.is_relative_to(repository.common_folder)
        if _SETTINGS.fullmatch(key) or (
            _FILTERS.fullmatch(key) and (is_own or key.startswith("filter.lfs."))
        ):
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            header = f"{section} {_quoted(subsection)}" if subsection else section
            text += f"[{header}]\n\t{name} = {_quoted(_without_login(value))}\n"
    return text


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _link_missing(source: Path, target: Path) -> None:
    """Hard links keep objects alive through a `git gc` outside. The jail sees them only read-only."""
    target.mkdir(parents=True, exist_ok=True)
    for name in set(os.listdir(source)).difference(os.listdir(target)):
        # A running `git gc` may remove a file that we have just listed.
        with suppress(FileNotFoundError):
            try:
                os.link(f"{source}/{name}", f"{target}/{name}")
            except OSError:
                # The state folder is on another file system, or the file is another user's.
                shutil.copyfile(source / name, target / ".unfinished")
                (target / ".unfinished").replace(target / name)


def _object_stores(repository: UsersRepository) -> Iterator[Path]:
    """Its own, and those that it borrows from, as after `git clone --reference`."""
    stores = [repository.common_folder / "objects"]
    for store in stores:
        yield store
        for line in os.fsdecode(files.read(store / "info/alternates")).splitlines():
            lender = Path(os.path.realpath(store / line))
            if line and lender not in stores and lender.is_dir():
                stores.append(lender)


def share_history(workspace: Workspace, prefix: str, repository: UsersRepository) -> None:
    history = workspace.history(prefix)
    git = workspace.git.create(history, repository.object_format)
    for store in _object_stores(repository):
        # Packs come last, since `git gc` writes a pack before it removes the loose objects.
        for name in sorted(filter(_OBJECT_FOLDERS.fullmatch, os.listdir(store))):
            with suppress(FileNotFoundError):
                _link_missing(store / name, history / "objects" / name)
    # Git LFS looks for its objects beside those that git borrows.
    for folder in repository.common_folder.glob("lfs/objects/??/??"):
        _link_missing(folder, history / folder.relative_to(repository.common_folder))
    files.write(history / "shallow", files.read(repository.common_folder / "shallow"))
    if any(history.glob("objects/pack/*.promisor")):
        git("config", "remote.origin.promisor", "true")


def borrow_history(workspace: Workspace, prefix: str, git_folder: Path) -> None:
    line = f"{HISTORY_INSIDE}/{workspace.history(prefix).name}/objects\n"
    files.write(git_folder / "objects/info/alternates", line.encode())


def copy_git_folder(
    workspace: Workspace,
    prefix: str,
    repository: UsersRepository,
    withheld: Iterable[str],
    tags: dict[str, str],
) -> None:
    """Replaces the one in the copy. `tags` are an earlier run's, which the user has not taken yet."""
    state, fresh = repository.state, workspace.folder / "new-git-folder"
    files.remove_tree(fresh)
    for name in ("objects/pack", "refs/heads", "refs/tags", "info", "hooks"):
        (fresh / name).mkdir(parents=True)
    refs = {name: commit for name, commit in (tags | state.refs).items() if name != "refs/stash"}
    texts = {
        "HEAD": f"ref: {state.branch}\n" if state.branch else f"{state.commit}\n",
        "config": _config_text(repository),
        "packed-refs": "".join(f"{commit} {name}\n" for name, commit in refs.items()),
        "info/exclude": f"{repository.ignore_list()}{ALWAYS_IGNORED}\n",
    }
    for name, text in texts.items():
        (fresh / name).write_bytes(os.fsencode(text))
    for source, patterns in ((repository.git_folder, _OWN_FILES), (repository.common_folder, _COMMON_FILES)):
        for path in (each for pattern in patterns for each in source.glob(pattern) if each.is_file()):
            shutil.copy2(path, fresh / path.relative_to(source))
    if absent := {name.removeprefix(prefix) for name in withheld if name.startswith(prefix)}:
        # Otherwise `git commit -a` in the jail would commit their deletion.
        git = workspace.git.own(fresh).using(
            GIT_WORK_TREE=fresh / "hooks", GIT_OBJECT_DIRECTORY=workspace.history(prefix) / "objects"
        )
        tracked = absent.intersection(split(git("ls-files", "-z")))
        git("update-index", "--skip-worktree", "-z", "--stdin", given=joined(tracked))
    borrow_history(workspace, prefix, fresh)
    files.remove_tree(place := workspace.copy / prefix / ".git")
    with files.reach(place, make=True) as here:
        fresh.rename(here)
