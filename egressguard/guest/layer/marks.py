"""Which changes would act by themselves, without the user's running anything on purpose."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.git import pending
from egressguard.guest.layer.git.index import name_of
from egressguard.guest.layer.git.private import PrivateGit
from egressguard.guest.layer.overlay import Difference
from egressguard.guest.layer.places import climbs_late, leads_to, way_to
from egressguard.guest.layer.store import Layer

GIT = "git runs or obeys it"
_SHELL = "a shell runs it"
# Each matches a file or folder at any depth. A list like this is never complete, and the docs say so.
_RUN_BY_THEMSELVES = {
    GIT: r"\.git|\.githooks|\.husky|\.pre-commit-config\.ya?ml|\.?lefthook(?:-local)?\.\w+|\.gitconfig",
    _SHELL: r"\.envrc|\.direnv|\.?mise(?:\.\w+)*\.toml|\.mise|\.config/(?:mise|fish)"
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
_PARENTS = (".github", ".config", ".forgejo", ".gitea")
_MAKE_A_REPOSITORY = ("HEAD", "objects", "refs", "commondir")


def _by_name(name: str) -> str | None:
    # Installed packages ship their own settings for editors and CI, which nothing reads there.
    own = re.split("/(?:node_modules|site-packages)/", f"/{name}")[0]
    found = (
        why for why, pattern in _PATTERNS.items() if pattern.search(name if why in (GIT, _SHELL) else own)
    )
    return next(found, None)


def git_pointer(file: Path, place: Path) -> Path | None:
    """Where a `.git` file would send git if it lay at `place`."""
    with suppress(OSError):
        text = os.fsdecode(files.read(file)).rstrip("\r\n")
        if text.startswith("gitdir: "):
            return leads_to(place.parent, text.removeprefix("gitdir: "))
    return None


class Marks:
    def __init__(self, layer: Layer, links: list[Path]) -> None:
        """`links` are those that the working directory held at the start."""
        self._layer = layer
        self._sources = dict.fromkeys(map(Path, layer.facts.git_sources), GIT)
        self._sources |= dict.fromkeys(layer.programs(), "it would run in place of egressguard")
        self._is_repository = cache(self._would_be_repository)
        # What lies behind a marked link is marked, and may hold more links.
        while marked := {link: why for link in links if (why := self._of_old_link(link))}:
            links = [link for link in links if link not in marked]
            for link, why in marked.items():
                self._sources |= dict.fromkeys(
                    (*filter(os.path.islink, way_to(link)), Path(os.path.realpath(link))), why
                )

    def _of_old_link(self, link: Path) -> str | None:
        if link.name in _PARENTS:
            return "it lies behind a link in place of something that runs by itself"
        return self._of_path(link)

    def of_repository(self, repository: PrivateGit, marked: set[Path]) -> tuple[str | None, set[bytes]]:
        """Git would write a file that is held back, or push it. Returns the mark, and those entries."""
        layer, tree = self._layer, repository.real.parent
        if layer.facts.overlay and repository.agreed.new:
            return "its commits and index are not checked", set()
        if not repository.is_the_users:
            return None, set()
        if repository.owner:
            tree = leads_to(
                repository.real, os.fsdecode(files.read(repository.real / "gitdir")).rstrip("\n")
            ).parent

        @cache
        def is_marked(name: str) -> object:
            return layer.git_obeys(name) or (
                layer.facts.overlay and (tree / name in marked or self._runs(tree, name))
            )

        try:
            entries = pending.unwanted(repository, is_marked)
        except OSError as error:
            return f"its commits or index cannot be read: {error.strerror}", set()
        names = set(map(name_of, entries))
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        return f"it holds {min(names)}{more}" if names else None, entries

    def _runs(self, tree: Path, name: str) -> str | None:
        """A git folder that is not in its working tree tells only the names."""
        work = self._layer.work
        return (
            self._of_path(tree / name)
            if tree.is_relative_to(work) and ".git" not in tree.parts
            else _by_name(name)
        )

    def of(self, change: Difference) -> str | None:
        real, work = change.real, self._layer.work
        if not real.is_relative_to(work):
            return GIT
        if why := self._of_path(real):
            return why
        if files.is_link(change.new):
            return self._of_link(real, files.link_target(change.copy))
        return None

    def _of_path(self, path: Path) -> str | None:
        name = str(path.relative_to(self._layer.work))
        if any(f"/{hooks}/" in f"/{name}/" for hooks in self._layer.facts.source_names):
            return GIT
        for step in (path, *path.parents[: name.count("/")]):
            if step in self._sources:
                return self._sources[step]
            if step.name in _MAKE_A_REPOSITORY and self._is_repository(step.parent):
                return "it makes its folder a git repository"
        return _by_name(name)

    def _of_link(self, link: Path, target: str) -> str | None:
        work = self._layer.work
        places = (Path(os.path.normpath(link.parent / target)), Path(os.path.realpath(link.parent / target)))
        if climbs_late(target) or not all(place.is_relative_to(work) for place in places):
            return "a link that leads outside"
        on_the_way = any(source.is_relative_to(link) for source in self._sources) or any(
            link.name in Path(hooks).parts for hooks in self._layer.facts.source_names
        )
        if on_the_way or link.name in _PARENTS or any(map(self._of_path, places)):
            return "a link to, or in place of, something that runs by itself"
        return None

    def _would_be_repository(self, folder: Path) -> bool:
        sides = (folder, self._layer.upper / folder.relative_to(self._layer.work))
        names = {name for name in _MAKE_A_REPOSITORY for side in sides if files.status(side / name)}
        return names >= {"HEAD", "commondir"} or names >= {"HEAD", "objects", "refs"}
