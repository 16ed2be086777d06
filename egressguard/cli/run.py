"""`egressguard run`: its flags, and wiring a jail to a guard of its own."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from ipaddress import IPv4Network
from pathlib import Path

import click

from egressguard.cli.options import Read, fail, path_type, policy_option
from egressguard.config import settings
from egressguard.config.limits import read_limits
from egressguard.config.loading import REFUSE_EVERYTHING, load_policy, policy_from
from egressguard.config.places import default_log, default_policy, default_state
from egressguard.config.secrets import missing_secrets
from egressguard.config.trust import public_folder
from egressguard.policy.file.schema import Flags
from egressguard.policy.model import Policy
from egressguard.policy.problems import BadValue, PolicyError
from egressguard.sandbox.jail import JailError
from egressguard.sandbox.jail.network import Network, read_forwarded, read_published
from egressguard.sandbox.jail.view import Mount, View, holds_home, read_mount, real
from egressguard.sandbox.relay.names import DEFAULT_RANGE, read_range

CANNOT_BUILD = 125
_NEVER = "1000GB"


def _read_log(text: str) -> Path:
    if path := settings.read_log_path(text):
        return path
    raise BadValue("standard output belongs to the command", "Name a file")


def _checked(name: str, read: Callable[[str], object]) -> Read:
    """Text for the guard, whose mistakes are found before anything starts."""

    def check(text: str) -> str:
        read(text)
        return text

    return Read(name, check)


def _read_variable(text: str) -> tuple[str, str | None]:
    """No message repeats the text: it may hold a secret."""
    name, separator, value = text.partition("=")
    if not (name.isascii() and name.isidentifier()):
        raise BadValue("this is not a variable's name", "Write it like NAME or NAME=VALUE")
    return name, value if separator else None


def _read_range(text: str) -> IPv4Network:
    try:
        return read_range(text)
    except ValueError as error:
        raise BadValue(str(error), "Choose a range that your programs never dial") from None


@click.command(
    context_settings={"allow_interspersed_args": False},
    options_metavar="[OPTIONS] --",
    epilog="Exits as CMD does, or with 125 if the jail cannot be built.",
)
@policy_option
@click.option(
    "--allow",
    type=Read("HOST", str),
    multiple=True,
    envvar="EGRESSGUARD_ALLOW",
    help="Allow a host beside the policy's. Repeatable.",
)
@click.option(
    "--report",
    is_flag=True,
    envvar="EGRESSGUARD_REPORT",
    help="Let unlisted public hosts through, and log them as would_deny.",
)
@click.option(
    "--mount",
    "mounts",
    type=Read("PATH[:ro]", read_mount),
    multiple=True,
    help="Share a folder, file or socket; with :ro, read-only. Repeatable.",
)
@click.option(
    "--env",
    "asked",
    type=Read("NAME[=VALUE]", _read_variable),
    multiple=True,
    help="Pass a variable in. Repeatable.",
)
@click.option(
    "--publish",
    type=Read("[OUTSIDE:]PORT", read_published),
    multiple=True,
    help="Make a server in the jail reachable on this machine's 127.0.0.1. Repeatable.",
)
@click.option(
    "--forward",
    type=Read("PORT", read_forwarded),
    multiple=True,
    help="Make this machine's 127.0.0.1:PORT appear in the jail, through the guard. Repeatable.",
)
@click.option("--no-capture", is_flag=True, help="Serve only programs that use the proxy variables.")
@click.option(
    "--capture-range",
    type=Read("RANGE", _read_range),
    help=f"The addresses that stand in for names in the jail.  [default: {DEFAULT_RANGE}]",
)
@click.option("--expose-home", is_flag=True, help="Accept your home folder, or /, as the working directory.")
@click.option("--client", metavar="NAME", help="Which of the policy's clients the jail is.")
@click.option(
    "--log",
    type=Read("FILE", _read_log),
    envvar="EGRESSGUARD_LOG",
    help="The decision log.  [default: in your state folder]",
)
@click.option("--state", type=path_type("DIR"), envvar="EGRESSGUARD_STATE", help="Where the CA is kept.")
@click.option(
    "--dns",
    type=_checked("IP[:PORT]", settings.read_dns_server),
    multiple=True,
    help="A DNS server for the guard. Repeatable.",
)
@click.option(
    "--upstream-ca",
    type=path_type(),
    envvar="EGRESSGUARD_UPSTREAM_CA",
    help="More roots to trust, for the guard and the jail.",
)
@click.option(
    "--upstream-proxy",
    type=_checked("URL", settings.read_parent),
    help="Send everything through this HTTP proxy.",
)
@click.option(
    "--upstream-resolves",
    is_flag=True,
    help="Pass names to the upstream proxy. Their addresses go unchecked.",
)
@click.option(
    "--limit",
    type=_checked("NAME=VALUE", lambda text: read_limits([text])),
    multiple=True,
    help="Change a limit of the guard. Repeatable.",
)
@click.argument("arguments", metavar="CMD [ARG]...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    policy_path: Path | None,
    allow: tuple[str, ...],
    report: bool,
    mounts: tuple[Mount, ...],
    asked: tuple[tuple[str, str | None], ...],
    publish: tuple[tuple[int, int], ...],
    forward: tuple[int, ...],
    no_capture: bool,
    capture_range: IPv4Network | None,
    expose_home: bool,
    client: str | None,
    log: Path | None,
    state: Path | None,
    dns: tuple[str, ...],
    upstream_ca: Path | None,
    upstream_proxy: str | None,
    upstream_resolves: bool,
    limit: tuple[str, ...],
    arguments: tuple[str, ...],
) -> None:
    """Run a command in a jail whose only way out is the guard.

    The working directory is writable, the system and the toolchains on PATH are read-only, and your home
    folder, sockets and variables are absent.
    """
    if sys.platform != "linux":
        fail(
            "the jail needs Linux. Elsewhere, use the Docker set-up or a Linux virtual machine.", CANNOT_BUILD
        )
    if no_capture and capture_range:
        raise click.UsageError("--capture-range has no meaning with --no-capture.")
    forward = tuple(dict.fromkeys(forward))
    allow += tuple(f"tcp://127.0.0.1:{port}" for port in forward)
    flags = [f"--policy={policy_path}"] * bool(policy_path) + [f"--upstream-ca={upstream_ca}"] * bool(
        upstream_ca
    )
    flags += ["--report"] * report + ["--upstream-resolves"] * upstream_resolves
    for flag, values in (("allow", allow), ("dns", dns), ("limit", limit)):
        flags += [f"--{flag}={value}" for value in values]
    # Its password must not show in `ps`.
    variables = {**os.environ, **({"EGRESSGUARD_UPSTREAM_PROXY": upstream_proxy} if upstream_proxy else {})}

    # These import only on Linux.
    from egressguard.sandbox.jail.bubblewrap import Bubblewrap
    from egressguard.sandbox.jail.environment import environment, secret_files
    from egressguard.sandbox.jail.guard import Guard, listener_for
    from egressguard.sandbox.jail.plan import GuardFiles, Plan
    from egressguard.sandbox.jail.refusals import Refusals
    from egressguard.sandbox.jail.session import Session, check_streams, say
    from egressguard.sandbox.jail.terminal import terminal_streams

    log, state = log or default_log(), state or default_state()
    try:
        with ExitStack() as cleanup:
            check_streams()
            network = Network(None if no_capture else capture_range or DEFAULT_RANGE, publish, forward)
            view = View(_working_directory(expose_home), mounts)
            for written in (log, public_folder(state)):
                view.refuse_planted_link(written)
            policy = _load(policy_path, Flags(allow, report))
            listener = listener_for(policy, client)
            flags += [f"--log={log}", f"--state={state}"]
            if view.writable(real(log)):
                # The jail could take the log's name between two files, or use up the budget with its own.
                flags += [f"--log-rotate={_NEVER}", "--log-budget=none"]
            _clean_up_on_signals()
            # First, as it takes longer than all the rest.
            guard = Guard(listener, flags, variables)
            cleanup.callback(guard.stop)

            policy_file = policy_path or default_policy()
            secrets = secret_files(policy, policy_file.parent)
            plan = Plan(view, GuardFiles(policy_file, log, state, secrets, upstream_ca))
            inside = environment(plan, policy, secrets, asked, say)
            bubblewrap = Bubblewrap(view, arguments, inside, bool(terminal_streams()), network)
            for notice in plan.covers.notices:
                say(notice)
            refusals = Refusals(log, listener)
            try:
                status = Session(plan, guard, refusals).run(bubblewrap)
            finally:
                guard.stop()
                for message in (*refusals.summary(), *plan.afterword()):
                    say(message)
    except PolicyError as error:
        fail(error)
    except BadValue as error:
        fail(str(error))
    except (JailError, OSError) as error:
        say(str(error))
        status = CANNOT_BUILD
    sys.exit(status)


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
