"""Keeping git's folders in step while a run without an overlay lasts, and what follows any run."""

import ctypes
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.changes import waiting
from egressguard.guest.layer.git import pending
from egressguard.guest.layer.showing import name
from egressguard.guest.layer.store import Layer
from egressguard.guest.layer.sweep import sweep

_ATTEMPTS = 10
_MOST_NAMED = 5


def sync_live(layer: Layer) -> Iterator[str]:
    """So that a commit on either side shows on the other. Yields what to tell the user."""
    for real in () if layer.facts.overlay else layer.facts.repositories:
        # Git may be at work on either side. What lasts is reported after the run.
        with suppress(OSError):
            if (repository := layer.repository(Path(real))).has_news():
                yield from repository.sync(layer.name, live=True)
                layer.save()


def finish(layer: Layer) -> Iterator[str]:
    """For the folders without an overlay, once the jail has ended. Yields what to tell the user."""
    if layer.facts.swept:
        return
    earlier = set(layer.facts.repositories)
    yield from sweep(layer)
    taken = layer.facts.repositories.keys() - earlier
    files.open_up(layer.folder / "copies")
    for repository in layer.repositories():
        if layer.facts.overlay and not any(map(repository.real.is_relative_to, taken)):
            continue
        for attempt in reversed(range(_ATTEMPTS)):
            try:
                # The user's `git refs migrate` matters only if the jail has left something.
                if not (repository.has_other_ref_format() and pending.is_empty(repository)):
                    yield from layer.sync(repository, reviewed=False)
                break
            except OSError as error:
                if not attempt or not isinstance(error, FileExistsError | BlockingIOError):
                    yield f"not all of the run's work has reached {repository.real}: {error}"
                    break
                # Git outside holds a lock.
                time.sleep(0.2)


def remove_if_done(layer: Layer) -> bool:
    if waiting(layer):
        return False
    if layer.facts.overlay:
        # The layer must not go while the only other copy is in memory.
        with files.opened(layer.work) as handle:
            if ctypes.CDLL(None).syncfs(handle):
                raise OSError(f"{layer.work} could not be written to disk, so the layer is kept")
    layer.remove()
    return True


def afterword(layer: Layer) -> Iterator[str]:
    yield from finish(layer)
    changes = waiting(layer)
    if not changes:
        layer.remove()
        if layer.facts.overlay:
            yield "the run changed nothing."
    elif layer.facts.overlay:
        count = f"{len(changes):,} change{' is' if len(changes) == 1 else 's are'}"
        yield f"{count} waiting, and your files are as they were. Review: egressguard changes {layer.name}"
    else:
        folders = {change.path for change in changes if change.kind == "folder"}
        changes = [change for change in changes if change.path.parent not in folders]
        names = ", ".join(
            name(layer, each) + f" ({each.mark})" * bool(each.repository and each.mark)
            for each in changes[:_MOST_NAMED]
        )
        more = ", ..." * (len(changes) > _MOST_NAMED)
        yield f"held back from git outside: {names}{more}. Review: egressguard changes {layer.name}"
        if held := [name(layer, each) for each in changes if each.repository]:
            yield (
                "the run's commits, stashes and index are not all in your repository until: "
                f"egressguard changes {layer.name} --apply {shlex.join(held)}"
            )
