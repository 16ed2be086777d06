"""The files from which git, run later outside the jail, would take commands."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.sandbox.jail import JailError
from egressguard.sandbox.jail.covers import Covers, Kind
from egressguard.sandbox.jail.view import entries, homes, real

_WORTH_PARSING = re.compile(rb"include|hookspath|worktree", re.IGNORECASE)
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)


def _read(path: Path) -> bytes:
    """A repository's files are the jail's to choose: one may be a pipe, or endless."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4 * 1024 * 1024)
    return b""


def _pointer(file: Path, prefix: bytes = b"") -> Path | None:
    text = _read(file).removeprefix(prefix).rstrip(b"\r\n")
    return file.parent / os.fsdecode(text) if text and len(text) < 4096 and b"\0" not in text else None


def _is_repository(folder: Path) -> bool:
    """An earlier run could have taken HEAD away, to put it back in this one. The others it cannot."""
    return any(os.path.isfile(folder / name) for name in ("HEAD", "config", "commondir"))


class Repositories:
    def __init__(self, covers: Covers) -> None:
        self._covers = covers
        self._view = covers.view
        self._seen: set[Path] = set()
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or homes()[0] / ".config").absolute()
        files = [Path("/etc/gitconfig"), homes()[0] / ".gitconfig", config_home / "git/config"]
        files += [
            Path(os.environ[name]).absolute() for name in ("GIT_CONFIG_GLOBAL",) if os.environ.get(name)
        ]
        self._user_settings = [pair for file in files for pair in self._settings(file, set())]

    def protect(self, tree: Path) -> None:
        """`tree` holds a `.git`: the repository itself, or a file that points to it."""
        try:
            self._tree(tree)
        except RecursionError:
            raise JailError(f"{tree / '.git'} nests too deeply to be protected. Move it away.") from None

    def _tree(self, tree: Path) -> None:
        marker = tree / ".git"
        if os.path.isdir(marker):
            # With `.git` damaged, git would take the tree itself for a repository, and obey its `config`.
            self._covers.forbid(tree / "HEAD")
            self._repository(marker, tree)
        elif folder := _pointer(marker, b"gitdir: "):
            self._covers.read_only(marker)
            if _is_repository(folder):
                self._repository(folder, tree)
                if tree == self._view.work and not self._view.visible(real(folder)):
                    shared = real(_pointer(folder / "commondir") or folder)
                    self._covers.notices.append(f"git keeps this folder's history in {shared}: see --mount.")

    def protect_folder(self, folder: Path) -> None:
        """A repository that is mounted without its working tree."""
        signs = (("HEAD", "objects"), ("config", "hooks"))
        if any(os.path.isfile(folder / file) and os.path.isdir(folder / inner) for file, inner in signs):
            self._repository(folder, folder.parent if folder.name == ".git" else folder)

    def _repository(self, folder: Path, tree: Path | None) -> None:
        covers = self._covers
        covers.pin(folder)
        folder = real(folder)
        common = real(_pointer(folder / "commondir") or folder)
        if common == folder:
            # This file would send git elsewhere for its config and hooks, and git fails on an empty one.
            covers.forbid(folder / "commondir")
        else:
            covers.read_only(folder / "commondir")
        settings = [*self._user_settings, *self._settings(common / "config", set())]
        if any(key == "extensions.worktreeconfig" for key, _ in settings):
            settings += self._settings(folder / "config.worktree", set())
        if moved := [value for key, value in settings if key == "core.worktree"]:
            tree = real(folder / moved[-1])
            if os.path.isfile(tree / ".git"):
                covers.read_only(tree / ".git")
        self._hooks(common / "hooks")
        for key, value in settings:
            if key == "core.hookspath" and value:
                self._hooks((tree or folder) / os.path.expanduser(value))
        if folder in self._seen:
            return
        self._seen.add(folder)
        for worktree in entries(common / "worktrees"):
            if real(worktree) not in self._seen and _is_repository(worktree):
                marker = _pointer(worktree / "gitdir")
                self._repository(worktree, marker.parent if marker else None)
        for module in self._modules(folder / "modules"):
            self._repository(module, None)

    def _modules(self, folder: Path) -> Iterator[Path]:
        """A submodule's name may hold slashes."""
        for entry in entries(folder):
            if _is_repository(entry):
                yield entry
            elif not os.path.islink(entry):
                yield from self._modules(entry)

    def _read_only(self, path: Path, make: Callable[[Path], object]) -> None:
        """A planted config must not have us make files among the guard's code or state."""
        self._covers.read_only(path, make=make if self._covers.kind(real(path)) is Kind.PINNED else None)

    def _hooks(self, folder: Path) -> None:
        if self._view.asked_within(real(folder)) and self._view.writable(real(folder)):
            self._covers.notices.append(f"git takes hooks from {folder}, which stays writable.")
            return
        self._read_only(folder, Path.mkdir)
        for hook in entries(folder):
            if os.path.islink(hook) and os.path.isfile(hook):
                self._covers.read_only(hook)

    def _settings(self, file: Path, seen: set[Path]) -> list[tuple[str, str]]:
        """Protects the file and all that it includes, under any condition, and returns what they set."""
        if real(file) in seen:
            return []
        seen.add(real(file))
        self._read_only(file, Path.touch)
        git = self._view.program("git") if _WORTH_PARSING.search(_read(file)) else None
        if not git:
            return []
        command = [str(git), "config", "--no-includes", "--null", "--list", "--file", str(file)]
        # A file that git cannot read here stops it outside too, so a failure hides nothing.
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", env={})
        settings = []
        for line in os.fsdecode(result.stdout).split("\0"):
            key, _, value = line.partition("\n")
            settings.append((key, value))
            if _INCLUDE.fullmatch(key) and value:
                settings += self._settings(file.parent / os.path.expanduser(value), seen)
        return settings
