"""The plan of one jail: what it sees, and the covers that protect the guard's files and git's."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType

from egressguard.config.places import default_policy, default_state
from egressguard.config.trust import system_roots
from egressguard.decrypt.logins.store import LoginStore
from egressguard.jail import JailError, own_code
from egressguard.jail.covers import Covers, Kind
from egressguard.jail.etc import own_etc
from egressguard.jail.home import git_settings, lasting_home
from egressguard.jail.layout import Layout, Placement
from egressguard.jail.mirrors import mirror_files
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles, rotated_beside
from egressguard.jail.paths import entries, homes, real
from egressguard.jail.pnpm import with_pnpm_store
from egressguard.jail.survey import hide_private_settings, search_shared_folders
from egressguard.jail.toolchains import advise_mount, show_toolchains
from egressguard.jail.view import View

_make_private_folder = partial(Path.mkdir, mode=0o700)
_make_log = partial(Path.touch, mode=0o640)


@dataclass(frozen=True, slots=True)
class Plan:
    view: Layout
    covers: Mapping[Path, Kind]
    # Sockets and named pipes that were found in the shared folders.
    sockets: tuple[Path, ...]
    # The guard may make these files only later, so `operations` covers them then.
    log: Path
    store: tuple[Path, ...]
    # The jail's own files, with their content: read-only over a visible one, or else a writable copy.
    files: Mapping[Path, bytes]
    # By their names in the home folder.
    home_files: Mapping[str, bytes]
    # The host's folder behind --home.
    lasting_home: Path | None
    # What the toolchains need in order to find their parts.
    variables: Mapping[str, str]
    protected: tuple[Path, ...]
    # What to tell the user before the command starts.
    notices: tuple[str, ...]

    def files_for_home(self, trust: Mapping[str, bytes]) -> dict[str, bytes]:
        """Nothing goes into a folder that the user shares, or their browser would come to trust the CA."""
        home, files = real(homes()[0]), {**self.home_files, **trust}
        return {name: content for name, content in files.items() if not self.view.visible(home / name)}


def make_plan(view: View, options: Options, own: OwnFiles) -> Plan:
    """Completes the view that the user asked for, and freezes it. Raises JailError.

    On the host it makes only the lasting home, and those missing files and folders that need a cover.
    """
    variables, etc_files, advice = {}, {}, list[str]()
    home_files = mirror_files(homes()[0], view.changeable, advice.append)
    if not options.image:
        own_code.show_own_code(view)
        variables = show_toolchains(view)
        advice += advise_mount(view, options.command[0]) if options.command else []
        home_files = with_pnpm_store(view, home_files)
        etc_files = own_etc(view)
    home = _place_lasting_home(view, options.state, options.home) if options.home else None

    layout = view.frozen()
    covers = Covers(layout)
    covers.notices += [*own.notices, *advice]
    home_files |= git_settings(view) | dict(options.files)
    _cover_inner_mounts(covers)
    _cover_code(covers)
    _cover_guard_files(covers, options, own)
    for path in own.instructions:
        covers.read_only(path)
    if not options.image:
        hide_private_settings(covers)
    for path in own.hidden:
        covers.hide(path)
    found = search_shared_folders(covers, own_code.libraries(), _single_files(options, own))
    _cover_git(covers, found.repositories)
    return Plan(
        view=layout,
        covers=MappingProxyType(covers.paths),
        sockets=found.sockets,
        log=own.log,
        store=tuple(own.store),
        files=MappingProxyType(etc_files),
        home_files=MappingProxyType(home_files),
        lasting_home=home,
        variables=MappingProxyType(variables),
        protected=tuple(_protected(covers, options, own)),
        notices=tuple(covers.notices),
    )


def _place_lasting_home(view: View, state: Path, name: str) -> Path:
    home = real(homes()[0])
    if view.visible(home) or home == Path("/"):
        raise JailError(f"--home cannot take the place of {home}, which is shared with the jail.")
    view.placed[home] = Placement(lasting_home(state, name), writable=True)
    return view.placed[home].source


def _single_files(options: Options, own: OwnFiles) -> dict[Path, Kind]:
    """The cover that a hard link to each of these files needs."""
    hidden = [*own.hidden, own.log, *rotated_beside(own.log), *own.secrets, *own.store]
    files = dict.fromkeys(map(real, (own.policy, *own.instructions)), Kind.READ_ONLY)
    return files | dict.fromkeys(map(real, (*hidden, *entries(options.state))), Kind.HIDDEN)


def _cover_inner_mounts(covers: Covers) -> None:
    """A mount moves when a folder above it is renamed, and the jail could then fill its old path."""
    for path, writable in covers.view.asked.items():
        if covers.view.writable(path.parent):
            covers.pin(path)
            if not writable and path.is_file():
                covers.add(path, Kind.READ_ONLY)


def _cover_code(covers: Covers) -> None:
    view = covers.view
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
    for path in map(real, own_code.extra_search_path()):
        if view.writable(path) and covers.kind(path) is Kind.PINNED:
            covers.notices.append(
                f"Python looks for modules in {path}, which the jail can write to. "
                "Start `egressguard` itself, without PYTHONPATH or `python -m`."
            )


def _cover_guard_files(covers: Covers, options: Options, own: OwnFiles) -> None:
    view = covers.view
    covers.hide(options.state, make=_make_private_folder)
    own_files = [real(path) for path in entries(options.state) if os.path.isfile(path)]
    logins = [real(LoginStore(state).folder) for state in (options.state, default_state())]
    for path in view.asked:
        if any(map(path.is_relative_to, (*own_files, *logins))):
            raise JailError(f"{path} is the guard's own, and cannot be shared with the jail.")
    # The defaults too, even when not in use: another guard may use them, or the next.
    covers.hide(default_state(), make=_make_private_folder)
    if not view.asked_within(real(default_policy().parent)):
        covers.read_only(default_policy().parent, make=_make_private_folder)
    for path in filter(None, (default_policy(), options.upstream_ca, system_roots())):
        covers.read_only(path.absolute())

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


def _cover_git(covers: Covers, found: Sequence[Path]) -> None:
    """In a real folder, git's folders are read-only unless a --mount names them."""
    view = covers.view
    # The search may have been cut short.
    tops = [path / ".git" for path in view.asked if os.path.lexists(path / ".git")]
    for path in dict.fromkeys((*found, *tops)):
        if not view.asked_within(real(path)):
            covers.read_only(path)


def _protected(covers: Covers, options: Options, own: OwnFiles) -> list[Path]:
    """The paths that `verify` should find it cannot write to."""
    view = covers.view
    paths = map(real, [own.policy, own.log, options.state, *own.secrets])
    shown = [path for path in paths if path in view.places(path) and os.path.exists(path)]
    shown = [path for path in shown if covers.kind(path.parent) is not Kind.HIDDEN]
    shown += filter(view.visible, map(real, own_code.libraries()))
    return [path for path in shown if os.pathsep not in str(path) and not view.in_workspace(path)]
