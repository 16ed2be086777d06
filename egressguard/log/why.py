"""`http://egressguard.internal/why`: a sandbox's own recent refusals, for clients that hide the reason."""

import json

from egressguard.core.gate import Gate
from egressguard.core.policy.decision import Verdict
from egressguard.core.policy.hosts import WHY_HOST
from egressguard.core.policy.reasons import Decision
from egressguard.core.policy.text import printable
from egressguard.core.proxy.channel import Body
from egressguard.core.proxy.context import Context
from egressguard.core.wire.attempt import Attempt
from egressguard.core.wire.messages import ResponseHead


def asks_why(gate: Gate, attempt: Attempt) -> bool:
    request = attempt.request
    return (
        request is not None
        and request.host == WHY_HOST
        and (request.port, request.method, request.path) == (80, "GET", "/why")
        and not (attempt.deferred_refusal or gate.settings.no_why)
    )


async def answer_why(context: Context, attempt: Attempt) -> tuple[ResponseHead, Body]:
    """It is recorded like any request, but nothing is dialled for it. Raises Refusal."""
    gate = context.gate
    client = gate.identify(attempt).client
    caller = (client, attempt.caller.source, attempt.sandbox)
    refusals = (
        await context.all_refusals(caller) if context.all_refusals else gate.recorder.recent_refusals(*caller)
    )
    gate.record(attempt, client, Verdict(Decision.ALLOW, None))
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
