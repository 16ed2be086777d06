"""`egressguard approve`: let a held request through."""

from functools import partial
from pathlib import Path

import click

from egressguard.asking.socket_client import Message
from egressguard.cli import allow
from egressguard.cli.answering import (
    HOUR,
    Target,
    answer,
    client_option,
    held_requests,
    run_option,
    state_option,
    target_argument,
)
from egressguard.cli.options import Read, fail
from egressguard.core.policy.rules import WEB_PORTS

_read_lifetime = partial(allow.read_lifetime, fix="To allow it for good, use --always")


@click.command()
@target_argument
@click.option("--for", "lifetime", type=Read("DURATION", _read_lifetime), help="How long.  [default: 1h]")
@click.option("--once", is_flag=True, help="Release only the requests that are waiting.")
@click.option("--always", is_flag=True, help="Also add the host to the guard's policy, as `allow` does.")
@click.option(
    "--protocol",
    type=click.Choice(["http", "tcp"], case_sensitive=False),
    help="With tcp, any protocol passes on the port.  [default: as the question says]",
)
@client_option
@run_option
@click.option(
    "--policy",
    type=click.Path(path_type=Path),
    help="The file that --always edits.  [default: the guard's own]",
)
@state_option
def command(
    target: Target | str,
    lifetime: float | None,
    once: bool,
    always: bool,
    protocol: str | None,
    client: str | None,
    run: str | None,
    policy: Path | None,
    state: Path,
) -> None:
    """Let a held request through, for the sandbox that asked.

    A request that `ask: true` holds is released only by its question's id, and only once.
    Without a port, every open question about the host is answered. With none open, this replaces a
    rejection or a time-out of the last ten minutes.
    """
    if always and (once or lifetime):
        fail("--always has no end, so it cannot go with --once or --for.")
    exact_port = isinstance(target, str) or target.port is not None
    if (always or lifetime or protocol) and any(each["id"] == target for each in held_requests(state)):
        fail("this question is about one request, so --always, --for and --protocol do not apply.")
    if protocol == "tcp" and not exact_port:
        fail("--protocol tcp needs a port, as in git.example.com:22.")
    request = {"do": "approve", "seconds": lifetime or HOUR, "once": once, "protocol": protocol}
    answered = answer(state, target, request | {"client": client, "run": run})
    if always:
        allow_for_good(answered, policy, exact_port=exact_port)


def allow_for_good(answered: list[Message], policy: Path | None = None, *, exact_port: bool = True) -> None:
    """Adds the approved hosts to the policy file, which a guard never writes itself. Exits if it cannot."""
    edits = []
    for each in answered:
        if each.get("request"):
            continue
        whole_host = not exact_port and each["port"] in WEB_PORTS and each["protocol"] != "tcp"
        target = each["host"] if whole_host else f"{each['host']}:{each['port']}"
        flags = {
            "policy": policy or each["policy_file"],
            "client": each["client"],
            "protocol": each["protocol"],
        }
        edits.append((*(f"--{name}={value}" for name, value in flags.items()), "--", target))
    for arguments in dict.fromkeys(edits):
        try:
            allow.command.main(arguments, standalone_mode=False)
        except SystemExit:
            click.echo("egressguard: the approval still holds for its hour.", err=True)
            raise
