"""`http://egressguard.internal/why`: a sandbox's own recent refusals, for clients that hide the reason."""

import json

from egressguard.gate.gate import Gate
from egressguard.gate.passage import Passage
from egressguard.policy.decision import Verdict
from egressguard.policy.reasons import Decision
from egressguard.policy.text import printable

WHY_HOST = "egressguard.internal"


def asks_why(gate: Gate, passage: Passage) -> bool:
    request = passage.request
    return (
        gate.settings.why
        and request is not None
        and request.host == WHY_HOST
        and (request.port, request.method, request.path) == (80, "GET", "/why")
        and not passage.objection
    )


def answer_why(gate: Gate, passage: Passage) -> bytes:
    """Raises Objection."""
    refusals = gate.recorder.recent_refusals(gate.judge.client(passage), passage.caller.source)
    gate.note(passage, Verdict(Decision.ALLOW, None))
    if passage.wants_json:
        kind, text = b"application/json", json.dumps({"refusals": refusals})
    else:
        lines = [
            f"{each['time']} {each['decision']} {each['reason']} {each['method'] or '-'} "
            + (f"{each['host']}:{each['port']}{each['path'] or ''}" if each["host"] else "-")
            + (f" ({each['detail']})" if each["detail"] else "")
            for each in refusals
        ]
        kind, text = b"text/plain; charset=utf-8", "\n".join(map(printable, lines)) or "No recent refusals."
    body = text.encode() + b"\n"
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n" % (kind, len(body))
    return head + b"Cache-Control: no-store\r\nConnection: close\r\n\r\n" + body
