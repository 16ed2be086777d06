"""`run --verify`: reading what `verify` found in the sandbox, and telling the user."""

import msgspec

from egressguard.core.policy.signers import Verified
from egressguard.jail import JailError
from egressguard.jail.streams import say


class _Finding(msgspec.Struct):
    name: str
    status: str
    evidence: str
    mend: str | None


class _Report(msgspec.Struct):
    findings: list[_Finding]


_UNREADABLE = _Finding("not checked", "fail", "verify gave no result", None)


class Outcome:
    """`report` is the output of `verify --json`. Anything else counts as a failure."""

    def __init__(self, report: bytes) -> None:
        try:
            self._findings = msgspec.json.decode(report, type=_Report).findings or [_UNREADABLE]
        except msgspec.DecodeError:
            self._findings = [_UNREADABLE]
        self.verified = Verified(self._names("fail"), self._names("warn"))

    def _names(self, status: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.name for each in self._findings if each.status == status))

    def require_pass(self) -> None:
        """Raises JailError, with the evidence of each check that failed."""
        if self.verified.failed:
            failures = (each for each in self._findings if each.status == "fail")
            lines = (f"\n  {each.name}: {each.evidence}. {each.mend or ''}".rstrip() for each in failures)
            raise JailError(f"verify failed, so the command was not started:{''.join(lines)}")
        warned = ", ".join(self.verified.warned)
        say(f"verify passed, with warnings about: {warned}." if warned else "verify passed.")
