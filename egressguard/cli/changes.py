"""`egressguard changes`: list, show, apply, deliver or discard the work that waits in a workspace."""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from egressguard.cli.options import FAILED_CHECK, fail, json_option, path_type
from egressguard.config.places import default_state
from egressguard.core.policy.text import printable, quoted
from egressguard.jail import JailError
from egressguard.jail.leftovers import clear_abandoned_containers
from egressguard.jail.paths import holds_home
from egressguard.jail.seccomp import compile_filter
from egressguard.jail.streams import say
from egressguard.workspace import BadName, Conflict, WorkspaceError, showing
from egressguard.workspace.applying import Outcome, apply
from egressguard.workspace.branches import deliver
from egressguard.workspace.discarding import discard, last_acted_on, prune, undo
from egressguard.workspace.folders import Workspace, Workspaces
from egressguard.workspace.migration import migrate
from egressguard.workspace.review import Work

_ACTIONS = {
    "diff": "Show the changes, or those at each PATH, as a diff.",
    "apply": "Take the work, or what is at each PATH. Marked and ignored files come only if they are named.",
    "branch": "Deliver the work as a branch, named by the next word or egressguard/RUN. No file is touched.",
    "discard": "Drop the work.",
    "undo": "Take back this folder's last --apply or --discard, within seven days.",
    "runs": "List the workspaces, with their age and size.",
    "prune": "Remove the workspaces that have nothing waiting.",
}
_NOTHING_WAITS = "No run in this folder has changes waiting."


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A word before the first flag names a run. One after `--apply` is a path, unless it names one."""
        ctx.meta["run_first"] = bool(args) and not args[0].startswith("-")
        return super().parse_args(ctx, args)


@click.command(
    cls=_Command,
    params=[click.Option([f"--{name}"], is_flag=True, help=meaning) for name, meaning in _ACTIONS.items()],
    epilog="Exits with 1 if the work conflicts with yours, or if commits could not be applied.",
)
@click.argument("words", metavar="[RUN] [PATH]...", nargs=-1)
@click.option("--state", type=path_type("DIR"), envvar="EGRESSGUARD_STATE", help="The run's state folder.")
@json_option
def command(words: tuple[str, ...], state: Path | None, as_json: bool, **actions: bool) -> None:
    """List the commits and changed files that wait in a run's workspace.

    Without RUN, it is the latest run in this folder that has work waiting.
    """
    action, *others = [name for name, given in actions.items() if given] or ["list"]
    if others:
        raise click.UsageError(f"Give only one of --{action} and --{others[0]}.")
    if as_json and action not in ("list", "apply", "runs"):
        raise click.UsageError(f"--{action} does not print JSON.")
    if words and action in ("runs", "prune"):
        raise click.UsageError(f"--{action} covers every workspace, and takes no name.")
    if sys.platform != "linux":
        fail("only `egressguard run` makes changes to review, and it needs Linux.")
    try:
        _act(Workspaces(state or default_state(), compile_filter), action, words, as_json)
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Click then ends quietly.
        raise
    except Conflict as error:
        fail(printable(f"nothing was changed, because {error}."), FAILED_CHECK)
    except (WorkspaceError, JailError, OSError) as error:
        fail(printable(str(error)))


def _act(workspaces: Workspaces, action: str, words: Sequence[str], as_json: bool) -> None:
    here = Path.cwd()

    def is_asked_about(name: str, folder: Path) -> bool:
        return (
            action == "runs"
            or name in words[:1]
            or here.is_relative_to(folder)
            or folder.is_relative_to(here)
        )

    clear_abandoned_containers(workspaces.state)
    migrate(workspaces, is_asked_about, holds_home, say)
    workspaces.empty_trash()
    if action == "runs":
        _list_runs(workspaces, as_json)
        return
    if action == "prune":
        _prune(workspaces)
        return
    takes_words = action in ("diff", "apply", "branch") and not click.get_current_context().meta["run_first"]
    has_name = bool(words) and (not takes_words or words[0] in workspaces.names())
    name, rest = words[0] if has_name else None, words[has_name:]
    if len(rest) > (action == "branch") and action in ("branch", "discard", "undo"):
        raise click.UsageError(
            f"--{action} takes all of the work, so {quoted(rest[-1])} has no meaning here."
        )
    if not (workspace := _find(workspaces, name, action)):
        if action not in ("list", "diff") or rest:
            fail(
                "no run in this folder has "
                + ("anything to undo." if action == "undo" else "changes waiting.")
            )
        nothing: dict[str, object] = {"run": None, "folder": None, "changes": [], "commits": [], "ignored": 0}
        click.echo(json.dumps(nothing) if as_json else _NOTHING_WAITS)
        return
    if action in ("apply", "discard", "undo"):
        workspace.claim()
        click.get_current_context().call_on_close(workspace.release)
    # Nothing is printed under the lock, since a pager could then keep a run from ending.
    with workspace.locked():
        lines, status = _carry_out(workspace, action, rest, as_json)
    _print(lines, is_diff=action == "diff")
    if action == "list" and not name and not as_json:
        for other in _in_this_folder(workspaces):
            if other.record.waiting and not other.in_trash and other.name != workspace.name:
                _print([f"Another run here may have work waiting: {other.command()}"])
    sys.exit(status)


def _carry_out(
    workspace: Workspace, action: str, words: Sequence[str], as_json: bool
) -> tuple[list[str], int]:
    """The lines to print, and the exit status."""
    if action == "apply":
        return _apply(workspace, words, as_json)
    if action == "undo":
        return undo(workspace), 0
    if action == "discard":
        return _discard(workspace), 0
    work = Work(workspace)
    if action == "branch":
        lines = deliver(work, words[0] if words else None)
    elif action == "diff":
        lines = list(showing.diff(work, words))
    else:
        lines = [json.dumps(showing.as_json(work, words))] if as_json else list(showing.listing(work, words))
    if not workspace.in_use():
        work.note_whether_waiting()
    return lines, 0


def _in_this_folder(workspaces: Workspaces) -> list[Workspace]:
    """The workspaces of the innermost project around the current folder, discarded ones included."""
    around = [each for each in workspaces.listed(with_trash=True) if Path.cwd().is_relative_to(each.project)]
    nearest = max((each.project for each in around), default=None)
    return [each for each in around if each.project == nearest]


def _find(workspaces: Workspaces, name: str | None, action: str) -> Workspace | None:
    if action == "undo":
        listed = workspaces.listed(with_trash=True)
        return last_acted_on(
            [each for each in listed if each.name == name] if name else _in_this_folder(workspaces)
        )
    if name:
        if name not in workspaces.names():
            known = ", ".join(each.name for each in workspaces.listed()[:10]) or "none"
            raise WorkspaceError(f"no run named {quoted(name)} has a workspace. These have: {known}.")
        return workspaces.load(name)
    here = _in_this_folder(workspaces)
    live = [each for each in here if not each.in_trash and each.record.base]
    found = min(live, key=lambda each: not each.record.waiting, default=None)
    # The same command, typed again by mistake, must not reach back to an older run.
    if found and action == "discard" and found is not here[0]:
        raise WorkspaceError(
            f"the latest run here has nothing left to discard. To drop the older run {found.name}, name it: "
            + found.command("--discard")
        )
    return found


def _print(lines: Iterable[str], *, is_diff: bool = False) -> None:
    colours = {"+": "green", "-": "red", "@": "cyan"} if is_diff else {"!": "yellow"}
    use_colour = False if os.environ.get("NO_COLOR") else None
    for line in lines:
        click.secho(showing.safe(line), fg=colours.get(line[:1]), color=use_colour)


def _apply(workspace: Workspace, words: Sequence[str], as_json: bool) -> tuple[list[str], int]:
    try:
        outcome = apply(workspace, words)
    except Conflict as conflict:
        if as_json:
            return [json.dumps(showing.outcome_as_json(workspace, Outcome(), conflict))], FAILED_CHECK
        for line in showing.conflict_report(workspace, conflict):
            click.echo(showing.safe(line), err=True)
        return [], FAILED_CHECK
    except BadName:
        raise
    except (WorkspaceError, OSError) as error:
        fail(printable(showing.failure_report(workspace, error)), FAILED_CHECK)
    lines = (
        [json.dumps(showing.outcome_as_json(workspace, outcome))]
        if as_json
        else showing.report(workspace, outcome)
    )
    return list(lines), FAILED_CHECK if outcome.failed or outcome.held_commits else 0


def _discard(workspace: Workspace) -> list[str]:
    try:
        work = Work(workspace)
        lines = [f"Discarded {showing.summary(work)} of the run {workspace.name}.", *showing.contents(work)]
    except (WorkspaceError, OSError) as error:
        lines = [f"Discarded the run {workspace.name}, whose work could not be read: {error}"]
    discard(workspace)
    return [*lines, f"For seven days, you can get it back with: {workspace.command('--undo')}"]


def _age(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{showing.counted(int(seconds // length), unit)} ago"
    return "just now"


def _list_runs(workspaces: Workspaces, as_json: bool) -> None:
    rows, lines = [], []
    for each in workspaces.listed():
        running, age, size = each.in_use(), time.time() - each.record.used, each.size()
        row = {
            "run": each.name,
            "folder": str(each.project),
            "running": running,
            "waiting": each.record.waiting,
        }
        rows.append(row | {"age_seconds": int(age), "size_bytes": size})
        state = "running" if running else "work waiting" if each.record.waiting else "nothing waiting"
        lines.append(f"{each.name}  {each.project}  {_age(age)}  {size / 1e6:,.1f} MB  ({state})")
    _print([json.dumps(rows)] if as_json else lines or ["There are no workspaces."])


def _prune(workspaces: Workspaces) -> None:
    lines = [
        f"Removed {each.name}, of {each.project}."
        + (" Its space is freed once its apply is too old for --undo." if each.folder.exists() else "")
        for each in prune(workspaces)
    ]
    _print(lines or ["Every workspace has work waiting or is in use, or there is none."])
