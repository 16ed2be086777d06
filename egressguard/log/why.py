"""`http://egressguard.internal/why`: a sandbox's own recent refusals, for clients that hide the reason."""

import json
from collections.abc import Awaitable, Callable

from egressguard.core.policy.text import printable
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Attempt
from egressguard.core.wire.messages import ResponseHead
from egressguard.log.record import Record
from egressguard.log.recorder import Recorder, RefusalKey


class Why:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Set in a worker, whose supervisor has the refusals of all the workers.
        self.all_refusals: Callable[[RefusalKey], Awaitable[list[Record]]] | None = None

    async def answer(self, attempt: Attempt, client: str) -> tuple[ResponseHead, Body]:
        key = (client, attempt.caller.source, attempt.sandbox)
        if self.all_refusals:
            return _response(attempt, await self.all_refusals(key))
        return _response(attempt, self._recorder.recent_refusals(*key))


def _response(attempt: Attempt, refusals: list[Record]) -> tuple[ResponseHead, Body]:
    if attempt.wants_json:
        kind, text = b"application/json", json.dumps({"refusals": refusals})
    else:
        lines = [
            f"{each['time']} {each['decision']} {each['reason']} {each['method'] or '-'} "
            + (f"{each['host']}:{each['port']}{each['path'] or ''}" if each["host"] else "-")
            + (f" ({each['detail']})" if each["detail"] else "")
            for each in refusals
        ]
        kind, text = b"text/plain; charset=utf-8", "\n".join(map(printable, lines)) or "No recent refusals."
    headers = [(b"Content-Type", kind), (b"Cache-Control", b"no-store")]
    return ResponseHead("1.1", headers, 200, b"OK"), Body(text.encode() + b"\n")
