"""Looking through the real folders that a container gets read-only.

The jail has no rights but the user's, and sees a folder of --include through an overlay, where no socket
leads outside. A container has neither protection.
"""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egressguard.core.policy.text import printable
from egressguard.jail.covers import Kind
from egressguard.jail.plan import Plan
from egressguard.jail.survey import MOST_ENTRIES, walk


@dataclass(frozen=True, slots=True)
class ReadOnlyFolders:
    # The sockets and named pipes in them.
    sockets: tuple[Path, ...]
    # Why an image's user might read more there than the user of `run` can, if there is a reason.
    doubt: str | None


def search_read_only(plan: Plan) -> ReadOnlyFolders:
    view = plan.view
    roots = [path for path, writable in view.asked.items() if not writable and path != view.project]
    roots += [path for path, placement in view.placed.items() if placement.overlay]
    hidden = [path for path, kind in plan.covers.items() if kind is Kind.HIDDEN]
    sockets: list[Path] = []
    closed = [str(root) for root in roots if _is_closed(str(root), root.is_dir())]
    for count, entry in enumerate(walk(roots, [*view.asked, *hidden])):
        if count == MOST_ENTRIES:
            return ReadOnlyFolders(tuple(sockets), f"over {MOST_ENTRIES:,} files are shared")
        # An entry may vanish, or lie in a folder that can be listed but not entered, which counts as closed.
        with suppress(FileNotFoundError, PermissionError):
            if entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False):
                if not closed and _is_closed(entry.path, entry.is_dir()):
                    closed.append(entry.path)
            elif stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                sockets.append(Path(entry.path))
    return ReadOnlyFolders(tuple(sockets), f"you cannot read {printable(closed[0])}" if closed else None)


def _is_closed(path: str, is_folder: bool) -> bool:
    return not os.access(path, os.R_OK | (os.X_OK if is_folder else 0)) and os.path.lexists(path)
