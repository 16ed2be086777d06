"""What `asks`, `approve` and `reject` share: calling every guard, and giving an answer."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import click

from egressguard.asking import socket_client as ask_sockets
from egressguard.asking.display import outcome
from egressguard.asking.socket_client import Message, NoReply
from egressguard.cli.options import FAILED_CHECK, Read, fail, path_type
from egressguard.config.places import command_line, default_state
from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.patterns import read_pattern
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import printable, quoted
from egressguard.jail import SOCKET

HOUR = 3600
_QUESTION_ID = re.compile(r"[0-9a-f]{16}")


class Target(NamedTuple):
    host: str
    port: int | None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host


def _read_target(text: str) -> Target | str:
    """A host, or a question's id."""
    if _QUESTION_ID.fullmatch(text.strip().lower()):
        return text.strip().lower()
    host, port = read_pattern(text)
    if not isinstance(host, Hostname):
        fix = "Only single names are asked about. For a wildcard or an address, use `egressguard allow`"
        raise BadValue(f"{quoted(text)} is not a host's name", fix)
    return Target(str(host), port)


target_argument = click.argument("target", type=Read("HOST[:PORT]", _read_target), metavar="ID|HOST[:PORT]")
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


def held_requests(state: Path) -> list[Message]:
    """The open questions that are each about one request."""
    replies = Guards(state).call({"do": "list"})
    return [each for reply in replies for each in reply["questions"] if each.get("request")]


def answer(state: Path, target: Target | str, request: Message) -> list[Message]:
    """Answers the question with that id, or the open questions about that host.

    If there are none, it changes earlier answers, and if there are none of those, it exits.
    """
    named: Message = {"id": target} if isinstance(target, str) else {"host": target.host, "port": target.port}
    guards, request = Guards(state), named | {"seconds": HOUR} | request
    for again in (False,) if request.get("once") or "id" in request else (False, True):
        replies = guards.call(request | {"again": again})
        if answered := [each for reply in replies for each in reply["answered"]]:
            report(request, answered)
            return answered
        if guards.failures:
            fail("nothing is known to have been answered.", FAILED_CHECK)
        if not replies:
            fail(guards.absence, FAILED_CHECK)
    return fail(_nothing_answered(state, target, request["do"] == "approve"), FAILED_CHECK)


def _nothing_answered(state: Path, target: Target | str, approving: bool) -> str:
    asks = command_line("asks", state=state)
    if isinstance(target, str):
        return f"no question with the id {target} is open. See `{asks}`."
    if approving and any(each["host"] == target.host for each in held_requests(state)):
        return f"a request to {target.host} is held, and only its id releases it. Read it with `{asks}`."
    policies = {reply.get("policy_file") for reply in Guards(state).call({"do": "list"})}
    hint = ""
    if approving and len(policies) == 1 and (policy := policies.pop()):
        words = ["--", str(target)] if target.host.startswith("-") else [str(target)]
        allow = command_line("allow", *words, policy=Path(policy))
        hint = f", or add it to the policy with `{allow}`"
    return f"no question about {target} is open. See `{asks}`{hint}."


def report(request: Message, answered: list[Message]) -> None:
    for each in answered:
        click.echo(outcome(each, yes=request["do"] == "approve", once=bool(request.get("once"))))
