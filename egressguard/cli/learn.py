"""`egressguard learn`: print the entries that the log suggests. It never applies them."""

import json
import shlex
import time
from datetime import datetime
from pathlib import Path

import click

from egressguard.cli.options import fail, json_option, policy_option
from egressguard.cli.reading import (
    client_option,
    log_option,
    open_log,
    read_all,
    run_option,
    sandbox_option,
    since_option,
    warn_of_damage,
)
from egressguard.config.places import default_policy
from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.loading import REFUSE_EVERYTHING, read_file
from egressguard.tools.authoring.editing.source import Uneditable
from egressguard.tools.review import patching, suggestions
from egressguard.tools.review.display import counted, safe
from egressguard.tools.review.learning import Learner, Lessons
from egressguard.tools.review.summary import Filter


@click.command()
@policy_option
@click.option(
    "--policy-shown-as",
    "shown_as",
    metavar="PATH",
    envvar="EGRESSGUARD_POLICY_SHOWN_AS",
    help="The policy's path outside a container, for the commands that we print.",
)
@log_option
@since_option
@run_option
@sandbox_option
@client_option
@click.option("--diff", is_flag=True, help="Print a diff of the policy file, for `patch`.")
@json_option
def command(
    policy_path: Path | None,
    shown_as: str | None,
    log_path: Path | None,
    since: datetime | None,
    runs: tuple[str, ...],
    sandboxes: tuple[str, ...],
    clients: tuple[str, ...],
    diff: bool,
    as_json: bool,
) -> None:
    """Print the entries that would allow what was refused, as YAML. Nothing is changed.

    The sandbox chose every one of these names, so read them before you add them.
    """
    if diff and as_json:
        raise click.UsageError("Give only one of --diff and --json.")
    path = policy_path or default_policy()
    unwritten = not (policy_path or diff or path.exists())
    wanted = Filter(since, frozenset(clients), runs=frozenset(runs), sandboxes=frozenset(sandboxes))
    try:
        source = REFUSE_EVERYTHING if unwritten else read_file(path)
        learner = Learner(source, str(path), time.time(), wanted)
    except PolicyError as error:
        fail(error)
    reader = open_log(log_path, since)
    read_all(reader, learner.add)
    warn_of_damage(reader)
    lessons = learner.lessons()
    if as_json:
        click.echo(json.dumps(suggestions.as_json(lessons) | {"bad_lines": reader.bad_lines}))
        return
    body = (
        _diff(path, source, lessons)
        if diff
        else "".join(f"{line}\n" for line in suggestions.as_yaml(lessons))
    )
    # `patch` refuses a symbolic link.
    shown = shown_as or str(path.resolve())
    click.echo("\n".join([*_heading(shown, lessons, diff, unwritten), *suggestions.comments(lessons)]))
    click.echo(body, nl=False)


def _heading(path: str, lessons: Lessons, diff: bool, unwritten: bool) -> list[str]:
    name = safe(shlex.quote(path))
    if not lessons.proposals:
        lines = ["Nothing to add to the policy."]
    else:
        lines = ["The sandbox chose these names. Keep only those that you know it needs."]
        if unwritten:
            lines.append(f"There is no policy yet. To apply them, save this as {name}")
        elif diff:
            lines.append(f"To apply them, save this as learned.diff and run: patch {name} learned.diff")
        else:
            lines.append(f"To apply them, copy them under the same keys in {name}")
            lines.append("or run this again with --diff, for `patch`.")
    if lessons.allowed_now:
        lines.append(f"Left out: {counted(lessons.allowed_now, 'refusal')} that the policy now allows.")
    return [f"# {line}" for line in lines]


def _diff(path: Path, source: bytes, lessons: Lessons) -> bytes:
    if not lessons.proposals:
        return b""
    try:
        return patching.as_diff(path.name, source, lessons)
    except Uneditable:
        fail(
            f"cannot write a diff of {safe(path)}: it is not UTF-8, or the list to change has a YAML alias. "
            "Run `learn` without --diff and copy the entries in."
        )
