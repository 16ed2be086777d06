"""`egressguard run`: its flags, which jail/flags.py declares."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from egressguard.cli.main import COMMANDS
from egressguard.cli.options import Read, fail
from egressguard.config.settings import StartError
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.jail import CANNOT_BUILD
from egressguard.jail.flags import FLAGS, read_options
from egressguard.jail.launch import launch
from egressguard.jail.options import Options
from egressguard.jail.profiles import Flag, Given, Profile
from egressguard.jail.streams import say
from egressguard.tools.review.factory import make_page

_HAVE_VARIABLES = (
    *("policy", "allow", "preset", "report", "ask", "ask-command"),
    *("log", "state", "upstream-ca", "upstream-direct", "relay-image"),
)
_MAY_HOLD_SECRETS = ("env", "ask-command", "upstream-proxy")
_NEVER_RAN = (CANNOT_BUILD, 126, 127)


def _option(name: str, flag: Flag) -> click.Option:
    variable = f"EGRESSGUARD_{name.upper().replace('-', '_')}" if name in _HAVE_VARIABLES else None
    if not flag.read:
        spelled = f"--{name}/--no-{name}" if f"no-{name}" in FLAGS else f"--{name}"
        return click.Option([spelled], envvar=variable, help=flag.meaning, is_flag=True)
    kind = Read(flag.metavar, str, splits=flag.repeatable)
    return click.Option([f"--{name}"], envvar=variable, help=flag.meaning, type=kind, multiple=True)


def _given(context: click.Context, values: dict[str, Any], source: ParameterSource) -> Iterator[Given]:
    for key, value in values.items():
        if context.get_parameter_source(key) is not source:
            continue
        name = key.replace("_", "-")
        if not isinstance(value, bool):
            yield from ((name, text) for text in value)
        elif value or f"no-{name}" in FLAGS:
            yield name if value else f"no-{name}", None


@click.command(
    params=[_option(name, flag) for name, flag in FLAGS.items() if name != "no-overlay"],
    context_settings={"allow_interspersed_args": False},
    options_metavar="[OPTIONS] --",
    epilog="Exits as CMD does, with 124 at the --timeout, or with 125 if the jail cannot be built.",
)
@click.argument("arguments", metavar="CMD [ARG]...", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, /, arguments: tuple[str, ...], **values: Any) -> None:
    """Run a command in a jail whose only way out is the guard.

    It works in a private copy of the project, whose changes wait for `egressguard changes`. The system and
    the toolchains on PATH are read-only, and your home folder, sockets and variables are absent. A profile's
    `command` is the default for CMD.
    """
    on_the_line, from_variables = given_flags(context, values)
    with exit_on_errors():
        options = read_options(arguments, on_the_line, from_variables)
        status = launch(options, make_page, may_ask=True)
    has_history = options.resume and (options.home or options.project_home)
    if has_history and status not in _NEVER_RAN and all(map(os.isatty, range(3))):
        how = _how_to_resume(options, on_the_line)
        say(f"to continue inside the jail, {how}. A command that the agent printed would run outside it.")
    sys.exit(status)


def _how_to_resume(options: Options, given: list[Given]) -> str:
    # --fresh would leave the work so far behind.
    given = [each for each in given if each[0] != "fresh"]
    agent = [*options.agent, *options.resume]
    profile = dict(given).get("profile")
    if profile and profile not in COMMANDS and len(given) == 2 and ("ask", None) in given:
        return f"run `{shlex.join(['egressguard', profile, *options.resume])}`"
    if any(name in _MAY_HOLD_SECRETS and not str(text).isidentifier() for name, text in given):
        return f"give `egressguard run` the same flags, and then `-- {shlex.join(agent)}`"
    flags = [f"--{name}" if text is None else f"--{name}={text}" for name, text in given]
    return f"run `{shlex.join(['egressguard', 'run', *flags, '--', *agent])}`"


def given_flags(context: click.Context, values: dict[str, Any]) -> tuple[list[Given], list[Given]]:
    """The flags that are on the command line, and those that come from variables."""
    on_the_line = _given(context, values, ParameterSource.COMMANDLINE)
    return list(on_the_line), list(_given(context, values, ParameterSource.ENVIRONMENT))


@contextmanager
def exit_on_errors() -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        fail(error)
    except BadValue as error:
        fail(str(error))
    except StartError as error:
        fail(str(error), CANNOT_BUILD)


def arguments_for(name: str, arguments: list[str]) -> list[str]:
    """The arguments of `run` that `egressguard NAME ARGUMENTS...` stands for."""
    profile = Profile()
    try:
        profile.add(name, FLAGS)
    except PolicyError as error:
        fail(error)
    if not profile.command:
        fail(f"{profile.paths[0]} has no `command`. Add one, as in `command: my-agent --its-flag`.")
    return ["--profile", name, "--ask", "--", *profile.command, *arguments]
