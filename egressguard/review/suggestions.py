"""What `learn` found, as YAML. Only checked host names stand outside comments, and comments are ASCII."""

import re
from collections.abc import Iterator
from typing import Any

from egressguard.review.advice import RAW_SERVICES
from egressguard.review.display import counted, moment, safe, shortened, target
from egressguard.review.learning import Caution, Lessons, Proposal
from egressguard.review.replay import is_raw

_MOST_WARNINGS = 100
# Anything else is quoted: YAML gives `null` and `no` a meaning, and a colon too inside braces.
_BARE = re.compile(r"[a-z][a-z0-9_-]*(?:\.[a-z0-9_-]+)+")

# The YAML of an entry, and its comment.
type Line = tuple[str, str]


def _scalar(text: str) -> str:
    return text if _BARE.fullmatch(text) else f'"{text}"'


def _line(proposal: Proposal) -> Line:
    entry = proposal.entry
    if isinstance(entry, str):
        text = _scalar(entry)
    else:
        text = (
            f"{{host: {_scalar(proposal.host)}, ports: {entry['ports']}{', protocol: tcp' * proposal.tcp}}}"
        )
    comment = f"{counted(proposal.count, 'refusal')}, last {moment(proposal.last_seen)[:16]} UTC"
    if any(is_raw(row.record) for row in proposal.rows):
        comment += "; it spoke neither TLS nor HTTP"
    elif proposal.tcp:
        comment += f"; the usual port of {', '.join(RAW_SERVICES[port] for port in proposal.ports)}"
    return text, comment


def sections(lessons: Lessons) -> dict[str | None, list[Line]]:
    """The new entries of each client. None is the top level, and comes first."""
    found: dict[str | None, list[Line]] = {}
    for proposal in sorted(lessons.proposals, key=lambda each: each.client or ""):
        found.setdefault(proposal.client, []).append(_line(proposal))
    return found


def as_yaml(lessons: Lessons) -> Iterator[str]:
    found = sections(lessons)
    if None in found:
        yield "allow:"
        yield from (f"  - {text}  # {comment}" for text, comment in found.pop(None))
    if found:
        yield "clients:"
    for client, lines in found.items():
        yield (
            f'  "{client}":'
            if not re.fullmatch(r"(?!null$)[a-z][a-z0-9_-]*", str(client))
            else f"  {client}:"
        )
        yield "    allow:"
        yield from (f"      - {text}  # {comment}" for text, comment in lines)


def comments(lessons: Lessons) -> Iterator[str]:
    """The warnings, gathered under their causes."""
    by_message: dict[str, list[Caution]] = {}
    for caution in lessons.cautions:
        by_message.setdefault(caution.message, []).append(caution)
    room = max(3, _MOST_WARNINGS // max(1, len(by_message)))
    for message, cautions in by_message.items():
        yield f"# WARNING, not proposed: {safe(message)}"
        for caution in cautions[:room]:
            facts = [shortened(target(caution.host, caution.port), 100)]
            if caution.request:
                facts.append(shortened(safe(caution.request), 100))
            if caution.client not in (None, "default"):
                facts.append(f"from {safe(caution.client)}")
            yield f"#   {' '.join(facts)} ({counted(caution.count, 'refusal')})"
        if len(cautions) > room:
            yield f"#   and {len(cautions) - room:,} more: see --json"


def as_json(lessons: Lessons) -> dict[str, Any]:
    return {
        "entries": [
            {"entry": each.entry, "client": each.client, "count": each.count, "last_seen": each.last_seen}
            for each in lessons.proposals
        ],
        "warnings": [
            {name: getattr(each, name) for name in ("host", "port", "client", "request", "count", "message")}
            for each in lessons.cautions
        ],
        "allowed_now": lessons.allowed_now,
    }
