"""`egressguard init`: write a first policy, from the user's tools or from another tool's list."""

import json
import os
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import click

from egressguard.cli.options import Read, fail, json_option, path_type, policy_option
from egressguard.config.places import default_policy
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.text import printable
from egressguard.policy_file.loading import policy_from, presets, read_preset
from egressguard.policy_file.packages import read_min_age
from egressguard.tools.authoring.editing import saving
from egressguard.tools.authoring.importers.detect import convert
from egressguard.tools.authoring.init.draft import Draft
from egressguard.tools.authoring.init.starter import starter
from egressguard.tools.authoring.lint.findings import lint
from egressguard.tools.authoring.registries.project import Project
from egressguard.tools.authoring.registries.tools import ask_tools


def _read_presets(text: str) -> list[str]:
    return [read_preset(name.strip().lower()) for name in text.split(",")]


def _read_min_age(text: str) -> str:
    read_min_age(text)
    return "".join(text.split()).lower()


@click.command()
@policy_option
@click.option(
    "--preset",
    "chosen",
    type=Read("NAME", _read_presets),
    multiple=True,
    help="Start with this preset. Repeatable. `egressguard check --presets` lists them.",
)
@click.option(
    "--from",
    "source",
    type=path_type(),
    help="Convert a Smokescreen ACL, sandbox-runtime settings, a Squid configuration or a list of hosts.",
)
@click.option(
    "--min-age",
    type=Read("DURATION", _read_min_age),
    help="Refuse packages of pip, uv, npm and cargo that are younger than this, such as 7d.",
)
@json_option
def command(
    policy_path: Path | None,
    chosen: tuple[list[str], ...],
    source: Path | None,
    min_age: str | None,
    as_json: bool,
) -> None:
    """Write a first policy. An existing file is never overwritten, and nothing is sent.

    Without --from, it allows reading the registries that your package tools are set to use.
    """
    if source and min_age:
        raise click.UsageError(
            "--min-age is for the registries that `init` finds, and with --from it looks for none."
        )
    path = policy_path or default_policy()
    if os.path.lexists(path):
        _refuse_to_overwrite(path)
    try:
        project = Project(Path.cwd(), Path.home(), os.environ)
        draft = convert(source) if source else starter(ask_tools(project), min_age)
        draft.presets = list(dict.fromkeys(name for names in chosen for name in names))
        data = draft.text(is_default=path == default_policy()).encode()
        policy = policy_from(data, str(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        saving.create(path, data)
    except PolicyError as error:
        fail(f"nothing was written.\n{error}")
    except OSError as error:
        if os.path.lexists(path):
            _refuse_to_overwrite(path)
        fail(f"{printable(str(path))} cannot be written ({error.strerror}).")

    for problem in lint(policy, data, str(path), time.time()):
        draft.remark("warning", problem.place, str(problem).removeprefix(f"{problem.place}: "))
    if project.holds(path):
        draft.remark("warning", path, "an agent that works in this folder could edit it. Keep it elsewhere.")
    if as_json:
        remarks = [asdict(remark) for remark in dict.fromkeys(draft.remarks)]
        click.echo(json.dumps({"file": str(path), "entries": len(policy.rules), "remarks": remarks}))
    else:
        _report(draft, path, len(policy.rules), list_entries=source is None)


def _refuse_to_overwrite(path: Path) -> NoReturn:
    fail(f"{printable(str(path))} exists, and is left as it is. Name a new file with --policy.")


def _report(draft: Draft, path: Path, entries: int, *, list_entries: bool) -> None:
    click.echo(f"Wrote {printable(str(path))}. Entries: {entries:,}.")
    for entry in sorted(draft.top.allow, key=lambda entry: entry.held) if list_entries else ():
        click.echo(f"  {entry}")
    for remark in dict.fromkeys(draft.remarks):
        click.echo(str(remark))
    flag = "" if path == default_policy() else f" --policy {printable(shlex.quote(str(path)))}"
    if not draft.presets and list_entries:
        click.echo("`egressguard claude` and the other agents' profiles bring their own hosts.")
        click.echo("For `serve`, pick them from `egressguard check --presets`.")
        click.echo(
            f"These close the most ways out: {', '.join(n for n in presets() if n.endswith('-strict'))}."
        )
    for name in draft.presets:
        if f"{name}-strict" in presets():
            click.echo(f"`{name}` leaves ways out open that `{name}-strict` closes, by decrypting its hosts.")
    click.echo(f"Read it, then try it: egressguard run{flag} -- COMMAND")
