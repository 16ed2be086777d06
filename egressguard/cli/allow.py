"""`egressguard allow`: add one host to the policy file, for good or for a while."""

import math
import os
import time
from pathlib import Path

import click

from egressguard.authoring.editing import saving
from egressguard.authoring.editing.grant import Denied, Grant, Impossible, Outcome, plan
from egressguard.authoring.editing.spelling import time_text
from egressguard.authoring.effective import describe
from egressguard.authoring.lint.findings import lint
from egressguard.authoring.lint.wording import oddly_spelled
from egressguard.cli.options import BAD_INPUT, FAILED_CHECK, Read, fail, policy_option
from egressguard.config.loading import read_file
from egressguard.config.places import default_policy
from egressguard.policy.patterns import Pattern, read_pattern
from egressguard.policy.problems import BadValue, PolicyError
from egressguard.policy.text import printable, quoted
from egressguard.policy.units import read_duration

_LONGEST_GRANT = 3650 * 86400


def _read_target(text: str) -> tuple[Pattern, int | None]:
    if meant := oddly_spelled(text):
        raise BadValue(f"{quoted(text)} is read as the address {meant}", "If you mean that, write it so")
    return read_pattern(text)


def _read_lifetime(text: str) -> float:
    if not 1 <= (seconds := read_duration(text)) <= _LONGEST_GRANT:
        raise BadValue(f"{quoted(text)} is not between 1s and 3650d", "Leave --for out to allow it for good")
    return seconds


def _read_note(text: str) -> str:
    if not text.isprintable():
        raise BadValue("the note has a line break or a control character", "Write one line of text")
    return text


@click.command()
@click.argument("target", type=Read("HOST[:PORT]", _read_target), metavar="HOST[:PORT]")
@policy_option
@click.option("--for", "lifetime", type=Read("DURATION", _read_lifetime), help="End after 10m, 1h, 7d...")
@click.option("--client", metavar="NAME", help="For this client only.  [default: for every caller]")
@click.option(
    "--protocol",
    type=click.Choice(["http", "tcp"], case_sensitive=False),
    help="With tcp, any protocol passes on the port, such as SSH.  [default: HTTP and TLS]",
)
@click.option("--note", type=Read("TEXT", _read_note), help="Why. It is kept in the entry.")
@click.option("--override", is_flag=True, help="Loosen a restricted entry for this host.")
def command(
    target: tuple[Pattern, int | None],
    policy_path: Path | None,
    lifetime: float | None,
    client: str | None,
    protocol: str | None,
    note: str | None,
    override: bool,
) -> None:
    """Add a host to the policy file, keeping its comments and layout. A running guard picks it up.

    Without a port, 80 and 443 are allowed. Asking again for a temporary host renews its entry.
    """
    pattern, port = target
    if protocol == "tcp" and port is None:
        fail("--protocol tcp needs a port, as in git.example.com:22.")
    path = policy_path or default_policy()
    # Replacing a link would cut it, so the file that it points to is edited.
    real = Path(os.path.realpath(path))
    try:
        read_file(path)
        with saving.locked(real):
            expires = None if lifetime is None else math.ceil(time.time() + lifetime)
            data = read_file(real)
            grant = Grant(pattern, port, protocol == "tcp", expires, client, note, override)
            outcome = plan(data, str(path), grant)
            if outcome.data != data:
                saving.replace(real, data, outcome.data)
    except PolicyError as error:
        fail(f"nothing was changed, because the policy does not load:\n{error}")
    except Impossible as error:
        fail(f"nothing was changed: {error}", FAILED_CHECK if isinstance(error, Denied) else BAD_INPUT)
    except OSError as error:
        fail(f"nothing was changed: {printable(str(path))} cannot be replaced ({error.strerror}).")
    _report(outcome, grant, str(path))


def _report(outcome: Outcome, grant: Grant, file: str) -> None:
    rule = outcome.rule
    until = "with no end" if rule.expires is None else f"until {time_text(rule.expires)}"
    if outcome.action == "unchanged":
        message = f"Already allowed, {until}, by {describe(rule)} at {rule.place}. Nothing was changed."
        click.echo(printable(message))
        warnings = []
    else:
        whom = f" for {grant.client or 'every client'}" if outcome.policy.clients else ""
        click.echo(printable(f"{outcome.action.title()} at {rule.place}{whom}, {until}: {describe(rule)}"))
        problems = lint(outcome.policy, outcome.data, file, time.time())
        warnings = [str(problem) for problem in problems if problem.place == rule.place]
    for warning in (*outcome.cautions, *warnings):
        click.echo(printable(f"warning: {warning}"), err=True)
