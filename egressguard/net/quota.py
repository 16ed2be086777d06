"""A resource that all clients draw on, shared out so that none of them can take all of it."""

from weakref import WeakValueDictionary

# A client may hold this many times what is still free. Alone, that is three quarters of the total; the next
# client can have three quarters of the rest, and so on.
_TIMES_FREE = 3


class Quota:
    def __init__(self, total: int) -> None:
        self.free = total
        self._shares: WeakValueDictionary[str, Share] = WeakValueDictionary()

    def share(self, client: str) -> "Share":
        """Whoever takes from a share must keep it until all is given back."""
        return self._shares.get(client) or self._shares.setdefault(client, Share(self))


class Share:
    __slots__ = ("__weakref__", "_quota", "held")

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self.held = 0

    def has_room(self, amount: int) -> bool:
        return self.held + amount <= _TIMES_FREE * (self._quota.free - amount)

    def take(self, amount: int) -> bool:
        """All of it, or nothing."""
        if fits := self.has_room(amount):
            self.add(amount)
        return fits

    def add(self, amount: int) -> None:
        """Count what is held already, whether or not it fits. A negative amount is given back."""
        self.held += amount
        self._quota.free -= amount
