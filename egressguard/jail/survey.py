"""Looking through what the jail will see, for sockets, repositories, hard links and private files."""

import errno
import os
import re
import socket
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egressguard.jail.covers import Covers, Kind
from egressguard.jail.layout import Layout
from egressguard.jail.paths import real

MOST_ENTRIES = 500_000
_SETTINGS_FOLDERS = (Path("/etc"), Path("/usr/local/etc"))
# Above this many hard links to the guard's code, their folders are covered instead of each file.
_MOST_SINGLE_LINKS = 100
# Past this many files, listing the guard's code is quicker than asking each file how many names it has.
_MOST_COUNTED = 5_000


def walk(roots: Iterable[Path], skipped: Iterable[Path] = ()) -> Iterator[os.DirEntry[str]]:
    """Breadth first, so that a limit cuts off what lies deepest."""
    folders, skip = deque(map(str, roots)), set(map(str, skipped))
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.path not in skip:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry


def _is_dead_socket(path: str) -> bool:
    """One that a server left behind must stay removable. A datagram's `connect` disturbs no listener."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        # The path itself may be too long for a socket's address.
        handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            return probe.connect_ex(f"/proc/self/fd/{handle}") == errno.ECONNREFUSED
        finally:
            os.close(handle)
    return False


def hide_private_settings(covers: Covers) -> None:
    """Root without capabilities still owns /etc/shadow and the host's keys."""
    view = covers.view
    # Those of Homebrew's programs.
    shown = [folder for folder in view.isolated if folder.parent.name == "etc"]
    for entry in walk(map(real, (*_SETTINGS_FOLDERS, *shown)), view.asked):
        with suppress(OSError):
            if not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH:
                path = Path(entry.path)
                if os.access(path, os.R_OK) and view.visible(path) and not view.asked_within(path):
                    covers.add(path, Kind.HIDDEN)


@dataclass(frozen=True, slots=True)
class Findings:
    # Each `.git`, and each bare repository.
    repositories: tuple[Path, ...]
    sockets: tuple[Path, ...]


def search_shared_folders(covers: Covers, code: Iterable[Path], files: dict[Path, Kind]) -> Findings:
    """Searches the real folders that the jail is given, and covers each hard link to a protected file.

    `code` holds the folders of the guard's code, and `files` its single files. A workspace is not searched,
    since it holds only what we put there.
    """
    return _Search(covers, code).run(files)


class _Search:
    def __init__(self, covers: Covers, code: Iterable[Path]) -> None:
        self._covers = covers
        view = covers.view
        self._repositories: list[Path] = []
        self._sockets: list[Path] = []
        self._links: dict[Path, Kind] = {}
        self._unlisted_code = _within_reach(view, code)
        # Through a second mount, even a file with one name can be the guard's.
        one_mount = _in_one_mount([*self._unlisted_code, *filter(view.writable, view.asked)])
        self._left_to_count = _MOST_COUNTED if one_mount else 0

    def run(self, files: dict[Path, Kind]) -> Findings:
        covers, view = self._covers, self._covers.view
        inodes: dict[int, tuple[str, Kind]] = {}
        for path, kind in files.items():
            with suppress(OSError):
                inodes[path.stat().st_ino] = (str(path), kind)
        for root in view.asked:
            view.refuse_closed(root)
        closed = [path for path, kind in covers.paths.items() if kind is Kind.HIDDEN]
        closed += (path for path in view.mounts if not view.writable(path))
        for count, entry in enumerate(walk(view.asked.keys() - {view.project}, [*view.asked, *closed])):
            if count == MOST_ENTRIES:
                covers.notices.append(
                    f"only the first {MOST_ENTRIES:,} files were searched for sockets and repositories."
                )
                break
            with suppress(OSError):
                self._look_at(entry, inodes)
        self._cover_links()
        return Findings(tuple(self._repositories), tuple(self._sockets))

    def _look_at(self, entry: os.DirEntry[str], inodes: dict[int, tuple[str, Kind]]) -> None:
        if entry.name == ".git":
            self._repositories.append(Path(entry.path))
        elif entry.name == "HEAD" and self._is_bare(Path(entry.path).parent):
            self._repositories.append(Path(entry.path).parent)
        if entry.is_file(follow_symlinks=False):
            if self._unlisted_code and self._may_have_another_name(entry):
                # Installers such as uv give every environment a hard link to the same file.
                for each in walk(self._unlisted_code):
                    inodes.setdefault(each.inode(), (each.path, Kind.READ_ONLY))
                self._unlisted_code = []
            original, kind = inodes.get(entry.inode(), (entry.path, Kind.PINNED))
            if original != entry.path and os.path.samefile(original, entry.path):
                self._links[Path(entry.path)] = kind
        elif entry.is_dir(follow_symlinks=False):
            self._covers.view.refuse_closed(entry.path)
        elif not entry.is_symlink():
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISFIFO(mode) or (stat.S_ISSOCK(mode) and not _is_dead_socket(entry.path)):
                self._sockets.append(Path(entry.path))

    def _is_bare(self, folder: Path) -> bool:
        """What lies in a `.git` goes with that, unless the `.git` is above the shared folder."""
        asked = self._covers.view.asked
        top = next(each for each in (folder, *folder.parents) if each.name == ".git" or each in asked)
        names = {name for name in ("commondir", "objects", "refs") if os.path.lexists(folder / name)}
        return top.name != ".git" and ("commondir" in names or names == {"objects", "refs"})

    def _may_have_another_name(self, entry: os.DirEntry[str]) -> bool:
        self._left_to_count -= 1
        return self._left_to_count < 0 or entry.stat(follow_symlinks=False).st_nlink != 1

    def _cover_links(self) -> None:
        covers, view = self._covers, self._covers.view
        links = {path: kind for path, kind in self._links.items() if covers.kind(path) < kind}
        links = {path: kind for path, kind in links.items() if kind is Kind.HIDDEN or view.writable(path)}
        many = len(links) > _MOST_SINGLE_LINKS
        for path, kind in links.items():
            folder = path.parent
            whole = many and kind is Kind.READ_ONLY and folder.name not in ("site-packages", "bin")
            # No pins: a mount moves along with a renamed parent, and only the content matters here.
            covers.add(folder if whole and not view.asked_within(folder) else path, kind)
        if links:
            covers.notices.append(
                f"hard links to protected files are covered too: {min(links)} ({len(links):,} in all)."
            )


def _within_reach(view: Layout, code: Iterable[Path]) -> list[Path]:
    """A hard link cannot leave its file system."""
    devices = {path.stat().st_dev for path, writable in view.asked.items() if writable}
    folders = {real(path) for path in code if path.stat().st_dev in devices}
    return [path for path in folders if not folders.intersection(path.parents)]


def _in_one_mount(folders: Iterable[Path]) -> bool:
    """Whether the folders, and all that lies below them, are in a single mount."""
    lines = Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]
    written = (line.split(b" ")[4] for line in lines)
    points = {re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), each) for each in written}
    points = {point.rstrip(b"/") + b"/" for point in points}
    above = set()
    for folder in (os.fsencode(each).rstrip(b"/") + b"/" for each in folders):
        if any(point != folder and point.startswith(folder) for point in points):
            return False
        above.add(frozenset(filter(folder.startswith, points)))
    return len(above) <= 1
