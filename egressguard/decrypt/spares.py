"""Telling a client that distrusts the guard's CA from one that has a connection to spare.

Most clients that distrust it say so in a TLS alert. But git, wget and Node just close, and so does a client
that opened more connections than its parallel downloads needed. That client uses at least one of them.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from egressguard.core.net.stream import Disconnected
from egressguard.core.wire.attempt import Unused


@dataclass(slots=True)
class Group:
    """Connections that overlap in time, from one TLS library in one sandbox to one host."""

    open: int = 0
    used: bool = False


class Spares:
    def __init__(self) -> None:
        self._groups: dict[Hashable, Group] = {}

    @contextmanager
    def among(self, key: Hashable) -> Iterator[Group]:
        """Lets `Unused` through only from a group's last connection, and only if none of them was used."""
        group = self._groups.setdefault(key, Group())
        group.open += 1
        try:
            yield group
        except Unused:
            if group.used or group.open > 1:
                raise Disconnected from None
            raise
        finally:
            group.open -= 1
            if not group.open:
                del self._groups[key]
