"""`egressguard changes`: list, show, apply or discard what a run left in its layer."""

import json
import os
import shlex
import sys
from pathlib import Path

import click

from egressguard.cli.options import FAILED_CHECK, fail, json_option, path_type
from egressguard.config.places import default_state
from egressguard.core.policy.text import printable, quoted
from egressguard.guest.layer import LayerError, showing
from egressguard.guest.layer.changes import Change, Outcome, apply, waiting
from egressguard.guest.layer.finishing import finish, remove_if_done
from egressguard.guest.layer.store import Layer, layer_names, layers
from egressguard.tools.review.display import counted


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """In `changes --apply WORD`, WORD is a path unless a run has that name. Before it, it is a run."""
        ctx.meta["run_first"] = bool(args) and not args[0].startswith("-")
        return super().parse_args(ctx, args)


@click.command(cls=_Command, epilog="Exits with 1 if a change could not be applied.")
@click.argument("words", metavar="[RUN] [PATH]...", nargs=-1)
@click.option("--diff", is_flag=True, help="Show the changes, or those at each PATH, as a diff.")
@click.option(
    "--apply", "applying", is_flag=True, help="Apply them. Marked ones only if each is named as a PATH."
)
@click.option("--discard", is_flag=True, help="Throw away all that has not been applied.")
@click.option("--runs", is_flag=True, help="List the runs that have a layer.")
@click.option("--state", type=path_type("DIR"), envvar="EGRESSGUARD_STATE", help="The run's state folder.")
@json_option
def command(
    words: tuple[str, ...],
    diff: bool,
    applying: bool,
    discard: bool,
    runs: bool,
    state: Path | None,
    as_json: bool,
) -> None:
    """List what a run changed that has not reached your files.

    Without RUN it is the latest run in this folder, or else, only to look at, the latest of all.
    """
    if diff + applying + discard + runs > 1 or (as_json and (diff or discard)):
        raise click.UsageError("Give only one of --diff, --apply, --discard and --runs. A diff is not JSON.")
    if sys.platform != "linux":
        fail("only `egressguard run` makes changes to review, and it needs Linux.")
    state = state or default_state()
    try:
        if runs:
            _list_runs(state, as_json)
            return
        takes_paths = (diff or applying) and not click.get_current_context().meta["run_first"]
        has_name = bool(words) and (words[0] in layer_names(state) or not takes_paths)
        layer, paths = _find(state, words[0] if has_name else None, applying or discard), words[has_name:]
        if not layer:
            if applying or discard or paths:
                fail("no run has changes waiting.")
            click.echo(json.dumps(showing.as_json(None, [])) if as_json else "No run has changes waiting.")
        elif discard:
            _discard(layer, paths)
        elif applying:
            _apply(layer, paths, as_json)
        else:
            _show(layer, paths, diff, as_json)
    except BrokenPipeError:
        # As after `| head`. Click ends quietly.
        raise
    except (LayerError, OSError) as error:
        fail(printable(str(error)))


def _find(state: Path, name: str | None, only_here: bool) -> Layer | None:
    if name is None:
        found = [layer for layer in layers(state) if layer.facts.overlay or not layer.in_use()]
        here = [layer for layer in found if Path.cwd().is_relative_to(layer.work)]
        if only_here and found and not here:
            raise LayerError(
                "no run in this folder has changes waiting. Name one of those that --runs lists."
            )
        # One that was cut off comes first, as git may obey what it left.
        cut_off = [layer for layer in here if _is_unswept(layer) and not layer.in_use()]
        return min(cut_off or here or found, key=lambda layer: not layer.facts.overlay, default=None)
    if name not in layer_names(state):
        known = ", ".join(layer.name for layer in layers(state)[:10]) or "none"
        raise LayerError(f"no run named {quoted(name)} has changes waiting. These have: {known}.")
    return Layer.load(state, name)


def _is_unswept(layer: Layer) -> bool:
    return bool(layer.facts.direct) and not layer.facts.swept


def _list_runs(state: Path, as_json: bool) -> None:
    rows = [{"run": each.name, "folder": str(each.work), "running": each.in_use()} for each in layers(state)]
    lines = [
        printable(f"{row['run']}  {row['folder']}{'  (running)' if row['running'] else ''}") for row in rows
    ]
    click.echo(json.dumps(rows) if as_json else "\n".join(lines) or "No run has changes waiting.")


def _named(layer: Layer, changes: list[Change], words: tuple[str, ...]) -> list[Path]:
    """A path counts from here, or else from the run's folder, as the list shows it."""
    places = {place for change in changes for place in (change.path, *change.path.parents)}
    named = []
    for word in words:
        tried = (Path(os.path.normpath(start / word)) for start in (Path.cwd(), layer.work))
        if not word or not (path := next((each for each in tried if each in places), None)):
            raise LayerError(f"the run {layer.name} has no change at {quoted(word)}. Nothing was done.")
        named.append(path)
    return named


def _show(layer: Layer, words: tuple[str, ...], diff: bool, as_json: bool) -> None:
    changes = waiting(layer)
    if named := _named(layer, changes, words):
        changes = [change for change in changes if any(map(change.path.is_relative_to, named))]
    if as_json:
        click.echo(json.dumps(showing.as_json(layer, changes)))
    elif diff:
        for change in changes:
            for line in showing.diff(layer, change):
                click.secho(line, fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1]), color=_colour())
    else:
        running = " (still running)" * layer.in_use()
        click.echo(printable(f"Run {layer.name}{running} in {layer.work}: {counted(len(changes), 'change')}"))
        for change, line in showing.lines(layer, changes):
            click.secho(line, fg="yellow" if change.mark or change.clash else None, color=_colour())
        if changes:
            click.echo("Next: --diff to read them, then --apply or --discard.")
        if any(change.mark for change in changes):
            click.echo("What is marked with ! is applied only if you name it: --apply PATH.")


def _colour() -> bool | None:
    return False if os.environ.get("NO_COLOR") else None


def _discard(layer: Layer, words: tuple[str, ...]) -> None:
    layer.lock()
    if _is_unswept(layer):
        fail(f"the run {layer.name} did not end cleanly, and may have left git hooks. First use --apply.")
    # Your files were changed in place, so even work of your own that the jail stashed may be only there.
    held = (
        []
        if layer.facts.overlay
        else [showing.name(layer, each) for each in waiting(layer) if each.repository]
    )
    if words and not held:
        fail("--discard takes no paths. Apply what you want to keep, and then discard the rest.")
    if set(words) != set(held):
        start, names = f"egressguard changes {layer.name}", shlex.join(held)
        raise LayerError(
            "the run's commits and stashes exist nowhere else. "
            f"Keep them with `{start} --apply {names}`, or lose them with `{start} --discard {names}`."
        )
    layer.remove()
    click.echo(f"Discarded what was left of the run {layer.name}.")


def _apply(layer: Layer, words: tuple[str, ...], as_json: bool) -> None:
    layer.lock()
    notes = list(finish(layer))
    changes = waiting(layer)
    outcome = apply(layer, changes, _named(layer, changes, words))
    outcome.notes += notes
    done = remove_if_done(layer)
    if as_json:
        click.echo(json.dumps(showing.outcome_as_json(layer, outcome)))
    else:
        _report(layer, outcome, done)
    if outcome.clashes or outcome.failed:
        sys.exit(FAILED_CHECK)


def _report(layer: Layer, outcome: Outcome, done: bool) -> None:
    click.echo(printable(f"Applied {counted(len(outcome.applied), 'change')} to {layer.work}."))
    for note in outcome.notes:
        click.echo(printable(f"note: {note}"))
    if outcome.held:
        click.echo(f"Held back. Read each, then: egressguard changes {layer.name} --apply PATH")
        for _, line in showing.lines(layer, sorted(outcome.held, key=lambda change: change.path)):
            click.echo(line)
    for change in outcome.clashes:
        version = f" The run's version is {change.what.copy}" if change.what.new else ""
        what = "the rest of its folder" if change.operation and not change.clash else "it"
        line = f"Not applied, as {what} changed outside: {showing.name(layer, change)}.{version}"
        click.echo(printable(line), err=True)
    for change, why in outcome.failed:
        click.echo(printable(f"Could not apply {showing.name(layer, change)}: {why}."), err=True)
    if outcome.failed:
        click.echo("Nothing is lost. Mend that, and apply again.", err=True)
    elif not done:
        click.echo(f"The rest waits until: egressguard changes {layer.name} --discard")
