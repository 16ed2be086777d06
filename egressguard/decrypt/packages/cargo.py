"""Cargo's sparse index: a line of JSON for each release.

A release that may not be fetched is marked as yanked. Cargo then picks another, unless a lock file names this
one. In that case it asks for the download, and shows the refusal.
"""

import json
from collections.abc import Iterator
from typing import Any

from egressguard.core.policy.ecosystems import CARGO, Package
from egressguard.decrypt.packages.indexes import Index, Objection


class CargoIndex(Index):
    ecosystem = CARGO
    accept = b"text/plain, */*"

    def read(self) -> None:
        for release, fields, _ in self._entries():
            self._note(release, fields.get("pubtime"))

    def written(self, objection: Objection) -> Iterator[bytes]:
        for release, fields, line in self._entries():
            refused = objection(release, self._date_of(release))
            yield (json.dumps(fields | {"yanked": True}).encode() if refused else line) + b"\n"

    def _entries(self) -> Iterator[tuple[Package, dict[str, Any], bytes]]:
        """Cargo too skips a line that it cannot read."""
        for line in self._document.split(b"\n"):
            self._document.parsed(line)
            try:
                fields = json.loads(line.decode())
            except (ValueError, RecursionError):
                continue
            if isinstance(fields, dict) and isinstance(version := fields.get("vers"), str) and version:
                yield Package(self.name, version), fields, line
