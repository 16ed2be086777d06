"""The whole plan of one jail: its view, and the covers that keep the guard's files and git's from it."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from glob import glob
from pathlib import Path

from egressguard.config.places import default_policy, default_state
from egressguard.config.trust import system_roots
from egressguard.guest.layer.store import Layer
from egressguard.jail import JailError, own_code
from egressguard.jail.covers import Cover, Covers, Kind
from egressguard.jail.etc import own_etc
from egressguard.jail.git import Repositories
from egressguard.jail.home import furnish, git_settings, lasting_home
from egressguard.jail.mirrors import mirror_files
from egressguard.jail.options import Options, store_file
from egressguard.jail.survey import Survey, hide_private_settings
from egressguard.jail.toolchains import show_toolchains
from egressguard.jail.view import Placement, View, entries, homes, real

_COMMAND = "egressguard"
_make_private_folder = partial(Path.mkdir, mode=0o700)
_make_log = partial(Path.touch, mode=0o640)


def is_rotated(name: str, log: Path) -> bool:
    """Also while it is being compressed."""
    return bool(re.fullmatch(rf"\.?{re.escape(log.name)}\.[0-9]{{8}}T[0-9.]+Z(\.gz|\.partial)?", name))


def rotated_beside(log: Path) -> list[Path]:
    return [path for path in entries(log.parent) if is_rotated(path.name, log)]


def _folders_ahead_on_path(work: Path) -> Iterator[Path]:
    """Where the caller's shell looks for `egressguard` before it finds it."""
    for folder in (work / entry for entry in os.get_exec_path()):
        if os.path.isfile(folder / _COMMAND) and os.access(folder / _COMMAND, os.X_OK):
            return
        yield folder


class Plan:
    """Raises JailError."""

    def __init__(
        self, view: View, layer: Layer, options: Options, secrets: Sequence[Path], scripts: Sequence[Path]
    ) -> None:
        """`secrets` are the files that the guard reads secrets from, and `scripts` those that it runs."""
        self.view, self.layer = view, layer
        self.covers = covers = Covers(view)
        own_code.show_own_code(view)
        self.variables = show_toolchains(view)
        self._options, self._secrets = options, secrets
        instructions = [*options.profiles, *scripts]
        self._log = real(options.log)
        self._rotated = rotated_beside(self._log)
        store = store_file()
        self._store = [Path(f"{real(store)}{end}") for end in ("", "-wal", "-shm")] if store else []

        view.files |= own_etc(view)
        self._lasting_home = self._make_home(options.home)
        self._home_files = mirror_files(homes()[0], view.changeable, covers.notices.append)
        self._home_files |= git_settings(view) | dict(options.files)
        if options.overlay:
            layer.prepare_overlay()
            view.swap(view.work, Placement(layer.folder, writable=True, overlay=True))

        self._cover_inner_mounts()
        self._cover_code()
        self._cover_guard_files()
        for path in instructions:
            covers.read_only(path)
        hide_private_settings(covers)
        hidden = [
            *self._hide(options.hide),
            self._log,
            *self._rotated,
            *self._secrets,
            *entries(options.state),
        ]
        hidden += self._store
        single = dict.fromkeys(map(real, (options.policy_file, *instructions)), Kind.READ_ONLY)
        single |= dict.fromkeys(map(real, hidden), Kind.HIDDEN)
        survey = Survey(covers, own_code.libraries(), single)
        self.sockets = survey.sockets
        self._cover_git(survey.repositories)
        self.mounted_covers = covers.in_order()

        layer.facts.shared = [str(path) for path, writable in view.asked.items() if writable]
        closed = [path for path, writable in view.asked.items() if not writable]
        closed += (path for path in view.mounts if view.writable(path.parent) and not view.writable(path))
        # Not a hard link's cover: the jail can move that away with its folder, and use the name.
        closed += (path for path, cover in covers.paths.items() if cover.kind > Kind.PINNED and cover.watched)
        # Nor a file: if that is deleted outside, the jail can put a folder in its place.
        layer.facts.closed = [str(path) for path in closed if os.path.isdir(path)]
        layer.facts.direct = [name for name in layer.facts.shared if not view.in_overlay(Path(name))]
        layer.facts.all_found = survey.is_complete
        layer.facts.swept = not layer.facts.direct
        layer.facts.programs = [str(folder / _COMMAND) for folder in _folders_ahead_on_path(view.work)]
        layer.save()

    def _make_home(self, name: str | None) -> Path | None:
        if not name:
            return None
        home = real(homes()[0])
        if self.view.visible(home) or home == Path("/"):
            raise JailError(f"--home cannot take the place of {home}, which is shared with the jail.")
        self.view.placed[home] = Placement(lasting_home(self._options.state, name), writable=True)
        return self.view.placed[home].source

    def furnish_home(self, more: Mapping[str, bytes]) -> None:
        """Never a folder of the user's own that is shared: their browser would come to trust the CA."""
        home, view = real(homes()[0]), self.view
        wanted = {
            name: text for name, text in {**self._home_files, **more}.items() if not view.visible(home / name)
        }
        if self._lasting_home:
            furnish(self._lasting_home, wanted)
        else:
            view.files |= {home / name: content for name, content in wanted.items()}

    def _hide(self, patterns: Sequence[str]) -> Iterator[Path]:
        for pattern in map(os.path.expanduser, patterns):
            names = [pattern] if os.path.lexists(self.view.work / pattern) else []
            names = names or glob(pattern, root_dir=self.view.work, recursive=True, include_hidden=True)
            if not names:
                self.covers.notices.append(f"--hide {pattern} matches nothing.")
            for path in map(self.view.work.joinpath, names):
                self.covers.hide(path)
                yield path

    def _cover_inner_mounts(self) -> None:
        """A mount moves with a folder above it, and would leave its real path to the jail, unsearched."""
        for path, writable in self.view.asked.items():
            if self.view.writable(path.parent):
                self.covers.pin(path)
                if not writable and path.is_file():
                    self.covers.add(path, Cover(Kind.READ_ONLY, live=path == real(self._options.policy_file)))

    def _cover_code(self) -> None:
        covers, view = self.covers, self.view
        for path in own_code.prefixes():
            # The system's Python has /usr as its prefix, and /usr/src/app is a usual place to work.
            if not view.asked_within(real(path)):
                covers.read_only(path)
        for path in (*own_code.programs(), *own_code.libraries()):
            covers.read_only(path)
            for shared in filter(view.writable, view.asked):
                if shared.is_relative_to(real(path)):
                    raise JailError(
                        f"{path} holds the guard's code and must be read-only, so {shared} cannot be "
                        "writable. Work elsewhere, or install egressguard apart from this project."
                    )
        if sys.pycache_prefix:
            covers.read_only(Path(sys.pycache_prefix), make=_make_private_folder)
        for path in map(real, own_code.callers_search_path()):
            if view.writable(path) and covers.kind(path) is Kind.PINNED:
                covers.notices.append(
                    f"Python looks for modules in {path}, which the jail can write to. "
                    "Start `egressguard` itself, without PYTHONPATH or `python -m`."
                )

    def _cover_guard_files(self) -> None:
        covers, view, options = self.covers, self.view, self._options
        covers.hide(options.state, make=_make_private_folder)
        for path in filter(os.path.isfile, entries(options.state)):
            if real(path) in view.asked:
                raise JailError(f"{path} is the guard's own, and cannot be shared with the jail.")
        # The defaults too, even when not in use: another guard may use them, or the next.
        covers.hide(default_state(), make=_make_private_folder)
        if not view.asked_within(real(default_policy().parent)):
            covers.read_only(default_policy().parent, make=_make_private_folder)
        for path in filter(None, (default_policy(), options.upstream_ca, system_roots())):
            covers.read_only(path.absolute())

        policy = real(options.policy_file)
        ours = {
            policy,
            self._log,
            *self._rotated,
            real(options.state),
            *map(real, self._secrets),
            *self._store,
        }
        if view.writable(policy.parent) and view.asked_within(policy.parent):
            if not policy.exists():
                raise JailError(f"the jail could write {policy}. Make it first, with `egressguard init`.")
            self._warn_of_loose(policy, "change")
        else:
            # A save by rename removes a file's mount, but not its folder's.
            covers.read_only(policy.parent, make=_make_private_folder)
            if view.writable(policy.parent) and not ours.issuperset(entries(policy.parent)):
                covers.notices.append(f"{policy.parent} holds the policy, so all of it is read-only.")
        covers.read_only(options.policy_file, live=True)

        for path in (options.log, *self._store, *self._secrets):
            is_log, is_secret, target = path is options.log, path in self._secrets, real(path)
            if is_log and os.path.exists(target) and not target.is_file():
                covers.pin(path)
                continue
            covers.hide(path, make=None if is_secret else _make_log, live=is_secret)
            if not view.visible(target) or covers.kind(target.parent) is Kind.HIDDEN:
                continue
            if not view.asked_within(target.parent) and ours.issuperset(entries(target.parent)):
                covers.hide(target.parent)
            elif is_log:
                covers.logs.add(target)
            elif is_secret:
                self._warn_of_loose(target, "read")

    def _warn_of_loose(self, path: Path, verb: str) -> None:
        self.covers.notices.append(
            f"the jail has a moment to {verb} {path} whenever it is saved by rename. "
            "A folder of its own closes that gap."
        )

    def _cover_git(self, found: Sequence[Path]) -> None:
        roots = [path for path, writable in self.view.asked.items() if writable]
        # The search may have been cut short, and a repository above may keep its hooks below.
        tops = filter(os.path.lexists, (tree / ".git" for root in roots for tree in (root, *root.parents)))
        mounted = (root for root in roots if root.name == ".git")
        repositories = Repositories(self.covers, self.layer, dict.fromkeys((*found, *tops, *mounted)))
        linked = [path for path in repositories.commands if os.path.isfile(path) and path.stat().st_nlink > 1]
        if linked:
            Survey(self.covers, [], dict.fromkeys(linked, Kind.READ_ONLY))

    def protected(self) -> list[Path]:
        """For `verify`, which checks that none of these can be written."""
        options = self._options
        paths = map(real, [options.policy_file, options.log, options.state, *self._secrets])
        shown = [path for path in paths if path in self.view.places(path) and os.path.exists(path)]
        shown = [path for path in shown if self.covers.kind(path.parent) is not Kind.HIDDEN]
        return [path for path in (*shown, *map(real, own_code.libraries())) if os.pathsep not in str(path)]
