"""The plan's view and covers, as bind mounts."""

import stat
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from egressguard.core.policy.text import printable
from egressguard.guest.verify.mounts import visible_mounts
from egressguard.jail import JailError
from egressguard.jail.container.image import Image
from egressguard.jail.covers import Kind
from egressguard.jail.layout import Access, Layout, Placement
from egressguard.jail.operations import HideSocket, list_covers
from egressguard.jail.plan import Plan
from egressguard.workspace import files

# By the path in the container.
type Mounts = dict[Path, Placement]


def shared_folders(plan: Plan) -> Mounts:
    view = plan.view
    mounts = {
        path: Placement(path, access is Access.WRITE)
        for path, access in view.mounts.items()
        if access is not Access.FRESH
    }
    for path, placement in view.placed.items():
        # An engine makes no overlay for us, so a folder that --include names is read-only.
        mounts[path] = Placement(path, writable=False) if placement.overlay else placement
    # Docker also binds the host's mounts below a source, and older engines leave those writable.
    points = [Path(each.point) for each in visible_mounts() if each.writable]
    for path, placement in list(mounts.items()):
        for point in points:
            if not placement.writable and placement.source in point.parents:
                inner = path / point.relative_to(placement.source)
                if behind(mounts, inner) == Placement(point, writable=False):
                    mounts[inner] = Placement(point, writable=False)
    return mounts


def behind(mounts: Mounts, path: Path) -> Placement | None:
    """What the container sees at that path, unless it is the image's own."""
    for top in (path, *path.parents):
        if top in mounts:
            return Placement(mounts[top].source / path.relative_to(top), mounts[top].writable)
    return None


def folder_to_close(view: Layout, image: Image, home: Path) -> Path | None:
    """The highest folder above the workspace that the engine would make only to hold it.

    It must be read-only, or work that was put beside the project would vanish at exit without a word.
    """
    open_places = [*view.scratch_folders(), home]
    for path in reversed(view.project.parents[:-1] if view.project else ()):
        is_needed = view.visible(path) or any(each.is_relative_to(path) for each in open_places)
        if not (is_needed or image.status(path)):
            return path
    return None


def refuse_what_the_image_undoes(mounts: Mounts, image: Image, own: Collection[Path]) -> None:
    """`own` holds our folders in which nothing needs a cover. Raises JailError."""
    for volume in image.volumes:
        if volume not in mounts and behind(mounts, volume):
            raise JailError(
                f"the image has a VOLUME at {printable(str(volume))}, which would hide your files there and "
                "lose what is written. Use another folder, or an image without it."
            )
    holders = filter(None, (behind(mounts, path.parent) for path in mounts))
    if all(any(map(holder.source.is_relative_to, own)) for holder in holders):
        return
    # The engine follows the image's links anew for each mount, and one mount can change where they lead. A
    # folder would then be mounted in one place, and the cover for a secret inside it in another.
    for path in (*mounts, *image.volumes):
        for step in (*reversed(path.parents[:-1]), path):
            if behind(mounts, step.parent) or not (found := image.status(step)):
                break
            if found.issym():
                raise JailError(
                    f"the image has a link at {printable(str(step))}, through which it could uncover what "
                    "must be hidden or read-only. Use another folder, or an image without that link."
                )


def make_mount_points(mounts: Mounts, within: Collection[Path]) -> None:
    """Inside our own folders, Docker would make them as root, and follow a link that an earlier run left."""
    for path, placement in mounts.items():
        above = behind(mounts, path.parent)
        if above and any(map(above.source.is_relative_to, within)):
            point = above.source / path.name
            if placement.source.is_dir():
                files.make_folder(point)
            elif not files.is_plain(files.status(point)):
                files.write(point, b"")


def with_covers(
    mounts: Mounts, plan: Plan, sockets: Collection[Path], empty_file: Path, empty_folder: Path
) -> Mounts:
    """`sockets` adds to the plan's. Raises JailError."""
    mounts = dict(mounts)
    for cover in list_covers(replace(plan, sockets=(*plan.sockets, *sockets))):
        shown = behind(mounts, cover.path)
        if not (shown and (found := files.status(shown.source))):
            continue
        if isinstance(cover, HideSocket):
            if stat.S_IFMT(found.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                mounts[cover.path] = Placement(empty_file, writable=False)
        elif files.is_link(found):
            # In a workspace, an earlier run has put it there, and it leads to nothing of the host's.
            if not plan.view.in_workspace(cover.path):
                raise JailError(
                    f"the link {shown.source} leads to something that must be protected, and a container "
                    "cannot be kept from rewriting it. Name the link's target instead."
                )
        elif cover.kind is Kind.HIDDEN:
            mounts[cover.path] = Placement(empty_folder if files.is_folder(found) else empty_file, False)
        else:
            mounts[cover.path] = Placement(shown.source, shown.writable and cover.kind is Kind.PINNED)
    return mounts
