"""How many look-ups may be under way, so that no client's names can crowd out another's."""

from collections import Counter
from collections.abc import Callable

from egressguard.core.net.quota import client_of

MOST_IN_ALL = 2048
MOST_FOR_A_CLIENT = 256
# So that a flood of names under one wildcard leaves room for the same client's other entries.
MOST_FOR_AN_ENTRY = 128


class Shares:
    """An account, which is a client or one of its sandboxes, has a claim on each name that it waits for.

    Several accounts may claim one name.
    """

    def __init__(self) -> None:
        # For each account, the entry that each of its names came under, oldest first.
        self._claims: dict[str, dict[str, str]] = {}
        self._claimants: dict[str, set[str]] = {}
        self._by_entry: Counter[tuple[str, str]] = Counter()
        self._by_client: Counter[str] = Counter()
        self._total = 0

    def claim(self, name: str, entry: str, account: str, abandon: Callable[[str], None]) -> bool:
        """Whether there is room. `abandon` is called with a name that loses its last claim to make room."""
        own = self._claims.get(account, {})
        if name in own:
            return True
        if len(own) >= MOST_FOR_A_CLIENT or self._by_entry[account, entry] >= MOST_FOR_AN_ENTRY:
            return False
        if self._total >= MOST_IN_ALL:
            if (largest := self._who_gives_way(account)) is None:
                return False
            oldest = next(iter(self._claims[largest]))
            self._drop(oldest, largest)
            if oldest not in self._claimants and oldest != name:
                abandon(oldest)
        self._claims.setdefault(account, own)[name] = entry
        self._claimants.setdefault(name, set()).add(account)
        self._by_entry[account, entry] += 1
        self._by_client[client_of(account)] += 1
        self._total += 1
        return True

    def _who_gives_way(self, account: str) -> str | None:
        """The largest account of the client that holds most, or else of this account's own client.

        Clients are compared first, so that one cannot win by spreading its names over many sandboxes.
        """
        own, (client, held) = client_of(account), self._by_client.most_common(1)[0]
        if held <= self._by_client[own] + 1:
            client = own
        accounts = (each for each in self._claims if client_of(each) == client)
        largest = max(accounts, key=lambda each: len(self._claims[each]), default=None)
        if largest is None or client != own:
            return largest
        return largest if len(self._claims[largest]) > len(self._claims.get(account, ())) + 1 else None

    def release(self, name: str) -> None:
        for account in list(self._claimants[name]):
            self._drop(name, account)

    def _drop(self, name: str, account: str) -> None:
        entry, client = self._claims[account].pop(name), client_of(account)
        self._claimants[name].remove(account)
        self._by_entry[account, entry] -= 1
        self._by_client[client] -= 1
        self._total -= 1
        if not self._claims[account]:
            del self._claims[account]
        if not self._claimants[name]:
            del self._claimants[name]
        if not self._by_entry[account, entry]:
            del self._by_entry[account, entry]
        if not self._by_client[client]:
            del self._by_client[client]
