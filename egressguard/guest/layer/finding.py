"""Searching the shared folders that have no overlay for what would lead git to a repository of the jail's."""

import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from egressguard.config.places import default_state
from egressguard.guest.layer import files
from egressguard.guest.layer.git.names import is_repository
from egressguard.guest.layer.places import way_to
from egressguard.guest.layer.store import Layer

# In a state folder, these hold what a jail has written.
_OF_THE_JAILS = {"runs", "homes"}
_PATH_MAX = 4096
# In characters, each of up to four bytes.
_SHORT_PATH = 900


def candidates(layer: Layer, *, live: bool, deep: bool = True) -> Iterator[Path]:
    """Each `.git`, each folder that git would take for a repository, and each link into the state folder."""
    facts = layer.facts
    skipped = {*facts.closed, *facts.markers, *facts.hooks}
    # A new one is listed before it is taken, and we may have been killed in between.
    skipped.update(name for name, agreed in facts.repositories.items() if not agreed.new)
    folders = [folder for folder in facts.direct if folder not in skipped and os.path.isdir(folder)]
    skipped.update(facts.shared)
    while folders:
        folder = folders.pop()
        # The jail can make a path too long for the kernel.
        way = files.reach(Path(folder)) if len(folder) > _SHORT_PATH else nullcontext(folder)
        with suppress(OSError), way as here:
            if not os.access(here, os.R_OK | os.X_OK) and (not live or os.access(here, os.X_OK)):
                # Or the jail could close a folder to hide a repository from us, and not from git.
                files.set_mode(Path(folder), os.lstat(here).st_mode & 0o7777 | 0o500)
            with os.scandir(here) as scan:
                entries = list(scan)
            prefix = os.path.join(folder, "")
            for entry in entries:
                if (path := prefix + entry.name) in skipped:
                    continue
                if entry.name == ".git":
                    yield Path(path)
                elif entry.name == "HEAD" and is_repository(Path(folder)):
                    yield Path(folder)
                if entry.is_dir(follow_symlinks=False):
                    folders += [path] * deep
                elif entry.is_symlink() and entry.name != ".git" and _leads_into_state(layer, path):
                    yield Path(path)


def _leads_into_state(layer: Layer, link: str) -> bool:
    """Git would obey a repository there. In a chain of links, one has to name the folder."""
    with suppress(OSError):
        target = files.link_target(Path(link)) if len(link) > _SHORT_PATH else os.readlink(link)
        if not _OF_THE_JAILS.isdisjoint(target.split("/")):
            steps = way_to(Path(link))
            states = (layer.state, Path(os.path.realpath(default_state())))
            # /proc/self is one folder to us and another to the user's shell.
            private = {Path("/proc"), *(state / name for state in states for name in _OF_THE_JAILS)}
            # Short links can lead the kernel further down than `way_to` sees.
            if private.isdisjoint(steps) and all(len(bytes(step)) < _PATH_MAX for step in steps):
                return False
            # An old link leads somewhere new once anything on its way is moved or replaced.
            found = (files.status(step) for step in steps if layer.is_direct(step.parent))
            return any(each and each.st_ctime_ns >= layer.facts.started for each in found)
    return False


def is_new(layer: Layer, path: Path) -> bool:
    """For a candidate. It can be an old one of the user's only if the search at the start was cut short."""
    return layer.facts.all_found or has_changed(layer, path)


def has_changed(layer: Layer, path: Path) -> bool:
    """It or anything in it, since the run began."""
    with suppress(OSError):
        found = (files.status(path), *(each for _, each in files.walk(path)))
        return any(each and each.st_ctime_ns >= layer.facts.started for each in found)
    return True
