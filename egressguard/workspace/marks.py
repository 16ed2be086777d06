"""Which changes would act by themselves, without the user's running anything on purpose."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from pathlib import Path

import egressguard
from egressguard.workspace import files
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import split
from egressguard.workspace.git_commands import files_of_command, is_command
from egressguard.workspace.project import UsersRepository, has_repository

_GIT = "git runs or obeys it"
_SHELL = "a shell runs it"
# Each matches a file or folder at any depth. A list like this is never complete, and the docs say so.
_RUN_BY_THEMSELVES = {
    _GIT: r"\.git|\.githooks|\.husky|\.pre-commit-config\.ya?ml|\.?lefthook(?:-local)?\.\w+|\.gitconfig",
    _SHELL: r"\.envrc|\.direnv|\.?mise(?:\.\w+)*\.toml|\.mise|\.config/(?:mise|fish)"
    r"|\.?venv/bin|node_modules/\.bin"
    r"|\.(?:bashrc|bash_profile|bash_login|profile|zshrc|zshenv|zprofile)",
    "an editor runs it": r"\.vscode|[^/]*\.code-workspace|\.idea|\.run|\.zed|\.devcontainer(?:\.json)?"
    r"|\.exrc|\.n?vimrc|\.nvim\.lua|\.lazy\.lua|\.dir-locals(?:-2)?\.el|\.helix",
    "an agent obeys it": r"\.claude(?!/worktrees(?:/|$))|\.mcp\.json|\.codex"
    r"|\.gemini|\.cursor|\.windsurf|\.continue|\.aider\.conf\.yml|\.opencode|opencode\.jsonc?|\.github/hooks",
    "CI runs it": r"\.github/(?:workflows|actions)|\.gitlab-ci\.yml|\.circleci|\.buildkite|Jenkinsfile"
    r"|\.travis\.yml|azure-pipelines\.ya?ml|bitbucket-pipelines\.yml|\.drone\.yml"
    r"|\.woodpecker(?:\.ya?ml)?|\.(?:forgejo|gitea)/workflows",
}
_PATTERNS = {
    why: re.compile(rf"(?:^|/)(?:{names})(?:/|\Z)", re.I) for why, names in _RUN_BY_THEMSELVES.items()
}
# As links, these would put a folder of the jail's choice where one of those above is looked for.
_PARENTS = (".github", ".config", ".forgejo", ".gitea", ".venv", "venv", "node_modules")
_PARTS_OF_A_REPOSITORY = ("objects", "refs", "config", "hooks")
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)


def _by_name(name: str) -> str | None:
    # Installed packages ship their own settings for editors and CI, which nothing reads there.
    own = re.split("/(?:node_modules|site-packages)/", f"/{name}")[0]
    found = (
        why for why, pattern in _PATTERNS.items() if pattern.search(name if why in (_GIT, _SHELL) else own)
    )
    return next(found, None)


def _named_by_git(repository: UsersRepository) -> Iterator[Path]:
    """The files and folders from which the user's settings make git take commands or ignore rules."""
    settings, seen = list(repository.settings), set()
    hooks = [repository.tree / ".git/hooks"]
    if has_repository(repository.tree):
        yield repository.common_folder
    for key, value, origin in settings:
        if _INCLUDE.fullmatch(key) and value:
            yield (file := origin.parent / os.path.expanduser(value))
            # Its condition may not hold now, and hold on another branch.
            if file.is_file() and file.resolve() not in seen:
                seen.add(file.resolve())
                lines = split(repository.git("config", "--list", "--null", f"--file={file}", accept=(0, 128)))
                settings += ((key, value, file) for key, _, value in (line.partition("\n") for line in lines))
        elif key in ("core.hookspath", "init.templatedir") and value:
            # Husky's hooks, in `.husky/_`, only call the scripts in the folder above.
            hooks.append(repository.tree / os.path.normpath(os.path.expanduser(value)).removesuffix("/_"))
        elif key == "core.excludesfile" and value:
            yield repository.tree / os.path.expanduser(value)
        elif is_command(key):
            yield from files_of_command(value, repository.tree)
    for folder in hooks:
        yield folder
        yield from filter(os.path.islink, folder.glob("*"))


class Marks:
    """Gives the reason why a path is applied only when it is named, or None."""

    def __init__(self, workspace: Workspace, old_links: Iterable[str]) -> None:
        """`old_links` are the links that the project held when the run began."""
        self._project, self._copy = workspace.project, workspace.copy
        self._sources: dict[str, str] = {}
        for prefix in {"", *workspace.record.repositories}:
            if (self._project / prefix).is_dir():
                for path in _named_by_git(UsersRepository(workspace.git, self._project / prefix)):
                    self._add_source(path, _GIT)
        for path in (Path(egressguard.__file__).parent, Path(sys.prefix)):
            self._add_source(path, "egressguard itself runs it")
        self._program_folders = {os.path.realpath(self._project / each) for each in os.get_exec_path()}
        # What lies behind a marked link is marked, and may hold more links.
        links = set(old_links)
        while marked := {link: why for link in links if (why := self._of_old_link(link))}:
            links -= marked.keys()
            for link, why in marked.items():
                self._add_source(self._project / link, why)

    def _add_source(self, path: Path, why: str) -> None:
        for step in (*filter(os.path.islink, files.way_to(path)), Path(os.path.realpath(path))):
            if self._project in step.parents:
                self._sources.setdefault(str(step.relative_to(self._project)), why)

    def _of_old_link(self, link: str) -> str | None:
        if os.path.basename(link) in _PARENTS:
            return "it lies behind a link in place of something that runs by itself"
        return self.of_path(link)

    def of_path(self, path: str) -> str | None:
        for step in (path, *files.parents(path)):
            if step in self._sources:
                return self._sources[step]
            folder, _, name = step.rpartition("/")
            if (step == path and name in ("HEAD", "commondir")) or (
                name in _PARTS_OF_A_REPOSITORY
                and any(os.path.lexists(side / folder / "HEAD") for side in (self._project, self._copy))
            ):
                return "it can make its folder a git repository"
        return _by_name(path)

    def of_program(self, path: str) -> str | None:
        """For a file that can be executed."""
        return "it is on your PATH" if str((self._project / path).parent) in self._program_folders else None

    def of_link(self, path: str, target: str) -> str | None:
        link = self._project / path
        # Where `name/..` leads depends on whether `name` is a link.
        if "\0" in target or ".." in dropwhile("..".__eq__, Path(target).parts):
            return "a link that leads outside"
        places = (Path(os.path.normpath(link.parent / target)), Path(os.path.realpath(link.parent / target)))
        if not all(place.is_relative_to(self._project) for place in places):
            return "a link that leads outside"
        sources = (*(self._project / each for each in self._sources), *map(Path, self._program_folders))
        if (
            link.name in _PARENTS
            or any(each.is_relative_to(link) for each in sources)
            or any(self.of_path(str(place.relative_to(self._project))) for place in places)
        ):
            return "a link to, or in place of, something that runs by itself"
        return self.of_program(path)
