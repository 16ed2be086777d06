"""`egressguard run`: its flags."""

import sys
from collections.abc import Callable
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import click

from egressguard.cli.options import Read, fail, path_type, policy_option
from egressguard.config import settings
from egressguard.config.limits import read_limits
from egressguard.policy.problems import BadValue, PolicyError
from egressguard.policy.units import read_duration
from egressguard.sandbox.jail import CANNOT_BUILD
from egressguard.sandbox.jail.network import read_forwarded, read_published
from egressguard.sandbox.jail.options import Options, read_name
from egressguard.sandbox.jail.view import read_mount
from egressguard.sandbox.profiles import Flag, Profile
from egressguard.sandbox.relay.names import DEFAULT_RANGE, read_range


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


def _read_timeout(text: str) -> float:
    if (seconds := read_duration(text)) <= 0:
        raise BadValue("the command would have no time at all", "Leave --timeout out for no limit")
    return seconds


def _read_ask_command(text: str) -> str:
    if text.lstrip().startswith(("./", "../")):
        raise BadValue("it does not run in the working directory, which is the jail's", "Give the whole path")
    return text


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A profile's flags go before those on the line, which so add to them or replace them."""
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        flags = {
            name.removeprefix("--"): Flag(
                each.type._read if isinstance(each.type, Read) else None, each.multiple
            )
            for each in self.params
            if isinstance(each, click.Option)
            for name in (*each.opts, *each.secondary_opts)
        }
        ctx.obj = profile = Profile()
        try:
            for name in dict.fromkeys(given.get("profile", ())):
                profile.add(name, flags)
        except PolicyError as error:
            fail(error)
        except BadValue as error:
            fail(str(error))
        return super().parse_args(ctx, [*profile.arguments, *args])


@click.command(
    cls=_Command,
    context_settings={"allow_interspersed_args": False},
    options_metavar="[OPTIONS] --",
    epilog="Exits as CMD does, with 124 at the --timeout, or with 125 if the jail cannot be built.",
)
@click.option(
    "--profile",
    type=Read("NAME", str),
    multiple=True,
    expose_value=False,
    help="Saved flags: your own, or claude, codex, gemini or aider.",
)
@click.option(
    "--overlay/--no-overlay", help="Keep writes to the working directory for `egressguard changes`."
)
@click.option("--home", type=Read("NAME", read_name), help="A private home folder that lasts between runs.")
@click.option("--name", type=Read("NAME", read_name), help="The run's name in the log and in `changes`.")
@click.option("--timeout", type=Read("DURATION", _read_timeout), help="End the command after 90s, 10m, 8h...")
@click.option(
    "--fail-on-refusal", is_flag=True, help="Exit with 1 if CMD succeeds but something was refused."
)
@click.option(
    "--ask",
    is_flag=True,
    envvar="EGRESSGUARD_ASK",
    help="Hold a request for an unlisted host until you answer, with `egressguard asks`.",
)
@click.option(
    "--ask-command",
    type=Read("CMD", _read_ask_command),
    envvar="EGRESSGUARD_ASK_COMMAND",
    help="Ask by running this outside the jail. Exit 0 is yes, 1 no.",
)
@click.option(
    "--admin",
    type=_checked("HOST:PORT", settings.read_admin),
    help="Serve the review page and the metrics there.",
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
    type=Read("PATH[:DEST][:ro]", read_mount),
    multiple=True,
    help="Share a folder, file or socket; with :ro, read-only. Repeatable.",
)
@click.option(
    "--hide",
    type=Read("PATH", str),
    multiple=True,
    help="Make a file, folder or glob look empty. Repeatable.",
)
@click.option(
    "--env",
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
@click.option("--client", type=Read("NAME", str), help="Which of the policy's clients the jail is.")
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
    "--upstream-direct",
    type=_checked("HOST_OR_RANGE", settings.read_direct),
    multiple=True,
    envvar="EGRESSGUARD_UPSTREAM_DIRECT",
    help="Reach this without the upstream proxy. Repeatable.",
)
@click.option(
    "--limit",
    type=_checked("NAME=VALUE", lambda text: read_limits([text])),
    multiple=True,
    help="Change a limit of the guard. Repeatable.",
)
@click.argument("arguments", metavar="CMD [ARG]...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def command(profile: Profile, /, policy_path: Path | None, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run a command in a jail whose only way out is the guard.

    The working directory is writable, the system and the toolchains on PATH are read-only, and your home
    folder, sockets and variables are absent.
    """
    if sys.platform != "linux":
        fail(
            "the jail needs Linux. Elsewhere, use the Docker set-up or a Linux virtual machine.", CANNOT_BUILD
        )
    # It imports only on Linux.
    from egressguard.sandbox.jail.launch import launch

    given = {name: value for name, value in flags.items() if value is not None}
    try:
        sys.exit(launch(Options(arguments, profile.paths, profile.files, policy_path, **given)))
    except PolicyError as error:
        fail(error)
    except BadValue as error:
        fail(str(error))
