"""How many look-ups may be under way, so that no client's names can crowd out another's."""

from collections import Counter
from collections.abc import Callable

MOST_IN_ALL = 2048
MOST_FOR_A_CLIENT = 256
# So that a flood of names under one wildcard leaves room for the same client's other entries.
MOST_FOR_AN_ENTRY = 128


class Shares:
    """A client that waits for a name has a claim on it. Several clients may claim one name."""

    def __init__(self) -> None:
        # For each client, the entry that each of its names came under, oldest first.
        self._claims: dict[str, dict[str, str]] = {}
        self._claimants: dict[str, set[str]] = {}
        self._by_entry: Counter[tuple[str, str]] = Counter()
        self._total = 0

    def claim(self, name: str, entry: str, client: str, abandon: Callable[[str], None]) -> bool:
        """Whether there is room. `abandon` is called with a name that loses its last claim to make room."""
        own = self._claims.get(client, {})
        if name in own:
            return True
        if len(own) >= MOST_FOR_A_CLIENT or self._by_entry[client, entry] >= MOST_FOR_AN_ENTRY:
            return False
        if self._total >= MOST_IN_ALL:
            # Fixed shares would run out with enough clients, so the one that holds most gives way.
            largest = max(self._claims, key=lambda each: len(self._claims[each]))
            if len(self._claims[largest]) <= len(own) + 1:
                return False
            oldest = next(iter(self._claims[largest]))
            self._drop(oldest, largest)
            if oldest not in self._claimants and oldest != name:
                abandon(oldest)
        self._claims.setdefault(client, own)[name] = entry
        self._claimants.setdefault(name, set()).add(client)
        self._by_entry[client, entry] += 1
        self._total += 1
        return True

    def release(self, name: str) -> None:
        for client in list(self._claimants[name]):
            self._drop(name, client)

    def _drop(self, name: str, client: str) -> None:
        entry = self._claims[client].pop(name)
        self._claimants[name].remove(client)
        self._by_entry[client, entry] -= 1
        self._total -= 1
        if not self._claims[client]:
            del self._claims[client]
        if not self._claimants[name]:
            del self._claimants[name]
        if not self._by_entry[client, entry]:
            del self._by_entry[client, entry]
