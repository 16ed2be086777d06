"""One run, for the command line and for `egressguard.run`: check what was asked, start the guard, go on."""

import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.config.importing import without_collection
from egressguard.config.trust import public_folder
from egressguard.jail import CANNOT_BUILD, JailError, own_code
from egressguard.jail.guard import Guard, Serving, listener_for
from egressguard.jail.guard_settings import guard_settings, guard_variables
from egressguard.jail.leftovers import clear_abandoned_containers
from egressguard.jail.logins import with_logins
from egressguard.jail.options import Options, store_file
from egressguard.jail.own_files import OwnFiles
from egressguard.jail.paths import holds_home, real
from egressguard.jail.run_policy import load_run_policy
from egressguard.jail.seccomp import compile_filter
from egressguard.jail.sharing import with_home
from egressguard.jail.streams import check_streams, say
from egressguard.jail.view import View
from egressguard.jail.workspaces import choose_workspace, close_workspace
from egressguard.serve.page import PageFactory
from egressguard.workspace import WorkspaceError
from egressguard.workspace.folders import Workspaces
from egressguard.workspace.project import find_project


def launch(options: Options, make_page: PageFactory, *, may_ask: bool = False) -> int:
    """The exit status. Raises PolicyError, BadValue, or StartError if the guard does not start.

    With `may_ask`, a user at a terminal is asked at the end what to do with the work.
    It forks and takes over signals, so the process must have no other thread and nothing else to do.
    """
    try:
        with ExitStack() as cleanup:
            return _launch(options, make_page, may_ask, cleanup)
    except (JailError, WorkspaceError, OSError) as error:
        say(str(error))
        return CANNOT_BUILD


def _launch(options: Options, make_page: PageFactory, may_ask: bool, cleanup: ExitStack) -> int:
    if sys.platform != "linux":
        raise JailError("the jail needs Linux. Elsewhere, use the Docker set-up or a Linux virtual machine.")
    check_streams()
    own_code.narrow_search_path()
    log, state = options.log, options.state
    # If our parent ignored SIGCHLD, the exit status of each child is lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    work = _working_directory(options.expose_home)
    workspaces = Workspaces(
        state, compile_filter, (real(each.path) for each in options.mount if each.writable)
    )
    project = None if options.no_overlay else find_project(work, workspaces.git_for, holds_home)
    view = View(work, options.mount, project, system=not options.image)
    for written in filter(None, (log, public_folder(state), store_file())):
        view.refuse_planted_link(written)
    policy = load_run_policy(options)
    for rule in policy.without_effect:
        if rule.is_in_force(time.time()):
            say(
                f"{rule.place}: the entry {rule.label} has no effect, because a profile or --preset "
                "restricts that host. Remove it, or give it `override: true` to lift those rules."
            )
    for rule in policy.held_back:
        if rule.is_in_force(time.time()):
            say(
                f"{rule.place}: the entry {rule.label} lists more than a profile or --preset allows, so only "
                "what both allow will pass. To lift those rules, give it `override: true`."
            )
    own = OwnFiles(options, work, policy)
    own.refuse_loose(view)
    options = with_logins(with_home(options, view, own), cleanup)
    listener = listener_for(policy, None if options.guard else options.client)
    name = options.run_name(project or work)
    _clean_up_on_signals()
    clear_abandoned_containers(state, view)
    workspace = None
    if project:
        workspace = choose_workspace(workspaces, options, project, name)
        cleanup.callback(close_workspace, workspace)
        name = options.name or workspace.name
    # The guard would make the folder readable by all. If this fails, whatever needs the folder says why.
    with suppress(OSError):
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
    guard = _guard(options, view, own, listener, name, make_page)
    cleanup.callback(guard.stop)
    # This is imported only now, so that this process and the guard load their own code side by side. The
    # benchmark of `run -- true` needs that, and needs the collector to be off meanwhile.
    with without_collection():
        from egressguard.jail.running import run_jail

    return run_jail(options, view, policy, own, guard, name, workspace, may_ask, cleanup)


def _guard(
    options: Options, view: View, own: OwnFiles, listener: str, name: str, make_page: PageFactory
) -> Serving:
    if options.guard:
        # Signing a token needs slow libraries.
        from egressguard.jail.shared_guard import SharedGuard

        return SharedGuard(options, name)
    # A rotated log would appear where the jail sees it, or be copied into the next workspace.
    rotates_log = not view.visible(own.log) or own.log.is_relative_to(real(options.state))
    settings = guard_settings(options, name, rotates_log=rotates_log)
    return Guard(listener, settings, guard_variables(view), make_page, options.harness, options.verify)


def _clean_up_on_signals() -> None:
    """Until the command runs. From then on, signals go to it."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _working_directory(expose_home: bool) -> Path:
    try:
        work = Path.cwd()
    except OSError as error:
        raise JailError(
            f"the working directory cannot be used ({error.strerror}). Change to another."
        ) from None
    if holds_home(work) and not expose_home:
        raise JailError(
            f"{work} as the working directory would give the jail your keys and shell start-up files. "
            "Change to a project's folder, or pass --expose-home."
        )
    return work
