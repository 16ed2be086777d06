"""How far the log in an archive can be trusted. The manifest, the report and the command all say this."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from egressguard.log.verification import Verifier, show
from egressguard.tools.review.display import counted

type Status = Literal["broken", "incomplete", "open", "intact"]

VERDICTS: dict[Status, str] = {
    "broken": "The log fails its check, so do not rely on what it says.",
    "incomplete": "No record was found changed, but the evidence has gaps.",
    "open": "No record was found changed, but the log has not been closed.",
    "intact": "The log is closed, every record is signed, and none was found changed or missing.",
}


class Integrity(msgspec.Struct):
    status: Status
    # Why it is not intact, the gravest first.
    findings: list[str]


def judge(verifier: Verifier, gaps: list[str]) -> Integrity:
    problems, caveats = list(_problems(verifier)), list(_caveats(verifier))
    status: Status = "broken" if problems else "incomplete" if gaps else "open" if caveats else "intact"
    return Integrity(status, [*problems, *gaps, *caveats])


def _problems(verifier: Verifier) -> Iterator[str]:
    for place, message in verifier.problems:
        yield f"{show(place)}: {message}."
    if unlisted := verifier.problem_count - len(verifier.problems):
        yield f"There are {unlisted:,} more problems."


def _caveats(verifier: Verifier) -> Iterator[str]:
    unstopped = [writer for writer in verifier.writers.values() if not writer.stopped]
    if unstopped:
        yield (
            f"The log has no closing record from {len(unstopped):,} of the guard's processes. That is "
            "normal while a guard runs, but looks the same if it was killed or its last records were removed."
        )
    if unsealed := sum(writer.unsealed for writer in unstopped):
        yield f"No signature of the guard covers the last {counted(unsealed, 'record')} of those processes."
