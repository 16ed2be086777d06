"""What happens to a run's work once the jail has ended."""

import os
import signal
import termios

import click

from egressguard.jail.streams import say
from egressguard.jail.terminal import in_foreground, terminal_streams
from egressguard.workspace import Conflict, WorkspaceError, showing
from egressguard.workspace.applying import apply
from egressguard.workspace.folders import Workspace
from egressguard.workspace.review import Work


def _apply(workspace: Workspace) -> bool:
    """Whether all of the unmarked work is now in the user's files."""
    try:
        outcome = apply(workspace, ())
    except Conflict as conflict:
        say("\n".join(map(showing.safe, showing.conflict_report(workspace, conflict))))
        return False
    except (WorkspaceError, OSError) as error:
        say(showing.safe(showing.failure_report(workspace, error)))
        return False
    say("\n".join(map(showing.safe, showing.report(workspace, outcome))))
    return not (outcome.failed or outcome.held_commits or outcome.as_branch)


def conclude(workspace: Workspace, *, applying: bool) -> bool:
    """Once the jail has ended, says what waits or applies it. Returns False if it could not be applied."""
    # The handlers that passed signals on to the command would now swallow Ctrl-C.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    try:
        with workspace.locked():
            work = Work(workspace)
            work.note_end_of_run()
            for tree in work.lost_worktrees()[:5]:
                say(showing.safe(f"the working tree {tree} was temporary. Only its commits are kept."))
            if applying and not work.is_empty:
                return _apply(workspace)
            if workspace.record.waiting:
                summary = showing.summary(work)
                say(f"waiting for you: {summary}. Your files are as they were. Review: {workspace.command()}")
            elif count := work.left_behind():
                command = workspace.command("--apply")
                say(f"only ignored files changed ({count:,}). To take one, name it after: {command}")
            elif workspace.record.disposable and not workspace.record.holds_more:
                workspace.remove()
            return True
    except (WorkspaceError, OSError) as error:
        say(showing.safe(f"the run's work cannot be read ({error}). It is still in {workspace.copy}."))
        return not applying


def offer(workspace: Workspace) -> None:
    """On a terminal, asks what to do with the work."""
    if len(terminal_streams()) < 3 or not in_foreground(0):
        return
    while workspace.record.waiting:
        try:
            # What was typed before now, or what the terminal said in answer to the jail, is no answer.
            termios.tcflush(0, termios.TCIFLUSH)
            os.write(2, b"egressguard: [s]how the work, [a]pply it, or [k]eep it for later? [k] ")
            answer = os.read(0, 1024).strip().lower()
            if answer in (b"", b"k", b"keep"):
                return
            with workspace.locked():
                if answer in (b"a", b"apply"):
                    _apply(workspace)
                    return
                work = Work(workspace)
                lines = (
                    [*showing.contents(work), *showing.diff(work, ())] if answer in (b"s", b"show") else []
                )
            for line in lines:
                click.echo(showing.safe(line))
        except (WorkspaceError, OSError, termios.error) as error:
            say(showing.safe(f"{error}. The work is kept. See: {workspace.command()}"))
            return
