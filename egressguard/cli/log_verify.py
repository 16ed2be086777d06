"""`egressguard log --verify`: choosing the keys to trust, and printing the report."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from egressguard.cli.options import fail
from egressguard.core.policy.text import printable
from egressguard.log.keys import PUBLIC_FILE, read_public_key
from egressguard.log.reader import LogReader
from egressguard.log.verification import Verifier, show, verify
from egressguard.tools.review.display import counted

_MOST_WRITERS_SHOWN = 20


def report_verification(
    reader: LogReader, keys: Sequence[str], state: Path, partial: bool, as_json: bool
) -> bool:
    """Returns whether the log passed."""
    found = verify(reader, [read_key(key) for key in keys] or _own_key(state), partial)
    if keys and not found.chained:
        # Whoever names a key expects signatures. Without this, stripping every chain would pass.
        found.fail((reader.path.name, 0), "no record is chained, so nothing is signed with the given key")
    click.echo(json.dumps(_as_json(found)) if as_json else "\n".join(map(printable, _as_text(found))))
    return not found.problem_count


def read_key(text: str) -> str:
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return text.lower()
    try:
        return read_public_key(Path(text).expanduser())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        fail(
            printable(f"cannot use --key {text}: {cause}. Give the {PUBLIC_FILE} of a guard's state folder.")
        )


def _own_key(state: Path) -> list[str]:
    """The key in the state folder, if there is one.

    A log without chains needs no key, and any other log fails without one.
    """
    path = state / PUBLIC_FILE
    return [read_key(str(path))] if os.path.exists(path) else []


def _as_json(found: Verifier) -> dict[str, object]:
    return {
        "ok": not found.problem_count,
        "problems": [
            {"file": file, "line": line or None, "message": text} for (file, line), text in found.problems
        ],
        "problem_count": found.problem_count,
        "records": found.chained,
        "writers": len(found.writers),
        "without_stop": [
            {
                "writer": name,
                "run": each.run,
                "file": each.place[0],
                "line": each.place[1],
                "unsealed": each.unsealed,
            }
            for name, each in found.writers.items()
            if not each.stopped
        ],
        "before_chains": found.before_chains,
        "other_lines": found.other_lines,
    }


def _as_text(found: Verifier) -> Iterator[str]:
    for place, message in found.problems:
        yield f"{show(place)}: {message}."
    if unstopped := [(name, each) for name, each in found.writers.items() if not each.stopped]:
        yield "Without a `stop` (still running, killed, or its last records were removed):"
        for name, each in unstopped[-_MOST_WRITERS_SHOWN:]:
            run = f" of the run {each.run}" if each.run else ""
            tail = f"; its last {counted(each.unsealed, 'record')} may be anyone's, having no seal"
            yield f"  writer {name}{run} ends at {show(each.place)}{tail if each.unsealed else ''}"
        if len(unstopped) > _MOST_WRITERS_SHOWN:
            yield f"  and {len(unstopped) - _MOST_WRITERS_SHOWN:,} earlier ones: see --json"
    if found.before_chains:
        yield f"Not checked: {counted(found.before_chains, 'record')} from before chains."
    if found.other_lines:
        yield f"Passed over: {counted(found.other_lines, 'line')} cut short or holding no record."
    size = f"{counted(found.chained, 'record')} of {counted(len(found.writers), 'writer')}"
    if found.problem_count:
        yield f"FAILED: {counted(found.problem_count, 'problem')} in {size}."
    else:
        yield f"OK: {size}." if found.chained else "Nothing to verify: no record is chained."
