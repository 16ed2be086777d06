"""Noticing that a client has left, while nobody reads from its socket."""

import select
from collections.abc import Iterable

from egressguard.core.wire.attempt import Attempt

# Linux reports a peer's close even while its bytes lie unread. Elsewhere poll reports only a hang-up.
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)


def departed(attempts: Iterable[Attempt]) -> set[int]:
    """The sockets whose clients have closed, or have at least stopped sending."""
    sockets = select.poll()
    for attempt in attempts:
        if attempt.caller.fd is not None:
            sockets.register(attempt.caller.fd, _PEER_CLOSED)
    return {fd for fd, _ in sockets.poll(0)}
