"""Cleaning up after a `run --image` that was killed."""

from pathlib import Path

from egressguard.jail import CONTAINER_FOLDERS
from egressguard.jail.view import View


def clear_abandoned_containers(state: Path, view: View | None = None) -> None:
    """Call it before a workspace is read, since its files may still belong to an image's user."""
    if not any(state.glob(CONTAINER_FOLDERS)):
        return
    view = view or View(Path.cwd(), ())
    if view.program("docker"):
        # Most runs have no use for this code.
        from egressguard.jail.container.docker import Docker
        from egressguard.jail.container.folder import clear_abandoned

        clear_abandoned(Docker(view), state)
