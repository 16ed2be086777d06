"""`egressguard asks`: the requests that wait for an answer."""

import json
import os
import select
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from egressguard.asking.display import describe, prompt
from egressguard.asking.socket_client import Message
from egressguard.cli.answering import (
    HOUR,
    Guards,
    client_option,
    report,
    run_option,
    state_option,
)
from egressguard.cli.approve import allow_for_good
from egressguard.cli.options import FAILED_CHECK, json_option
from egressguard.core.policy.text import printable

_POLL_SECONDS = 0.25
_CHOICES = {spelled: word for word in ("yes", "once", "always", "no", "skip") for spelled in (word, word[0])}


@click.command()
@json_option
@click.option("--follow", "-f", is_flag=True, help="Prompt for each as it comes. With --json, print a line.")
@client_option
@run_option
@state_option
def command(as_json: bool, follow: bool, client: str | None, run: str | None, state: Path) -> None:
    """List the requests that guards with --ask are holding. Answer with `approve` or `reject`."""
    guards = Guards(state)

    def chosen(replies: list[Message]) -> list[Message]:
        questions = (each for reply in replies for each in reply["questions"])
        own = (each for each in questions if client in (None, each["client"]) and run in (None, each["run"]))
        return sorted(own, key=lambda each: str(each["time"]))

    replies = guards.call({"do": "list"})
    if not replies and not guards.failures:
        click.echo(f"egressguard: {guards.absence}", err=True)
    if follow:
        with suppress(KeyboardInterrupt):
            _follow(guards, lambda: chosen(guards.call({"do": "list"})), as_json)
        return
    if as_json:
        click.echo(json.dumps(chosen(replies), indent=2))
    elif replies:
        click.echo("\n".join(map(describe, chosen(replies))) or "No request is waiting.")
        for reply in replies:
            if reply["page"] and run in (None, reply["run"]):
                click.echo(printable(f"Review page: {reply['page']}"), err=True)
    if guards.failures:
        sys.exit(FAILED_CHECK)


def _follow(guards: Guards, listing: Callable[[], list[Message]], as_json: bool) -> None:
    if not as_json:
        click.echo("Waiting for questions. Ctrl-C ends this.", err=True)
    seen: set[str] = set()
    prompting = not as_json
    while True:
        questions = {each["id"]: each for each in listing()}
        seen &= questions.keys()
        if not (question := next((each for each in questions.values() if each["id"] not in seen), None)):
            time.sleep(_POLL_SECONDS)
            continue
        seen.add(question["id"])
        click.echo(json.dumps(question) if as_json else describe(question))
        if prompting:
            try:
                _prompt(guards, question, listing)
            except EOFError:
                click.echo("\nStandard input has ended, so questions are only listed from here on.", err=True)
                prompting = False


def _prompt(guards: Guards, question: Message, listing: Callable[[], list[Message]]) -> None:
    choice = None
    while not choice:
        if os.isatty(0):
            # Keys that were meant for an earlier question must not answer this one.
            termios.tcflush(0, termios.TCIFLUSH)
        click.echo(prompt(question), nl=False)
        while not select.select([0], [], [], _POLL_SECONDS)[0]:
            if all(each["id"] != question["id"] for each in listing()):
                click.echo("\n  It was answered elsewhere, withdrawn or timed out.")
                # The sandbox can withdraw a question just as its answer is being typed.
                time.sleep(2 if os.isatty(0) else 0)
                return
        choice = _CHOICES.get(_read_line().strip().lower())
        if choice == "always" and question.get("request"):
            choice = None
    if choice == "skip":
        return
    request = {"do": "reject" if choice == "no" else "approve", "seconds": HOUR, "once": choice == "once"}
    answered = [each for reply in guards.call(request | {"id": question["id"]}) for each in reply["answered"]]
    report(request, answered)
    if not answered:
        click.echo("  That question is no longer open.")
    elif choice == "always":
        with suppress(SystemExit):
            allow_for_good(answered)


def _read_line() -> str:
    """Reads a line without buffering, because `select` cannot see what a buffer holds."""
    with open(0, "rb", buffering=0, closefd=False) as keys:
        if not (line := keys.readline()):
            raise EOFError
    return line.decode(errors="replace")
