"""A TLS 1.3 server may ask for a second ClientHello, and some choose the site by the name in that one."""

import hashlib
from collections.abc import Callable
from typing import Final

from egressguard.core.policy.reasons import Reason
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.client_hello import HANDSHAKE, HelloReader

# In place of a ServerHello's random bytes (RFC 8446, 4.1.3).
RETRY_RANDOM: Final = hashlib.sha256(b"HelloRetryRequest").digest()
_RANDOM_START, _RANDOM_END = 11, 43
# Records that a server may pass over between the hellos: change_cipher_spec, alert, early data, heartbeat.
_SKIPPED: Final = (20, 21, 23, 24)


class HelloRetryCheck:
    """Follows a tunnel until the origin accepts the first hello, or a second one has been checked."""

    __slots__ = ("_answer", "_check_names", "_held", "_limit", "_not_tls", "_second", "_to_skip", "over")

    def __init__(self, check_names: Callable[[list[bytes]], None], limit: int) -> None:
        self._check_names = check_names
        self._limit = limit
        self._answer = b""
        self._held = b""
        self._to_skip = 0
        self._second: HelloReader | None = None
        # The client sent something that is no TLS record, so a hello after it would not be found.
        self._not_tls = False
        self.over = False

    @property
    def holding(self) -> bool:
        """The client has begun a record that must be whole before it can pass."""
        return bool(self._held)

    def from_origin(self, data: bytes) -> None:
        """Raises Refusal."""
        self._answer += data[: _RANDOM_END - len(self._answer)]
        if len(self._answer) == _RANDOM_END:
            if self._answer[_RANDOM_START:] != RETRY_RANDOM:
                self.over = not self._held
            elif self._not_tls:
                raise _refusal()

    def from_client(self, data: bytes) -> bytes:
        """The bytes that may go upstream now. Raises Refusal."""
        answered = len(self._answer) == _RANDOM_END
        retrying = self._answer[_RANDOM_START:] == RETRY_RANDOM
        data = self._held + data
        self._held = b""
        if answered and not retrying:
            self.over = True
        if self.over or self._not_tls:
            return data
        passed = self._to_skip
        while passed + 5 <= len(data) and data[passed] in _SKIPPED:
            passed += 5 + int.from_bytes(data[passed + 3 : passed + 5])
        self._to_skip = max(0, passed - len(data))
        rest = data[passed:]
        if rest and rest[0] == HANDSHAKE:
            self._second = self._second or HelloReader(self._limit)
            if (names := self._second.read(rest)) is not None:
                self._check_names(names)
                self.over = True
                return data
        elif rest and rest[0] not in _SKIPPED:
            if retrying:
                raise _refusal()
            self._not_tls = True
            return data
        self._held = rest
        return data[:passed]


def _refusal() -> Refusal:
    return Refusal(Reason.PROTOCOL_NOT_ALLOWED, "what follows the ClientHello is not TLS")
