"""The jail's side of a run, in order: the layer, the plan, the session, and what is said afterwards."""

import os
from contextlib import ExitStack
from pathlib import Path

from egressguard.core.policy.model import Policy
from egressguard.guest.layer.finishing import afterword, finish
from egressguard.guest.layer.store import Layer, layers
from egressguard.jail import CANNOT_BUILD, JailError
from egressguard.jail.attention import Attention
from egressguard.jail.bubblewrap import Bubblewrap
from egressguard.jail.environment import command_files, environment, secret_files
from egressguard.jail.guard import Guard
from egressguard.jail.options import Options
from egressguard.jail.plan import Plan
from egressguard.jail.refusals import Refusals
from egressguard.jail.session import Session
from egressguard.jail.streams import say
from egressguard.jail.terminal import terminal_streams
from egressguard.jail.view import View, real


def run_jail(
    options: Options, view: View, policy: Policy, guard: Guard, name: str, cleanup: ExitStack
) -> int:
    """The exit status. The guard may still be starting."""
    log, state = options.log, options.state
    with ExitStack() as unless_it_runs:
        layer = _layer(options, view, name, unless_it_runs)
        cleanup.callback(layer.unlock)
        secrets = secret_files(policy, options.policy_file.parent)
        scripts = command_files(policy, options.policy_file.parent, options.ask_command)
        plan = Plan(view, layer, options, secrets, scripts)
        inside = environment(plan, policy, secrets, options.env, say)
        bubblewrap = Bubblewrap(view, options.command, inside, bool(terminal_streams()), options.network)
        unless_it_runs.pop_all()
    for notice in (*[f"this run is named {name}."] * (not options.name), *plan.covers.notices):
        say(notice)
    refusals, status = Refusals(log, guard.listener, name), CANNOT_BUILD
    attention = Attention(
        name, view.program("notify-send"), state if options.ask or options.ask_command else None
    )
    session = Session(options, plan, guard, refusals, attention)
    try:
        status = session.run(bubblewrap, policy.decrypts)
    finally:
        guard.stop()
        for message in (*refusals.summary(options.allow_command(), options.learn_command()), *session.notes):
            say(message)
        status = status or int(options.fail_on_refusal and refusals.count > 0)
        from egressguard.jail.record import record_run

        record_run(log, state, name, options.command[0], view.work, status)
        try:
            for message in afterword(layer):
                say(message)
        except OSError as error:
            say(f"the run's layer cannot be read ({error}). See: egressguard changes {layer.name}")
    return status


def _layer(options: Options, view: View, name: str, unless_it_runs: ExitStack) -> Layer:
    state, work = options.state, view.work
    if options.overlay and (real(state).is_relative_to(work) or work.is_relative_to(real(state))):
        raise JailError(
            f"with --overlay, the state folder must lie apart from {work}. Choose another --state."
        )
    earlier = [
        each
        for each in layers(state)
        if each.work == work and not (options.overlay and each.name == name) and not each.in_use()
    ]
    if waiting := [each.name for each in earlier if each.holds_work()]:
        say(f"this run does not see the changes that an earlier one left: egressguard changes {waiting[0]}")
    # Where there are two it is the newer, and an older one may not know the repository's format.
    git = view.program("git", first="/usr/local/bin")
    try:
        layer = Layer.create(state, name, work, options.overlay, git)
    except FileExistsError:
        if options.overlay:
            return _resumed(state, name, work)
        layer = Layer.create(state, f"{name}.{os.urandom(3).hex()}", work, False, git)
    unless_it_runs.callback(layer.remove)
    return layer


def _resumed(state: Path, name: str, work: Path) -> Layer:
    layer = Layer.load(state, name)
    if layer.work != work or not layer.facts.overlay:
        raise JailError(
            f"an earlier run named {name} has changes waiting in {layer.work}. "
            f"Choose another --name, or see: egressguard changes {name}"
        )
    layer.lock()
    # After a crash, this run would otherwise take the jail's repositories for the user's.
    for message in finish(layer):
        say(message)
    say(f"carrying on with the changes that {name} made before.")
    return layer
