"""A resource that all clients draw on, shared out so that no client and no sandbox can take all of it.

A client may hold three quarters of what the other clients leave free. In the same way, a sandbox may hold
three quarters of what its client's other sandboxes leave of the client's share.
"""


def share_of(available: int) -> int:
    return available * 3 // 4


def client_of(account: str) -> str:
    """An account is named CLIENT, or CLIENT/SANDBOX. A client's name holds no slash."""
    return account.partition("/")[0]


class Quota:
    def __init__(self, total: int) -> None:
        self.free = total
        # What each sandbox holds, and what each client holds with all its sandboxes. Zeros are not listed.
        self.held: dict[str, int] = {}

    def share(self, account: str) -> "Share":
        return Share(self, account)


class Share:
    __slots__ = ("_account", "_client", "_quota")

    def __init__(self, quota: Quota, account: str) -> None:
        self._quota = quota
        self._account = account
        self._client = client_of(account)

    @property
    def held(self) -> int:
        return self._quota.held.get(self._account, 0)

    def has_room(self, amount: int) -> bool:
        of_client = self._quota.held.get(self._client, 0)
        room = share_of(self._quota.free + of_client) - of_client
        if self._account != self._client:
            held = self.held
            room = min(room, max(1, share_of(room + held)) - held)
        return amount <= room

    def take(self, amount: int) -> bool:
        """Take the whole amount if it fits, and otherwise nothing. Returns whether it fitted."""
        if fits := self.has_room(amount):
            self.add(amount)
        return fits

    def add(self, amount: int) -> None:
        """Count what is held already, whether or not it fits. A negative amount is given back."""
        if amount:
            self._quota.free -= amount
            self._count(self._client, amount)
            if self._account != self._client:
                self._count(self._account, amount)

    def _count(self, name: str, amount: int) -> None:
        if held := self._quota.held.pop(name, 0) + amount:
            self._quota.held[name] = held
