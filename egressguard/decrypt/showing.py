"""A held request as text, for the person who is asked about it."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from egressguard.core.features import HeldRequest
from egressguard.core.policy.hosts import authority
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.request import Request
from egressguard.core.policy.text import printable
from egressguard.core.policy.verdict import Verdict
from egressguard.core.wire.attempt import invalid
from egressguard.core.wire.messages import Headers, RequestHead, folded
from egressguard.decrypt.codings import BadCoding, Charge, decoder_for
from egressguard.decrypt.operations.git import packet_lines

# Of a body, this much is decoded. A push's pack may stream on after that, since its refs say what it does.
MOST_READ = 1024 * 1024
_MOST_SHOWN = 32 * 1024
MOST_LISTED = 100
# A question may be passed on to a chat or a phone.
_MASKED = (b"authorization", b"cookie", b"x-api-key")


def shown(
    request: Request,
    head: RequestHead,
    trailers: Headers,
    body: bytes,
    operations: Sequence[Operation],
    refusal: Verdict,
    charge: Charge,
) -> HeldRequest:
    """`head` is as the origin will get it. Raises Refusal if what the request does cannot be shown."""
    # The body is then in a format that the guard has read, and holds the operations' arguments.
    was_read = bool(operations) and not request.package
    content = _decoded(head, body, charge, was_read) if body else b""
    cut = len(content) > MOST_READ
    if was_read and operations[0].action in (Action.PUSH, Action.DELETE):
        lines, reached_pack = packet_lines(content)
        content, cut = b"\n".join(lines), not reached_pack and (cut or len(body) > MOST_READ)
    elif head.media_type.endswith(b"json"):
        # Padding must not push a value out of sight. This changes only the space between values.
        with suppress(msgspec.DecodeError, RecursionError):
            content = msgspec.json.format(content, indent=0)
    cut = cut or len(content) > _MOST_SHOWN
    if was_read and (cut or len(operations) > MOST_LISTED):
        most = f"{MOST_LISTED} refs, mutations or tools, in {_MOST_SHOWN:,} bytes"
        raise invalid(f"it needs a person's yes, and a question shows at most {most}", 413)
    scheme, usual_port = ("https", 443) if request.secure else ("http", 80)
    site = authority(request.host, None if request.port == usual_port else request.port)
    return HeldRequest(
        method=printable(head.method),
        # Some characters outside ASCII look like spaces, and could make a URL pass for two lines.
        url=f"{scheme}://{site}{printable(head.target.decode('ascii', 'backslashreplace'))}",
        headers=[
            _text(b"%b: %b" % (name, b"***" if folded(name) in _MASKED else value))
            for name, value in (*head.headers, *trailers)
        ],
        operations=list(map(printable, _listed(request, operations, refusal))),
        body="\n".join(map(_text, content[:_MOST_SHOWN].split(b"\n"))),
        truncated=cut,
    )


def _listed(request: Request, operations: Sequence[Operation], refusal: Verdict) -> list[str]:
    """Those that need the answer come first."""
    if request.package and refusal.detail:
        # A download looks harmless unless the question says that the release is too young.
        return [refusal.detail]
    ranked = sorted(operations, key=lambda each: any(check.permits(each) for check in refusal.read_for))
    return [f"{each.action} {each.name}".strip() for each in ranked]


def _decoded(head: RequestHead, body: bytes, charge: Charge, was_read: bool) -> bytes:
    """Stops once it has more than MOST_READ bytes."""
    coding = b",".join(value for name, value in head.headers if folded(name) == b"content-encoding")
    # Many origins ignore the header. They would read a form from what gzip skips as a comment.
    if not was_read and coding.lower() not in (b"", b"identity"):
        raise invalid("it needs a person's yes, and a compressed body is not shown: send it plain")
    content = bytearray()
    try:
        for piece in decoder_for(coding.decode("latin-1"), charge).feed(body):
            content += piece
            if len(content) > MOST_READ:
                break
    except BadCoding as error:
        raise invalid(str(error)) from None
    return bytes(content)


def _text(data: bytes) -> str:
    return printable(data.decode(errors="backslashreplace"))
