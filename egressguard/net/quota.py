"""A resource that all clients draw on, shared out so that none of them can take all of it."""

from typing import Final

# A client may hold this many times what is still free. Alone, that is three quarters of the total; the next
# client can have three quarters of the rest, and so on.
_TIMES_FREE: Final = 3


class Quota:
    def __init__(self, total: int) -> None:
        self.free = total
        # By client. One that holds nothing is not listed.
        self.held: dict[str, int] = {}

    def share(self, client: str) -> "Share":
        return Share(self, client)


class Share:
    __slots__ = ("_quota", "client")

    def __init__(self, quota: Quota, client: str) -> None:
        self._quota = quota
        self.client = client

    @property
    def held(self) -> int:
        return self._quota.held.get(self.client, 0)

    def has_room(self, amount: int) -> bool:
        return self.held + amount <= _TIMES_FREE * (self._quota.free - amount)

    def take(self, amount: int) -> bool:
        """All of it, or nothing."""
        if fits := self.has_room(amount):
            self.add(amount)
        return fits

    def add(self, amount: int) -> None:
        """Count what is held already, whether or not it fits. A negative amount is given back."""
        if amount:
            self._quota.free -= amount
            if held := self._quota.held.pop(self.client, 0) + amount:
                self._quota.held[self.client] = held
