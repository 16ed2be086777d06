"""`egressguard log`: the decision log, summed up by host or record by record."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from egressguard.cli.log_verify import report_verification
from egressguard.cli.options import FAILED_CHECK, Read, fail, json_option, path_type, state_option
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
from egressguard.config.output import write_file
from egressguard.config.places import command_line, default_state
from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.text import printable, quoted
from egressguard.log.parsing import DecisionRecord, stamp
from egressguard.log.reader import LogReader
from egressguard.policy_file.fields import did_you_mean
from egressguard.tools.review import listing
from egressguard.tools.review.display import counted, csv_line
from egressguard.tools.review.downloads import DOWNLOAD_FIELDS, Downloads
from egressguard.tools.review.grouping import GROUP_FIELDS, OVERFLOW_NOTE, groups, uploads
from egressguard.tools.review.page import standalone_page
from egressguard.tools.review.snapshot import saved_snapshot
from egressguard.tools.review.summary import Filter, Summary

_POLL_SECONDS = 0.2
_LAST_RECORDS = 10
_ROWS_ON_A_TERMINAL = 25


def _read_reason(text: str) -> str:
    if text.lower() not in Reason:
        raise BadValue(f"there is no reason {quoted(text)}", did_you_mean(text.lower(), list(Reason)))
    return text.lower()


def _read_host(text: str) -> str:
    return str(read_host(text.removeprefix("*.")))


@click.command()
@log_option
@click.option("--all", "everything", is_flag=True, help="Show what was allowed too.")
@since_option
@run_option
@sandbox_option
@client_option
@click.option(
    "--reason",
    "reasons",
    type=Read("REASON", _read_reason),
    multiple=True,
    help="Only this reason. Repeatable.",
)
@click.option(
    "--host",
    "hosts",
    type=Read("HOST", _read_host),
    multiple=True,
    help="Only this host and its subdomains. Repeatable.",
)
@click.option("--records", "each", is_flag=True, help="Print each decision instead of a summary.")
@click.option("--packages", is_flag=True, help="List the packages that were downloaded.")
@click.option("--follow", "-f", is_flag=True, help="Print the latest decisions, then each new one.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--html", type=path_type(), help="Write the review page to this file.")
@click.option("--verify", is_flag=True, help="Exit 1 if a record was changed, removed, added or moved.")
@click.option(
    "--key",
    "keys",
    metavar="FILE",
    multiple=True,
    help="With --verify: a guard's log.key.pub. Repeatable.  [default: the one in --state]",
)
@state_option
@click.option("--partial", is_flag=True, help="With --verify: accept a log whose beginning is missing.")
def command(
    log_path: Path | None,
    everything: bool,
    since: datetime | None,
    runs: tuple[str, ...],
    sandboxes: tuple[str, ...],
    clients: tuple[str, ...],
    reasons: tuple[str, ...],
    hosts: tuple[str, ...],
    each: bool,
    packages: bool,
    follow: bool,
    as_json: bool,
    as_csv: bool,
    html: Path | None,
    verify: bool,
    keys: tuple[str, ...],
    state: Path | None,
    partial: bool,
) -> None:
    """Review the decision log: by default, what was refused, grouped by host.

    Rotated and compressed files beside the log are read too.
    """
    wanted = Filter(
        since, frozenset(clients), frozenset(reasons), hosts, frozenset(runs), frozenset(sandboxes)
    )
    if verify:
        if wanted or everything or each or packages or follow or as_csv or html:
            raise click.UsageError(
                "--verify reads the whole log. It takes --key, --state, --partial and --json."
            )
        passed = report_verification(open_log(log_path), keys, state or default_state(), partial, as_json)
        sys.exit(0 if passed else FAILED_CHECK)
    if keys or partial:
        raise click.UsageError("--key and --partial need --verify.")
    if as_json + as_csv + bool(html) > 1:
        raise click.UsageError("Give only one of --json, --csv and --html.")
    if html and (each or follow):
        raise click.UsageError("--html writes a summary. For a live page, open the URL that `serve` prints.")
    if packages and (everything or each or follow or html):
        raise click.UsageError("--packages lists downloads. It takes the filters, --json and --csv.")
    reader = open_log(log_path, since)
    if packages:
        _print_downloads(reader, Downloads(wanted), as_json, as_csv)
        return
    if each or follow:
        form = listing.as_json if as_json else listing.as_csv if as_csv else listing.as_text
        if as_csv:
            click.echo(csv_line(listing.RECORD_FIELDS))
        _print_records(reader, listing.Records(wanted, everything, form), follow, bool(since))
        warn_of_damage(reader)
        return

    summary = Summary(wanted)
    read_all(reader, summary.add)
    warn_of_damage(reader)
    if summary.overflowed:
        click.echo(f"warning: {OVERFLOW_NOTE}", err=True)
    if html:
        _write_page(html, summary, reader)
    elif as_json or as_csv:
        _export(summary, reader, everything, as_json)
    else:
        chosen = {"run": runs, "sandbox": sandboxes, "client": clients}
        flags = (f"--{flag}={name}" for flag, names in chosen.items() for name in names)
        limit = _ROWS_ON_A_TERMINAL if sys.stdout.isatty() else None
        learn = command_line("learn", *flags, policy=summary.policy_file, log=log_path)
        _echo(listing.summary_lines(summary, everything, limit, learn))


def _echo(lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        click.echo(text, color=False if os.environ.get("NO_COLOR") else None)


def _print_records(reader: LogReader, records: listing.Records, follow: bool, from_start: bool) -> None:
    if not follow:
        for batch in reader.read():
            _echo(records.lines(batch))
        return
    with suppress(KeyboardInterrupt):
        batches = reader.follow()
        if not from_start and reader.total is not None:
            reader.skip_older_files()
            latest: deque[DecisionRecord] = deque(maxlen=_LAST_RECORDS)
            while batch := next(batches, []):
                latest.extend(records.chosen(batch))
            _echo(records.lines(latest))
        for batch in batches:
            _echo(records.lines(batch))
            if not batch:
                time.sleep(_POLL_SECONDS)


def _print_downloads(reader: LogReader, downloads: Downloads, as_json: bool, as_csv: bool) -> None:
    read_all(reader, downloads.add)
    warn_of_damage(reader)
    if downloads.unnamed:
        flooded = counted(downloads.unnamed, "request")
        click.echo(
            f"warning: the list may be incomplete, since a flood left {flooded} without a record.", err=True
        )
    if as_json:
        click.echo(json.dumps({"packages": downloads.rows(), "not_recorded": downloads.unnamed}))
    elif as_csv:
        _echo(map(csv_line, [DOWNLOAD_FIELDS, *(row.values() for row in downloads.rows())]))
    else:
        _echo(downloads.lines())


def _export(summary: Summary, reader: LogReader, everything: bool, as_json: bool) -> None:
    tables = [
        table for table in summary.tables if everything or table not in (summary.allowed, summary.verified)
    ]
    hosts = [group for table in tables for group in groups(table)]
    if not as_json:
        _echo(map(csv_line, [GROUP_FIELDS, *([group[name] for name in GROUP_FIELDS] for group in hosts)]))
        return
    first, last = map(stamp, period) if (period := summary.period()) else (None, None)
    report = {
        "first_seen": first,
        "last_seen": last,
        "decisions": summary.totals(),
        "hosts": hosts,
        "uploads": uploads(summary),
        "overflowed": summary.overflowed,
        "bad_lines": reader.bad_lines,
        "damaged_files": list(reader.damaged),
    }
    click.echo(json.dumps(report))


def _write_page(path: Path, summary: Summary, reader: LogReader) -> None:
    page = standalone_page(saved_snapshot(summary, reader))
    try:
        if path.is_file() and _holds_records(path):
            fail(f"{printable(str(path))} is a decision log. Give --html another file to write.")
        write_file(path, page, 0o640)
    except OSError as error:
        fail(f"cannot write {printable(str(path))}: {error.strerror}.")
    click.echo(f"Wrote {printable(str(path))}", err=True)


def _holds_records(path: Path) -> bool:
    """Whether the file is a log. It is easy to type --html for --log, and that must not overwrite the log."""
    with path.open("rb") as file:
        return file.read(5).startswith((b'{"v"', b"\x1f\x8b"))
