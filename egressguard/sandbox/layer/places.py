"""Where a path that the jail wrote into one of git's files may lead."""

import os
from itertools import dropwhile
from pathlib import Path
from typing import Protocol


class Places(Protocol):
    """Each takes a path with no `..` in it, and says no if there is a link on the way."""

    def is_shared_folder(self, path: Path) -> bool:
        """Whether it exists, and the jail could write to it itself."""

    def is_git_folder(self, path: Path) -> bool:
        """Whether it is one of which the jail has only a private copy."""


def climbs_late(target: str) -> bool:
    """Where `name/..` leads depends on whether `name` is a link."""
    return ".." in dropwhile("..".__eq__, Path(target).parts)


def leads_to(start: Path, target: str) -> Path:
    """By its text alone, or else the root, which is never a place of the jail's.

    Following links would prove nothing: the jail can change one later, and /proc/self is not git's.
    """
    return Path("/" if climbs_late(target) or "\0" in target else os.path.normpath(start / target))
