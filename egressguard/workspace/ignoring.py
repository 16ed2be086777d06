"""Asking git which paths are ignored, under rules that need not be those which lie in any folder now."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from egressguard.workspace import files
from egressguard.workspace.git import joined, split
from egressguard.workspace.trees import Store

# Untracked files with such names usually hold secrets, so they are ignored whatever the rules say.
ALWAYS_IGNORED = ".env*"


def owner(path: str, prefixes: Container[str]) -> str:
    """The prefix of the innermost repository that holds `path`."""
    return next((f"{each}/" for each in files.parents(path.rstrip("/")) if f"{each}/" in prefixes), "")


def is_always_ignored(path: str) -> bool:
    return any(part.startswith(ALWAYS_IGNORED[:-1]) for part in path.split("/"))


def only_ignores_more(old: str, new: str) -> bool:
    """Whether a .gitignore keeps its rules in their order, and gains none that takes a file back."""

    def rules(text: str) -> list[str]:
        lines = (line.removesuffix("\r") for line in text.removeprefix("\ufeff").split("\n"))
        return [line for line in lines if line and not line.startswith("#")]

    ahead = rules(old)[::-1]
    for rule in rules(new):
        if ahead and rule == ahead[-1]:
            ahead.pop()
        elif rule.startswith("!"):
            return False
    return not ahead


def ignored_among(
    store: Store, paths: Iterable[str], lists: Mapping[str, str], read_rules: Callable[[str], str | None]
) -> set[str]:
    """A folder's path ends with a slash.

    `lists` holds each repository's prefix, with the rules that apply throughout it. `read_rules` gives the
    text of the .gitignore at a path.
    """
    ignored, groups = set(), defaultdict(list)
    for path in paths:
        if is_always_ignored(path):
            ignored.add(path)
        else:
            groups[owner(path, lists)].append(path)
    for prefix, group in groups.items():
        inner = [path.removeprefix(prefix) for path in group]
        with tempfile.TemporaryDirectory(dir=store.folder) as scratch:
            (tree := Path(scratch, "tree")).mkdir()
            (listed := Path(scratch, "list")).write_bytes(os.fsencode(lists.get(prefix, "")))
            for folder in {"", *(f"{each}/" for path in inner for each in files.parents(path))}:
                if rules := read_rules(f"{prefix}{folder}.gitignore"):
                    files.write(tree / folder / ".gitignore", os.fsencode(rules))
            git = replace(store.git, folder=tree).using(
                GIT_WORK_TREE=tree,
                GIT_CONFIG_COUNT=1,
                GIT_CONFIG_KEY_0="core.excludesFile",
                GIT_CONFIG_VALUE_0=listed,
            )
            # With "./" in front, a name that begins with a colon is not read as one of git's patterns.
            given = joined(f"./{path}" for path in inner)
            said = git("check-ignore", "--no-index", "-z", "--stdin", given=given, accept=(0, 1), seconds=120)
            ignored.update(prefix + path[2:] for path in split(said))
    return ignored
