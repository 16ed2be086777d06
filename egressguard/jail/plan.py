"""The whole plan of one jail: its view, and the covers that keep the guard's files and git's from it."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from egressguard.config.places import default_policy, default_state
from egressguard.config.trust import system_roots
from egressguard.jail import JailError, own_code
from egressguard.jail.covers import Covers, Kind
from egressguard.jail.etc import own_etc
from egressguard.jail.home import furnish, git_settings, lasting_home
from egressguard.jail.mirrors import mirror_files
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles, rotated_beside
from egressguard.jail.survey import Survey, hide_private_settings
from egressguard.jail.toolchains import show_toolchains
from egressguard.jail.view import Placement, View, entries, homes, real

_make_private_folder = partial(Path.mkdir, mode=0o700)
_make_log = partial(Path.touch, mode=0o640)


class Plan:
    """Raises JailError."""

    def __init__(self, view: View, options: Options, own: OwnFiles) -> None:
        self.view, self._options, self._own = view, options, own
        self.covers = covers = Covers(view)
        covers.notices += own.notices
        own_code.show_own_code(view)
        self.variables = show_toolchains(view)

        view.files |= own_etc(view)
        self._lasting_home = self._make_home(options.home)
        self._home_files = mirror_files(homes()[0], view.changeable, covers.notices.append)
        self._home_files |= git_settings(view) | dict(options.files)

        self._cover_inner_mounts()
        self._cover_code()
        self._cover_guard_files()
        for path in own.instructions:
            covers.read_only(path)
        hide_private_settings(covers)
        for path in own.hidden:
            covers.hide(path)
        hidden = [*own.hidden, own.log, *rotated_beside(own.log), *own.secrets, *own.store]
        single = dict.fromkeys(map(real, (own.policy, *own.instructions)), Kind.READ_ONLY)
        single |= dict.fromkeys(map(real, (*hidden, *entries(options.state))), Kind.HIDDEN)
        survey = Survey(covers, own_code.libraries(), single)
        self.sockets = survey.sockets
        self._cover_git(survey.repositories)

    def covers_now(self) -> dict[Path, Kind]:
        """Called once the guard serves, since it makes its log, and may have compressed an older one."""
        for path in (self._own.log, *rotated_beside(self._own.log), *self._own.store):
            if path.is_file():
                self.covers.hide(path)
        return self.covers.in_order()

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

    def _cover_inner_mounts(self) -> None:
        """A mount moves with a folder above it, and would leave its real path to the jail, unsearched."""
        for path, writable in self.view.asked.items():
            if self.view.writable(path.parent):
                self.covers.pin(path)
                if not writable and path.is_file():
                    self.covers.add(path, Kind.READ_ONLY)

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

        own = self._own
        # A save by rename removes a file's mount, but not its folder's.
        covers.read_only(own.policy.parent, make=_make_private_folder)
        covers.read_only(options.policy_file)
        if view.writable(own.policy.parent) and not own.has_own_folder(own.policy, view):
            covers.notices.append(f"{own.policy.parent} holds the policy, so all of it is read-only.")
        for path in (options.log, *own.store, *own.secrets):
            target = real(path)
            if path is options.log and os.path.exists(target) and not target.is_file():
                covers.pin(path)
                continue
            covers.hide(path, make=None if path in own.secrets else _make_log)
            if view.shows_real(target) and own.has_own_folder(target, view):
                covers.hide(target.parent)

    def _cover_git(self, found: Sequence[Path]) -> None:
        """In a real folder, git's folders are read-only unless a --mount names them."""
        view = self.view
        # The search may have been cut short.
        tops = [path / ".git" for path in view.asked if os.path.lexists(path / ".git")]
        for path in dict.fromkeys((*found, *tops)):
            if not view.asked_within(real(path)):
                self.covers.read_only(path)

    def protected(self) -> list[Path]:
        """For `verify`, which checks that none of these can be written."""
        own, view = self._own, self.view
        paths = map(real, [own.policy, own.log, self._options.state, *own.secrets])
        shown = [path for path in paths if path in view.places(path) and os.path.exists(path)]
        shown = [path for path in shown if self.covers.kind(path.parent) is not Kind.HIDDEN]
        shown += map(real, own_code.libraries())
        return [path for path in shown if os.pathsep not in str(path) and not view.in_workspace(path)]
