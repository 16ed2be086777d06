"""What `asks`, `approve` and `reject` share: calling every guard, and giving an answer."""

import os
from pathlib import Path
from typing import NamedTuple

import click

from egressguard.asking import socket_client as ask_sockets
from egressguard.asking.socket_client import Message, NoReply
from egressguard.cli.options import FAILED_CHECK, Read, fail, path_type
from egressguard.config.places import default_state
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.patterns import read_pattern
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import printable, quoted
from egressguard.jail import SOCKET

HOUR = 3600


class Target(NamedTuple):
    host: str
    port: int | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host


def _read_target(text: str) -> Target:
    host, port = read_pattern(text)
    if not isinstance(host, Hostname):
        fix = "Only single names are asked about. For a wildcard or an address, use `egressguard allow`"
        raise BadValue(f"{quoted(text)} is not a host's name", fix)
    return Target(str(host), port)


target_argument = click.argument("target", type=Read("HOST[:PORT]", _read_target), metavar="HOST[:PORT]")
state_option = click.option(
    "--state",
    type=path_type("DIR"),
    envvar="EGRESSGUARD_STATE",
    default=default_state,
    help="The guards' state folder.  [default: yours]",
)
client_option = click.option("--client", metavar="NAME", help="Only this client's.")
run_option = click.option("--run", metavar="NAME", help="Only this run's.")


class Guards:
    """The guards that use one state folder. If one of them fails, the others are still asked."""

    def __init__(self, state: Path) -> None:
        self.state = state
        self.failures: list[str] = []

    def call(self, request: Message) -> list[Message]:
        try:
            paths = ask_sockets.sockets(self.state)
        except OSError as error:
            fail(printable(f"cannot read {error.filename}: {error.strerror}. Run this as the guard's user."))
        replies = []
        for path in paths:
            try:
                replies.append(ask_sockets.call(path, request))
            except NoReply as error:
                if (message := printable(str(error))) not in self.failures:
                    self.failures.append(message)
                    click.echo(f"egressguard: {message}", err=True)
        return list(filter(None, replies))

    @property
    def absence(self) -> str:
        if os.path.exists(SOCKET):
            return "this is inside the jail, where no question can be seen or answered. Use another terminal."
        return printable(f"no guard with --ask uses {self.state}. Start one, or give its --state.")


def client_and_run(question: Message) -> str:
    return f"client {question['client']}" + (f", run {question['run']}" if question["run"] else "")


def answer(state: Path, target: Target, request: Message) -> list[Message]:
    """Answers the open questions about `target`.

    If there are none, it changes earlier answers, and if there are none of those, it exits.
    """
    guards, request = Guards(state), {"host": target.host, "port": target.port, "seconds": HOUR} | request
    for again in (False,) if request.get("once") else (False, True):
        replies = guards.call(request | {"again": again})
        if answered := [each for reply in replies for each in reply["answered"]]:
            report(request, answered)
            return answered
        if guards.failures:
            fail("nothing is known to have been answered.", FAILED_CHECK)
        if not replies:
            fail(guards.absence, FAILED_CHECK)
    hint = (
        f", or add it to the policy with `egressguard allow {target}`" if request["do"] == "approve" else ""
    )
    return fail(f"no question about {target} is open. See `egressguard asks`{hint}.", FAILED_CHECK)


def report(request: Message, answered: list[Message]) -> None:
    for each in answered:
        what, until = f"{each['host']}:{each['port']} for {client_and_run(each)}", f"{each['until'][:19]}Z"
        if request["do"] == "reject":
            line = f"Rejected {what}. It cannot ask again until {until}."
        else:
            line = f"Approved {what}, " + ("once." if request.get("once") else f"until {until}.")
            line += "" if each["waiting"] else " Its request was refused meanwhile, so it has to try again."
        click.echo(printable(line))
