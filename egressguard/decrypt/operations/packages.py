"""A request to a package registry. Its path says all that it does."""

import json
from collections.abc import Iterator

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.packages import PackageRule
from egressguard.core.wire.attempt import Reply
from egressguard.decrypt.operations.reader import Fields, Head, Reader, Unreadable


class PackageReader(Reader):
    reads_whole_body = False

    def __init__(self, head: Head, most: int, rule: PackageRule) -> None:
        super().__init__(head, most)
        self._rule = rule

    def enough(self) -> bool:
        return True

    def operations(self) -> Iterator[Operation]:
        if not (package := self._rule.read(self.head.path)):
            raise Unreadable("the path is neither part of the index nor a download")
        # A query could make a registry answer with other dates. A download's may be a signature.
        if self.head.query and not package.version and self.head.method in ("GET", "HEAD"):
            raise Unreadable("a request for the index has no query")
        yield Operation(Action.PACKAGE, str(package), package)

    def refusal(self, message: str, fields: Fields) -> Reply | None:
        """uv shows a body only in the form of RFC 9457, and npm only its `error`. Cargo shows any."""
        if self._rule.ecosystem.kind == "cargo":
            return None
        problem = fields | {"title": fields["reason"], "detail": message, "error": message}
        return Reply(403, "application/problem+json", json.dumps(problem).encode() + b"\n")
