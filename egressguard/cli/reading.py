"""What the commands that read the decision log share: the flags, the progress bar and the warnings."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import click

from egressguard.cli.options import Read, fail
from egressguard.config.places import default_log
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import printable, quoted
from egressguard.log.parsing import LogRecord
from egressguard.log.reader import STANDARD_INPUT, LogError, LogReader
from egressguard.policy_file.units import read_duration
from egressguard.tools.review.grouping import reading_notes

_SECONDS_BEFORE_THE_BAR = 0.3


def _read_since(text: str) -> datetime:
    try:
        return datetime.fromtimestamp(max(0, time.time() - read_duration(text)), UTC)
    except BadValue:
        pass
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, OverflowError):
        fix = "Write it like 10m, 1h, 7d, 2027-01-31 or 2027-01-31T12:00:00Z"
        raise BadValue(f"{quoted(text)} is neither a duration nor a time", fix) from None


log_option = click.option(
    "--log",
    "log_path",
    type=Read("FILE", lambda text: Path(text).expanduser()),
    envvar="EGRESSGUARD_LOG",
    help="The decision log, or - for standard input.  [default: in your state folder]",
)
run_option = click.option("--run", "runs", metavar="NAME", multiple=True, help="Only this run. Repeatable.")
sandbox_option = click.option(
    "--sandbox",
    "sandboxes",
    metavar="NAME",
    multiple=True,
    help="Only the sandbox that a token or a run names. Repeatable.",
)
client_option = click.option(
    "--client", "clients", metavar="NAME", multiple=True, help="Only this client. Repeatable."
)
since_option = click.option(
    "--since", type=Read("WHEN", _read_since), help="Only the last 10m, 1h or 7d, or from a time (UTC) on."
)


def open_log(path: Path | None, since: datetime | None = None) -> LogReader:
    if path == STANDARD_INPUT and (not sys.stdin or sys.stdin.isatty()):
        fail("the log is to come from standard input, but nothing is piped in. Name a file with --log.")
    try:
        return LogReader(path or default_log(), since.timestamp() if since else None)
    except LogError as error:
        fail(printable(str(error)))


def read_all(reader: LogReader, take: Callable[[list[LogRecord]], None]) -> None:
    """On a terminal, a log that takes a while gets a progress bar."""
    batches = reader.read()
    shown_from = time.monotonic() + _SECONDS_BEFORE_THE_BAR if sys.stderr.isatty() else None
    for batch in batches:
        take(batch)
        if shown_from and time.monotonic() > shown_from:
            break
    else:
        return
    # A pipe has no known size, so its bar only shows that reading goes on.
    with click.progressbar(batches, reader.total, label="Reading the log", file=sys.stderr) as bar:
        for batch in batches:
            take(batch)
            bar.update(reader.done - bar.pos)


def warn_of_damage(reader: LogReader) -> None:
    for note in reading_notes(reader):
        click.echo(f"warning: {note}", err=True)
