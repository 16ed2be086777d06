"""The paths that the user names on the command line, and how advice spells them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from egressguard.core.policy.text import quoted
from egressguard.workspace import BadName, files
from egressguard.workspace.commits import TAGS
from egressguard.workspace.review import Change, Work


class Named:
    """A path counts from the current folder, or else from the top of the project, as the list shows it.

    Raises BadName for a word that names nothing of the run's.
    """

    def __init__(self, work: Work, words: Sequence[str]) -> None:
        self._work = work
        self.everything = not words
        self.paths: set[str] = set()
        self.tags: set[str] = set()
        if not words:
            return
        project, repositories = work.workspace.project, work.repositories.values()
        known = (
            {path for change in work.changes for path in change.paths}
            | work.ignored
            | work.in_overlays.keys()
        )
        for commits in repositories:
            known |= {commits.path, *work.committed_on_head(commits)}
        known |= {".", *(parent for path in known for parent in files.parents(path))}
        tags = {ref for commits in repositories for ref in commits.changed(TAGS)}
        for word in words:
            tried = (os.path.relpath(start / word, project) for start in (Path.cwd(), project))
            if word and (path := next((each for each in tried if each in known), None)):
                self.paths.add(path)
            elif matches := tags & {word, f"refs/{word}", TAGS + word}:
                self.tags |= matches
            else:
                name = work.workspace.name
                raise BadName(f"the run {name} has no change at {quoted(word)}. Nothing was done.")
        self.everything = "." in self.paths

    def covers(self, path: str) -> bool:
        return self.everything or files.is_within(path, self.paths)

    def accepts(self, path: str) -> bool:
        """Naming a folder names the marked files in it only if the folder is marked itself."""
        named_above = (folder for folder in files.parents(path) if folder in self.paths)
        return path in self.paths or any(map(self._work.marks.of_path, named_above))

    def ignored_files(self) -> set[str]:
        """A named folder brings its ignored files only if it holds no other kind, as `dist` does."""
        work = self._work
        others = (*work.base, *(change.path for change in work.changes if change.path not in work.ignored))
        wanted = (
            self.paths - {parent for path in others for parent in files.parents(path)}
            if self.paths
            else set()
        )
        return (
            {path for path in (*work.ignored, *work.in_overlays) if files.is_within(path, wanted)}
            if wanted
            else set()
        )

    def changes(self) -> list[Change]:
        """The changes that the words cover, with the ignored files that they name."""
        covered = [change for change in self._work.changes if any(map(self.covers, change.paths))]
        more = self.ignored_files() - {change.path for change in covered}
        return sorted(covered + self._work.ignored_changes(more), key=lambda change: change.path)


def spelled(project: Path, paths: Iterable[str]) -> list[str]:
    """As words that mean these paths when they are typed in the current folder."""
    here = Path.cwd()
    words = (
        os.path.relpath(project / path, here if here.is_relative_to(project) else project) for path in paths
    )
    return [f"./{word}" if word.startswith("-") else word for word in words]
