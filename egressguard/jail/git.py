"""Keeping from the jail what git, run later outside, would take commands from.

Each git folder is swapped for a private copy, so no list of its dangerous files is needed. What is left is
the few places in a working tree to which the user's own config points.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from egressguard.guest.layer import files
from egressguard.guest.layer.git import index as git_index
from egressguard.guest.layer.git.command import Git
from egressguard.guest.layer.git.names import CONFIGS, has_head, is_repository
from egressguard.guest.layer.git.objects import STORES
from egressguard.guest.layer.git.private import BORROWED, Agreed, with_nested
from egressguard.guest.layer.places import way_to
from egressguard.guest.layer.store import Layer
from egressguard.jail import JailError
from egressguard.jail.commands import KEY_ENDINGS, files_of_command, is_command
from egressguard.jail.covers import Covers, Kind
from egressguard.jail.view import Placement, entries, homes, real

_WORTH_PARSING = re.compile(
    "|".join(("include", "path", "templatedir", "worktree", *KEY_ENDINGS)).encode(), re.I
)
# As the index holds it. Most have none, and then git need not be started.
_SUBMODULE_MODE = (0o160000).to_bytes(4)
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return files.read(real(path))
    return b""


def _pointer(file: Path, prefix: bytes = b"") -> Path | None:
    text = _read(file).removeprefix(prefix).rstrip(b"\r\n")
    return file.parent / os.fsdecode(text) if text and len(text) < 4096 and b"\0" not in text else None


def user_configs() -> list[Path]:
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or homes()[0] / ".config").absolute()
    found = [Path("/etc/gitconfig"), config_home / "git/config", homes()[0] / ".gitconfig"]
    return found + [Path(name).absolute() for name in [os.environ.get("GIT_CONFIG_GLOBAL")] if name]


class Repositories:
    """`found` holds each `.git` and each bare repository. Raises JailError or OSError."""

    def __init__(self, covers: Covers, layer: Layer, found: Iterable[Path]) -> None:
        self._covers, self._view, self._layer = covers, covers.view, layer
        self._git = Git(layer.facts.git)
        self._private: list[Path] = []
        # Files from which git takes commands. A hard link to one is as good as the file.
        self.commands: set[Path] = set()
        # Those, and the links on the way to them; and the working trees.
        self._sources: set[Path] = set()
        self._trees: set[Path] = set()
        # A run that carries on must not rely on the mounts that it had before.
        layer.facts.markers, layer.facts.hooks, layer.facts.open_hooks = [], [], []
        # A git folder can have several working trees, and an earlier run may have added one.
        trees = dict.fromkeys(pair for marker in found for pair in self._folders(marker))
        folders = sorted({folder for folder, _ in trees})
        for folder in folders:
            self._make_private(folder)
        for folder in map(Path, sorted(layer.facts.repositories)):
            if self._is_open(folder) and not self._view.in_overlay(folder):
                layer.forget(folder)
        trees |= dict.fromkeys((each, None) for folder in folders for each in with_nested(folder)[1:])
        user_settings = [pair for file in user_configs() for pair in self._settings(file, set())]
        layer.facts.source_names += _relative_hook_paths(user_settings)
        # What they name by its full path counts even where there is no repository.
        self._protect_named(user_settings, Path("/"))
        for folder, tree in trees:
            self._protect_sources(folder, tree, user_settings)
            if tree and not self._view.in_overlay(tree):
                self._swap_empty_submodules(folder, real(tree))
        names = (
            each.relative_to(tree)
            for each in self._sources
            for tree in self._trees.intersection(each.parents)
        )
        in_commits = (str(name) for name in names if ".git" not in name.parts)
        layer.facts.source_names = sorted({*layer.facts.source_names, *in_commits})

    def _folders(self, marker: Path) -> Iterable[tuple[Path, Path | None]]:
        """The git folders that `marker` is or points to, each with its working tree."""
        covers, view = self._covers, self._view
        self._layer.facts.markers.append(str(marker))
        folder = marker
        if not os.path.isdir(marker):
            folder = _pointer(marker, b"gitdir: ") or marker
            covers.read_only(marker)
        if not os.path.isdir(folder):
            return
        # The jail must not be able to put a folder of its own in this place.
        covers.pin(folder)
        yield real(folder), marker.parent if marker.name == ".git" else None
        common = real(_pointer(real(folder) / "commondir") or folder)
        if common != real(folder) and os.path.isdir(common):
            covers.pin(common)
            yield common, common.parent if common.name == ".git" else None
        if view.work.is_relative_to(marker.parent) and not view.visible(common):
            if marker.parent == view.work:
                covers.notices.append(f"git keeps this folder's history in {common}: see --mount.")
            elif not any(
                os.path.lexists(each / ".git")
                for each in (view.work, *view.work.parents)
                if marker.parent in each.parents
            ):
                covers.notices.append(
                    f"this folder is part of the repository {marker.parent}, which the jail does not see. "
                    f"For git to work, start there, or add --mount {marker.parent}"
                )

    def _is_private(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._private))

    def _is_open(self, path: Path) -> bool:
        """Whether the jail could write to the real file."""
        view = self._view
        return view.writable(path) and self._covers.kind(path) is Kind.PINNED and not self._is_private(path)

    def _make_private(self, folder: Path) -> None:
        if not self._is_open(folder) or not os.access(folder, os.R_OK | os.X_OK):
            return
        layer = self._layer
        if entries(folder) and not has_head(folder):
            # The jail could complete it, and so wake whatever config and hooks lie there.
            self._covers.read_only(folder)
            return
        if self._view.in_overlay(folder) and files.status(layer.upper / folder.relative_to(layer.work)):
            # This run made it, before it was resumed.
            return
        copy = files.status(layer.copy_of(folder))
        if copy and not (files.is_folder(copy) and str(folder) in layer.facts.repositories):
            # A link would show the jail whatever it leads to. Nothing would leave a copy that is not listed.
            raise JailError(
                f"this run held back its own {folder}, or was cut off while copying yours. "
                f"Choose another --name, or see: egressguard changes {layer.name}"
            )
        if not copy:
            for each in with_nested(folder):
                layer.facts.repositories[str(each)] = Agreed(new=not is_repository(each))
                layer.repository(each).create()
        for each in with_nested(folder):
            for store in map(each.joinpath, STORES):
                # A link must not show the jail anything new, nor anything that is hidden.
                if files.is_folder(files.status(store)):
                    self._view.placed[Path(f"{BORROWED}{store}")] = Placement(store, writable=False)
        self._place_copy(folder)

    def _swap_empty_submodules(self, folder: Path, tree: Path) -> None:
        """`git status` outside would enter a repository that the jail made there."""
        staged: set[bytes] = set()
        with suppress(OSError):
            if _SUBMODULE_MODE in _read(folder / "index"):
                staged = self._git.staged(folder, folder / "index")
        for path in (tree / os.fsdecode(name) for name in git_index.submodules(staged)):
            is_empty = real(path) == path and os.path.isdir(path) and not entries(path)
            if is_empty and self._is_open(path) and not self._view.asked_within(path):
                self._covers.pin(path)
                files.make_folder(self._layer.copy_of(path))
                self._layer.facts.submodules.append(str(path))
                self._place_copy(path)

    def _place_copy(self, folder: Path) -> None:
        self._view.swap(folder, Placement(self._layer.copy_of(folder), writable=True))
        self._private.append(folder)

    def _protect_sources(self, folder: Path, tree: Path | None, user_settings: list[tuple[str, str]]) -> None:
        common = real(_pointer(folder / "commondir") or folder)
        settings = [*self._settings(common / CONFIGS[0], set()), *self._settings(folder / CONFIGS[1], set())]
        self._layer.facts.source_names += _relative_hook_paths(settings)
        if not tree and (marker := _pointer(folder / "gitdir")):
            tree = marker.parent
        if moved := [value for key, value in settings if key == "core.worktree"]:
            tree = real(folder / moved[-1])
            self._covers.pin(folder / moved[-1])
        self._trees.update([real(tree)] if tree else [])
        self._hooks(common / "hooks")
        self._protect_named([*user_settings, *settings], tree or folder)

    def _protect_named(self, settings: list[tuple[str, str]], start: Path) -> None:
        for key, value in settings:
            if key == "core.hookspath" and value:
                self._hooks(start / _with_callees(os.path.expanduser(value)))
            elif key == "init.templatedir" and os.path.isabs(folder := os.path.expanduser(value)):
                self._hooks(Path(folder))
                self._hooks(Path(folder, "hooks"))
            elif is_command(key):
                for file in files_of_command(value, start):
                    self._source(file, partial(self._protect_program, key))

    def _source(self, path: Path, protect: Callable[[Path], object]) -> None:
        """Under an overlay nothing reaches the real file anyway, and `changes` marks it."""
        target = real(path)
        self.commands.add(target)
        steps = [step for step in way_to(path) if step == target or os.path.islink(step)]
        self._sources.update(steps)
        if self._view.in_overlay(target):
            self._layer.facts.git_sources += map(str, steps)
        elif self._is_open(target):
            protect(path)
        elif self._view.changeable(path) and not self._is_private(real(path.parent)):
            self._covers.pin(path)

    def _read_only(self, path: Path) -> None:
        self._covers.read_only(path, make=Path.touch)

    def _protect_program(self, key: str, path: Path) -> None:
        self._covers.read_only(path)
        if os.path.exists(path):
            self._covers.notices.append(f"{real(path)} is read-only, since git's setting {key} runs it.")
        else:
            # An empty file in its place would stay in the project, as in each one that a global setting fits.
            self._layer.facts.open_hooks.append(str(real(path)))

    def _hooks(self, folder: Path) -> None:
        if self._view.asked_within(real(folder)) and self._view.writable(real(folder)):
            self._covers.notices.append(f"git takes hooks from {folder}, which stays writable.")
            return
        self._source(folder, self._copy_hooks)
        for hook in entries(folder):
            if os.path.islink(hook):
                self._source(hook, self._read_only)
            self.commands.add(real(hook))

    def _copy_hooks(self, path: Path) -> None:
        """A copy and not a read-only mount, since git must be able to switch hooks that are tracked."""
        folder, layer = real(path), self._layer
        with suppress(OSError):
            folder.mkdir(parents=True)
        if not os.path.isdir(folder):
            self._read_only(path)
            return
        self._covers.pin(path)
        layer.copy_whole(folder)
        self._place_copy(folder)

    def _settings(self, file: Path, seen: set[Path]) -> list[tuple[str, str]]:
        """Protects the file and all that it includes, under any condition, and returns what they set."""
        if real(file) in seen:
            return []
        seen.add(real(file))
        self._source(file, self._read_only)
        settings = []
        # A file that git cannot read here stops it outside too, so a failure hides nothing.
        with suppress(OSError):
            if _WORTH_PARSING.search(text := _read(file)):
                settings = [
                    (key, value) for key, values in self._git.settings(text).items() for value in values
                ]
        for key, value in list(settings):
            if _INCLUDE.fullmatch(key) and value:
                settings += self._settings(file.parent / os.path.expanduser(value), seen)
        return settings


def _with_callees(hooks: str) -> str:
    """Husky's hooks, in `.husky/_`, only call the scripts in the folder above."""
    return os.path.normpath(hooks).removesuffix("/_")


def _relative_hook_paths(settings: list[tuple[str, str]]) -> list[str]:
    paths = (_with_callees(value) for key, value in settings if key == "core.hookspath")
    return [path for path in paths if not path.startswith(("/", "~", "..", ".git/")) and path != "."]
