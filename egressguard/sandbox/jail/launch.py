"""One `egressguard run`, in order: the guard, the layer, the plan, the jail, and what is said afterwards."""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from egressguard.audit.record import event_record
from egressguard.audit.writer import DecisionLog
from egressguard.config.loading import REFUSE_EVERYTHING, load_policy, policy_from
from egressguard.config.places import default_policy
from egressguard.config.secrets import missing_secrets
from egressguard.config.trust import public_folder
from egressguard.policy.file.schema import Flags
from egressguard.policy.model import Policy
from egressguard.policy.problems import PolicyError
from egressguard.sandbox.jail import CANNOT_BUILD, JailError
from egressguard.sandbox.jail.attention import Attention
from egressguard.sandbox.jail.bubblewrap import Bubblewrap
from egressguard.sandbox.jail.environment import command_files, environment, secret_files
from egressguard.sandbox.jail.guard import Guard, listener_for
from egressguard.sandbox.jail.options import Options
from egressguard.sandbox.jail.plan import GuardFiles, Plan
from egressguard.sandbox.jail.refusals import Refusals
from egressguard.sandbox.jail.session import Session, check_streams, say
from egressguard.sandbox.jail.terminal import terminal_streams
from egressguard.sandbox.jail.view import View, holds_home, real
from egressguard.sandbox.layer import LayerError
from egressguard.sandbox.layer.finishing import afterword, finish
from egressguard.sandbox.layer.store import Layer, layers

_NEVER = 10**12


def launch(options: Options) -> int:
    """The exit status. Raises PolicyError or BadValue."""
    try:
        with ExitStack() as cleanup:
            return _launch(options, cleanup)
    except (JailError, LayerError, OSError) as error:
        say(str(error))
        return CANNOT_BUILD


def _launch(options: Options, cleanup: ExitStack) -> int:
    check_streams()
    log, state, network = options.log, options.state, options.network()
    view = View(_working_directory(options.expose_home), options.mount)
    for written in (log, public_folder(state)):
        view.refuse_planted_link(written)
    policy = _load(options.policy, Flags(options.allowed(), options.report))
    listener, name = listener_for(policy, options.client), options.run_name(view.work)
    flags = options.guard_flags(name)
    if view.writable(real(log)):
        # The jail could take the log's name between two files, or use up the budget with its own.
        flags += [f"--log-rotate={_NEVER}B", "--log-budget=none"]
    _clean_up_on_signals()
    # First, as it takes longer than all the rest.
    guard = Guard(listener, flags, options.guard_variables(view))
    cleanup.callback(guard.stop)

    with ExitStack() as unless_it_runs:
        layer = _layer(options, view, name, unless_it_runs)
        cleanup.callback(layer.unlock)
        policy_file = options.policy or default_policy()
        secrets = secret_files(policy, policy_file.parent)
        scripts = command_files(policy, policy_file.parent, options.ask_command)
        files = GuardFiles(
            policy_file, log, state, secrets, options.upstream_ca, [*options.profiles, *scripts]
        )
        plan = Plan(view, files, layer, options)
        inside = environment(plan, policy, secrets, options.env, say)
        bubblewrap = Bubblewrap(view, options.command, inside, bool(terminal_streams()), network)
        unless_it_runs.pop_all()
    for notice in (*[f"this run is named {name}."] * (not options.name), *plan.covers.notices):
        say(notice)
    refusals, status = Refusals(log, listener, name), CANNOT_BUILD
    attention = Attention(
        name, view.program("notify-send"), state if options.ask or options.ask_command else None
    )
    session = Session(plan, guard, refusals, attention, options.timeout)
    try:
        status = session.run(bubblewrap)
    finally:
        guard.stop()
        for message in (*refusals.summary(options.allow_command()), *session.notes):
            say(message)
        status = status or int(options.fail_on_refusal and refusals.count > 0)
        _record(log, state, name, options.command[0], view.work, status)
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
        each for each in layers(state) if each.work == work and each.name != name and not each.in_use()
    ]
    if waiting := [each.name for each in earlier if each.facts.overlay or not each.facts.swept]:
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


def _record(log: Path, state: Path, name: str, program: str, work: Path, status: int) -> None:
    """Not the arguments, which may hold a prompt or a secret."""
    with suppress(OSError):
        if log.is_file():
            writer = DecisionLog(log, _NEVER, None, state, name)
            writer.write(event_record("run", program=program, folder=str(work), exit_status=status))
            writer.close()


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


def _load(path: Path | None, flags: Flags) -> Policy:
    """As the guard will load it. Raises PolicyError."""
    if path is None and not default_policy().exists():
        return policy_from(REFUSE_EVERYTHING, str(default_policy()), flags)
    path = path or default_policy()
    policy = load_policy(path, flags)
    if problems := missing_secrets(policy, path.parent):
        raise PolicyError(problems)
    return policy
