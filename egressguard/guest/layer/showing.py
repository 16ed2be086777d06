"""Changes as a list, a diff or JSON. The jail chose each name and line, so none may act on a terminal."""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path

from egressguard.core.policy.text import printable
from egressguard.guest.layer import files
from egressguard.guest.layer.changes import Change, Outcome
from egressguard.guest.layer.files import Status
from egressguard.guest.layer.git import pending
from egressguard.guest.layer.git.index import name_of
from egressguard.guest.layer.store import Layer

_MOST_LISTED = 50
_LARGEST_SHOWN = 2 * 1024 * 1024


def name(layer: Layer, change: Change) -> str:
    return str(change.path.relative_to(layer.work) if change.path.is_relative_to(layer.work) else change.path)


def _target(change: Change) -> str | None:
    return files.link_target(change.what.copy) if files.is_link(change.what.new) else None


def line(layer: Layer, change: Change) -> str:
    text = name(layer, change) + "/" * (change.kind == "folder")
    if target := _target(change):
        text += f" -> {target}"
    notes = "; ".join(filter(None, (change.detail, change.mark, "changed outside too" * change.clash)))
    flag = "!" if change.mark else " "
    return printable(f"{flag} {change.status:<8}  {text}" + (f"  ({notes})" if notes else ""))


def lines(layer: Layer, changes: list[Change]) -> Iterator[tuple[Change, str]]:
    """A large folder that came or went as a whole takes one line. What is marked otherwise keeps its own."""
    groups: dict[Path, list[Change]] = {}
    for change in changes:
        above = (groups[each] for each in reversed(change.path.parents) if each in groups)
        alike = (group for group in above if _kind_of_line(group[0]) == _kind_of_line(change))
        if change.status != "modified" and not change.repository and (group := next(alike, None)):
            group.append(change)
        else:
            groups[change.path] = [change]
    for first, *inner in groups.values():
        if len(inner) > _MOST_LISTED:
            yield first, f"{line(layer, first)}  and the {len(inner):,} in it"
        else:
            yield from ((change, line(layer, change)) for change in (first, *inner))


def _kind_of_line(change: Change) -> tuple[object, ...]:
    return change.status, change.mark, change.clash


def as_json(layer: Layer | None, changes: list[Change]) -> dict[str, object]:
    if not layer:
        return {"run": None, "folder": None, "changes": []}
    rows = [
        {
            "path": name(layer, change),
            "status": change.status,
            "kind": change.kind,
            "target": _target(change),
            "detail": change.detail,
            "mark": change.mark,
            "clash": change.clash,
        }
        for change in changes
    ]
    return {"run": layer.name, "folder": str(layer.work), "changes": rows}


def outcome_as_json(layer: Layer, outcome: Outcome) -> dict[str, object]:
    groups = {"applied": outcome.applied, "held": outcome.held, "clashes": outcome.clashes}
    return {
        "run": layer.name,
        **{title: [name(layer, change) for change in group] for title, group in groups.items()},
        "failed": [{"path": name(layer, change), "error": why} for change, why in outcome.failed],
        "notes": outcome.notes,
    }


def _lines(content: bytes | None) -> list[str] | None:
    """None if it is binary. A few NULs do not make it so here: a script with one still runs."""
    if content is None or content.count(b"\0") > 8:
        return None
    *whole, last = os.fsdecode(content).split("\n")
    return [f"{each}\n" for each in whole] + [last] * bool(last)


def _content(path: Path, found: Status | None) -> bytes | None:
    if files.is_link(found):
        return os.fsencode(files.link_target(path))
    return None if found and found.st_size > _LARGEST_SHOWN else files.read(path)


def diff(layer: Layer, change: Change) -> Iterator[str]:
    real, copy, old, new = change.what
    yield f"# {line(layer, change).strip()}"
    if change.repository:
        for entry in sorted(change.entries, key=name_of):
            shown = printable(name_of(entry))
            yield f"# in its commits or index: {shown}, with mode {entry.split()[0].decode()}"
            try:
                versions = pending.versions(change.repository, entry, _LARGEST_SHOWN)
            except OSError:
                yield "# its content cannot be read"
            else:
                yield from _unified(*versions, f"a/{shown}", f"b/{shown}")
        return
    if old and new and old.st_mode != new.st_mode:
        yield f"# mode {old.st_mode:o} -> {new.st_mode:o}"
    elif not old and new and files.is_plain(new) and new.st_mode & 0o111:
        yield f"# mode {new.st_mode:o}"
    shown = printable(name(layer, change))
    labels = (f"a/{shown}" if old else os.devnull, f"b/{shown}" if new else os.devnull)
    yield from _unified(_content(real, old), _content(copy, new), *labels)


def _unified(old: bytes | None, new: bytes | None, old_label: str, new_label: str) -> Iterator[str]:
    before, after = _lines(old), _lines(new)
    if before is None or after is None:
        yield f"Binary or large files {old_label} and {new_label} differ"
        return
    for text in difflib.unified_diff(before, after, old_label, new_label):
        yield "\t".join(map(printable, text.removesuffix("\n").split("\t")))
        if not text.endswith("\n"):
            yield "\\ No newline at end of file"
