"""Where a path that the jail wrote, as a link or into one of git's files, may lead."""

import os
from itertools import dropwhile
from pathlib import Path
from typing import Protocol

_MOST_LINKS = 40


class Places(Protocol):
    """A path has no `..` in it, and the answer is no if there is a link on the way."""

    def git_obeys(self, name: str) -> bool:
        """Whether git would take commands from a file that it checked out under this name."""

    def is_shared_folder(self, path: Path) -> bool:
        """Whether it exists, and the jail could write to it itself."""

    def is_git_folder(self, path: Path) -> bool:
        """Whether it is one of which the jail has only a private copy."""


def way_to(path: Path) -> list[Path]:
    """Every folder, link and file that the kernel passes to reach `path`, each under its real parent."""
    steps, here, ahead, links = [], Path("/"), list(reversed(path.parts[1:])), 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            here = here.parent
            continue
        steps.append(here / name)
        if not os.path.islink(steps[-1]):
            here = steps[-1]
            continue
        if (links := links + 1) > _MOST_LINKS:
            break
        target = steps[-1].readlink()
        if target.is_absolute():
            here = Path("/")
        ahead += reversed(target.parts[target.is_absolute() :])
    return steps


def climbs_late(target: str) -> bool:
    """Where `name/..` leads depends on whether `name` is a link."""
    return ".." in dropwhile("..".__eq__, Path(target).parts)


def leads_to(start: Path, target: str) -> Path:
    """By its text alone, or else the root, which is never a place of the jail's.

    Following links would prove nothing: the jail can change one later, and /proc/self is not git's.
    """
    return Path("/" if climbs_late(target) or "\0" in target else os.path.normpath(start / target))
