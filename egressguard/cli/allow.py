"""`egressguard allow`: add hosts to the policy file, for good or for a while, or take them out again."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from egressguard.cli.options import BAD_INPUT, FAILED_CHECK, Read, fail, policy_option
from egressguard.config.places import default_policy
from egressguard.core.policy.hosts import Hostname, is_this_machine
from egressguard.core.policy.patterns import Pattern, read_pattern, show
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.policy.text import printable, quoted
from egressguard.jail import SOCKET
from egressguard.policy_file.loading import read_file
from egressguard.policy_file.units import read_duration
from egressguard.tools.authoring.editing import saving
from egressguard.tools.authoring.editing.addition import Denied, Impossible, NewEntry, Outcome, plan
from egressguard.tools.authoring.editing.removal import Removal, plan_removal
from egressguard.tools.authoring.editing.spelling import time_text
from egressguard.tools.authoring.effective import describe
from egressguard.tools.authoring.lint.as_written import oddly_spelled
from egressguard.tools.authoring.lint.findings import lint
from egressguard.tools.authoring.presets import restricting_presets

_LONGEST_LIFETIME = 3650 * 86400
_FIRST_POLICY = b"version: 1\nallow: []\n"
# A URL with a backslash near its host is not shortened to that host, because browsers and libraries disagree
# on where the host ends.
_URL = re.compile(r"(?P<origin>[A-Za-z]+://[^/?#\\]*)(?P<rest>[/?#]\S*)")


class Target(NamedTuple):
    pattern: Pattern
    port: int | None
    had_path: bool


def _read_target(text: str) -> Target:
    url = _URL.fullmatch(text.strip())
    text = url["origin"] if url else text
    if meant := oddly_spelled(text):
        raise BadValue(f"{quoted(text)} is read as the address {meant}", "If you mean that, write it so")
    return Target(*read_pattern(text), bool(url and url["rest"] != "/"))


def read_lifetime(text: str, fix: str = "Leave --for out to allow it for good") -> float:
    if not 1 <= (seconds := read_duration(text)) <= _LONGEST_LIFETIME:
        raise BadValue(f"{quoted(text)} is not between 1s and 3650d", fix)
    return seconds


def _read_note(text: str) -> str:
    if not text.isprintable():
        raise BadValue("the note has a line break or a control character", "Write one line of text")
    return text


@click.command()
@click.argument(
    "targets", type=Read("HOST[:PORT]", _read_target), metavar="HOST[:PORT]...", nargs=-1, required=True
)
@policy_option
@click.option("--for", "lifetime", type=Read("DURATION", read_lifetime), help="End after 10m, 1h, 7d...")
@click.option("--client", metavar="NAME", help="For this client only.  [default: for every caller]")
@click.option(
    "--protocol",
    type=click.Choice(["http", "tcp"], case_sensitive=False),
    help="With tcp, any protocol passes on the port, such as SSH.  [default: HTTP and TLS]",
)
@click.option("--note", type=Read("TEXT", _read_note), help="Why. It is kept in the entry.")
@click.option("--override", is_flag=True, help="Loosen a restricted entry for this host, also a profile's.")
@click.option("--remove", "--undo", is_flag=True, help="Take the entries for these hosts out again.")
def command(
    targets: tuple[Target, ...],
    policy_path: Path | None,
    lifetime: float | None,
    client: str | None,
    protocol: str | None,
    note: str | None,
    override: bool,
    remove: bool,
) -> None:
    """Add hosts to the policy file, keeping its comments and layout. A running guard picks it up.

    Without a port, 80 and 443 are allowed. A URL stands for its host. Asking again for a temporary host
    renews its entry.
    """
    if remove and (lifetime or protocol or note or override):
        fail("--remove takes only hosts, --client and --policy.")
    if protocol == "tcp" and any(target.port is None for target in targets):
        fail("--protocol tcp needs a port, as in git.example.com:22.")
    path = policy_path or default_policy()
    if not policy_path and not path.exists() and os.path.exists(SOCKET):
        fail("this is inside the jail, which cannot change its own policy. Ask the user to run it outside.")
    expires = None if lifetime is None else math.ceil(time.time() + lifetime)
    additions = [
        NewEntry(each.pattern, each.port, protocol == "tcp", expires, client, note, override)
        for each in targets
    ]
    if remove:
        for removal in _edit(path, additions, plan_removal):
            for rule in removal.rules:
                click.echo(printable(f"Removed from {path}: {describe(rule)}"))
        return
    for target, addition, outcome in zip(targets, additions, _edit(path, additions, plan), strict=True):
        _report(outcome, addition, str(path))
        for hint in _hints(target, outcome):
            click.echo(printable(f"note: {hint}"), err=True)


def _edit[T: (Outcome, Removal)](
    path: Path, additions: list[NewEntry], change: Callable[[bytes, str, NewEntry], T]
) -> list[T]:
    """Saves all of the changes, or none."""
    # Edit the file that a link points to. Replacing the link itself would disconnect it from that file.
    real = Path(os.path.realpath(path))
    outcomes = []
    try:
        if change is plan and path == default_policy() and not os.path.lexists(path):
            # A run needs no policy, and the hints at its end must work all the same.
            plan(_FIRST_POLICY, str(path), additions[0])
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                saving.create(path, _FIRST_POLICY)
        read_file(path)
        with saving.locked(real):
            data = original = read_file(real)
            for addition in additions:
                outcomes.append(change(data, str(path), addition))
                data = outcomes[-1].data
            if data != original:
                saving.replace(real, original, data)
    except PolicyError as error:
        fail(f"nothing was changed, because the policy does not load:\n{error}")
    except Impossible as error:
        fail(f"nothing was changed: {error}", FAILED_CHECK if isinstance(error, Denied) else BAD_INPUT)
    except OSError as error:
        fail(f"nothing was changed: {printable(str(path))} cannot be replaced ({error.strerror}).")
    return outcomes


def _hints(target: Target, outcome: Outcome) -> Iterator[str]:
    pattern = target.pattern
    if presets := " or ".join(restricting_presets(pattern)):
        effect = "lifts that preset's rules" if outcome.rule.override else "has no effect without --override"
        yield f"where a profile or --preset brings {presets}, this entry {effect}."
    if target.had_path:
        yield f"all of {show(pattern)} is allowed, not only that path. To narrow it, give the entry `paths`."
    # A range is judged by its last address, because a first one of 0.0.0.0 says nothing about the rest.
    if is_this_machine(Hostname(pattern) if isinstance(pattern, str) else pattern[-1]):
        port = target.port or "PORT"
        yield f"{show(pattern)} means the guard's own machine, and not the sandbox."
        yield f"a jail has a loopback of its own. To reach this one, use `egressguard run --forward {port}`."


def _report(outcome: Outcome, addition: NewEntry, file: str) -> None:
    rule = outcome.rule
    until = "with no end" if rule.expires is None else f"until {time_text(rule.expires)}"
    if outcome.action == "unchanged":
        message = f"Already allowed, {until}, by {describe(rule)} at {rule.place}. Nothing was added for it."
        click.echo(printable(message))
        warnings = []
    else:
        whom = f" for {addition.client or 'every client'}" if outcome.policy.clients else ""
        click.echo(printable(f"{outcome.action.title()} at {rule.place}{whom}, {until}: {describe(rule)}"))
        problems = lint(outcome.policy, outcome.data, file, time.time())
        warnings = [str(problem) for problem in problems if problem.place == rule.place]
    for warning in (*outcome.cautions, *warnings):
        click.echo(printable(f"warning: {warning}"), err=True)
