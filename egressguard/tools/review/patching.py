"""What `learn` found, as a unified diff of the policy file."""

import difflib
from itertools import takewhile, zip_longest

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.editing.addition import section_of
from egressguard.tools.authoring.editing.source import Source, Uneditable
from egressguard.tools.authoring.editing.spelling import value_text
from egressguard.tools.review.display import safe
from egressguard.tools.review.learning import Lessons
from egressguard.tools.review.suggestions import evidence


def as_diff(name: str, before: bytes, lessons: Lessons) -> bytes:
    """A diff that adds the proposals to the policy file. Raises Uneditable."""
    if b"\0" in before:
        # The file is in UTF-16, which `patch` cannot read.
        raise Uneditable
    after, remarks = before, []
    for proposal in lessons.proposals:
        source = Source(after)
        source.append(section_of(source.root, proposal.client), "allow", proposal.entry)
        changed, entry, comment = source.changed(), value_text(proposal.entry), evidence(proposal)
        if commented := _commented(after, changed, entry, comment):
            after = commented
        else:
            after = changed
            remarks.append(f"# {entry}: {comment}\n")
    try:
        # If the hashes differ, an entry went into a list that an alias shares with another client.
        if policy_from(after, name).sha256 != lessons.outcome.sha256:
            raise Uneditable
    except PolicyError:
        raise Uneditable from None
    label = safe(name).encode()
    lines = difflib.diff_bytes(
        difflib.unified_diff, before.splitlines(True), after.splitlines(True), label, label
    )
    ended = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    return "".join(remarks).encode() + b"".join(ended)


def _commented(before: bytes, after: bytes, entry: str, comment: str) -> bytes | None:
    """Adds a comment to the new entry's line.

    Returns None if the entry has no line of its own, as in JSON.
    """
    lines, item = after.splitlines(True), f"- {entry}".encode()
    pairs = zip_longest(before.splitlines(), after.splitlines())
    unchanged = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    for position in range(unchanged, min(unchanged + 2, len(lines))):
        if lines[position].strip() == item:
            lines[position] = lines[position].replace(item, item + f"  # {comment}".encode())
            return b"".join(lines)
    return None
