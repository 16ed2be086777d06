"""What `learn` found, as YAML. Only checked host names stand outside comments, and comments are ASCII."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from egressguard.config.ports import RAW_SERVICES
from egressguard.tools.authoring.editing.spelling import value_text
from egressguard.tools.review.display import counted, moment, safe, shortened, target
from egressguard.tools.review.grouping import sandbox_list
from egressguard.tools.review.learning import Caution, Lessons, Proposal
from egressguard.tools.review.replay import is_raw

_MOST_WARNINGS = 100


def evidence(proposal: Proposal) -> str:
    comment = f"{counted(proposal.count, 'refusal')}, last {moment(proposal.last_seen)[:16]} UTC"
    if sandboxes := proposal.sandboxes:
        comment += f"; WARNING: only {sandbox_list(sandboxes)} asked, and every sandbox would get it"
    if any(is_raw(row.record) for row in proposal.rows):
        return f"{comment}; it spoke neither TLS nor HTTP"
    if proposal.tcp:
        return f"{comment}; the usual port of {', '.join(RAW_SERVICES[port] for port in proposal.ports)}"
    return comment


def as_yaml(lessons: Lessons) -> Iterator[str]:
    sections: dict[str | None, list[str]] = {}
    for proposal in lessons.proposals:
        line = f"- {value_text(proposal.entry)}  # {evidence(proposal)}"
        sections.setdefault(proposal.client, []).append(line)
    if None in sections:
        yield "allow:"
        yield from (f"  {line}" for line in sections.pop(None))
    if sections:
        yield "clients:"
    for client, lines in sections.items():
        yield f"  {value_text(client)}:"
        yield "    allow:"
        yield from (f"      {line}" for line in lines)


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
            if caution.sandboxes:
                facts.append(f"in sandbox {sandbox_list(caution.sandboxes)}")
            yield f"#   {' '.join(facts)} ({counted(caution.count, 'refusal')})"
        if len(cautions) > room:
            yield f"#   and {len(cautions) - room:,} more: see --json"


def as_json(lessons: Lessons) -> dict[str, Any]:
    return {
        "entries": [
            {
                "entry": each.entry,
                "client": each.client,
                "count": each.count,
                "last_seen": each.last_seen,
                "sandboxes": each.sandboxes,
            }
            for each in lessons.proposals
        ],
        "warnings": [asdict(each) for each in lessons.cautions],
        "allowed_now": lessons.allowed_now,
    }
