"""The jail's side of a run, in order: the workspace, the plan, the session, and what is said afterwards."""

from collections.abc import Mapping
from contextlib import ExitStack

from egressguard.core.policy.model import Policy
from egressguard.jail import CANNOT_BUILD, JailError
from egressguard.jail.attention import Attention
from egressguard.jail.backend import Backend
from egressguard.jail.bubblewrap import find, fix
from egressguard.jail.environment import environment, secret_values, without_secret_files
from egressguard.jail.guard import Serving
from egressguard.jail.guard_settings import guard_variables
from egressguard.jail.namespaces import Namespaces
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles
from egressguard.jail.plan import Plan, make_plan
from egressguard.jail.run_policy import with_client
from egressguard.jail.screen import Screen
from egressguard.jail.session import Session
from egressguard.jail.streams import say
from egressguard.jail.view import View
from egressguard.jail.workspaces import open_workspace
from egressguard.workspace.folders import Workspace
from egressguard.workspace.git import NoSandbox


def _backend(options: Options, plan: Plan, variables: Mapping[str, str], name: str) -> Backend:
    if not options.image:
        return Namespaces(options, plan, variables)
    # A plain run starts sooner without this code.
    from egressguard.jail.container.backend import Container
    from egressguard.jail.container.held_open import HeldOpen

    return (HeldOpen if options.harness else Container)(options, plan, variables, name)


def run_jail(
    options: Options,
    view: View,
    policy: Policy,
    own: OwnFiles,
    guard: Serving,
    name: str,
    workspace: Workspace | None,
    may_ask: bool,
    cleanup: ExitStack,
) -> int:
    """The exit status. The guard may still be starting."""
    log, state, options = options.log, options.state, with_client(options, policy)
    try:
        workspace = workspace and open_workspace(workspace, options, view, own, cleanup)
    except NoSandbox as error:
        raise JailError(f"{error}\n{fix(find(view))}") from None
    secrets = secret_values(policy, own.secrets)
    plan = without_secret_files(make_plan(view, options, own), secrets)
    backend = _backend(options, plan, environment(plan, policy, secrets, options, say), name)
    if not options.name:
        say(f"this run is named {name}.")
    for notice in plan.notices:
        say(notice)
    refusals, status = guard.refusals(), CANNOT_BUILD
    attention = Attention(
        name, view.program("notify-send"), state if options.ask or options.ask_command else None
    )
    screen = Screen(options, name, refusals, attention.questions, guard_variables(view))
    session = Session(options, plan, backend, guard, refusals, attention, screen)
    try:
        status = session.run(policy.decrypts)
    finally:
        guard.stop()
        summary = list(refusals.summary(options.allow_command(), options.learn_command()))
        # A harness has the decisions, and the advice would name files that are about to be removed.
        for message in session.notes if options.harness else (*summary, *session.notes):
            say(message)
        status = status or int(options.fail_on_refusal and refusals.count > 0)
        # Importing these at the top would delay the jail's start. They are loaded while bubblewrap works.
        from egressguard.jail.conclusion import conclude, offer
        from egressguard.jail.record import record_run

        if workspace and not conclude(workspace, applying=options.apply and not status):
            status = 1
        record_run(log, state, name, options.command[0], view.work, status)
    if workspace and may_ask and not options.apply:
        offer(workspace)
    return status
