"""A held request as text, for the person who is asked about it."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from egressguard.core.features import HeldRequest
from egressguard.core.policy.hosts import authority
from egressguard.core.policy.operations import Operation, OperationRule
from egressguard.core.policy.request import Request
from egressguard.core.policy.text import printable
from egressguard.core.wire.attempt import invalid
from egressguard.core.wire.messages import Headers, RequestHead, folded
from egressguard.decrypt.checkpoints import with_checkpoints
from egressguard.decrypt.codings import BadCoding, Charge, decoder_for
from egressguard.decrypt.operations.git import packet_lines

# Of a body, this much is decoded. A push's pack may stream on after that, since its refs say what it does.
MOST_READ = 1024 * 1024
_MOST_SHOWN = 32 * 1024
_MOST_OPERATIONS = 100
# A question may be passed on to a chat or a phone.
_MASKED = (b"authorization", b"cookie", b"x-api-key")


def shown(
    request: Request,
    head: RequestHead,
    trailers: Headers,
    operations: Sequence[Operation],
    checks: Sequence[OperationRule],
    body: bytes,
    charge: Charge,
    *,
    is_git: bool,
) -> HeldRequest:
    """`head` is as the origin will get it. Raises Refusal if the body cannot be decoded."""
    content = _decoded(head, body, charge) if body else b""
    cut = len(content) > MOST_READ
    if is_git:
        lines, reached_pack = packet_lines(content)
        content, cut = b"\n".join(lines), not reached_pack and (cut or len(body) > MOST_READ)
    elif head.media_type.endswith(b"json"):
        # Padding must not push a value out of sight. This changes only the space between values.
        with suppress(msgspec.DecodeError, RecursionError):
            content = msgspec.json.format(content, indent=0)
    # Those that need the answer come first, so that a long list of allowed ones cannot hide them.
    ranked = [(any(check.permits(each) for check in checks), each) for each in with_checkpoints(operations)]
    listed = [each for _, each in sorted(ranked, key=lambda pair: pair[0])[:_MOST_OPERATIONS]]
    scheme, usual_port = ("https", 443) if request.secure else ("http", 80)
    site = authority(request.host, None if request.port == usual_port else request.port)
    return HeldRequest(
        method=printable(head.method),
        url=f"{scheme}://{site}{_text(head.target)}",
        headers=[
            _text(b"%b: %b" % (name, b"***" if folded(name) in _MASKED else value))
            for name, value in (*head.headers, *trailers)
        ],
        operations=[printable(f"{each.action} {each.name}".strip()) for each in listed],
        body="\n".join(map(_text, content[:_MOST_SHOWN].split(b"\n"))),
        truncated=cut or len(content) > _MOST_SHOWN or len(operations) > _MOST_OPERATIONS,
    )


def _decoded(head: RequestHead, body: bytes, charge: Charge) -> bytes:
    """Stops once it has more than MOST_READ bytes."""
    content, coding = bytearray(), ",".join(head.codings)
    try:
        # Brotli has no signature, so one body could make sense both decoded and as it is.
        if coding == "br":
            raise BadCoding("a body in Brotli is not shown: send it plain, or in gzip or zstd")
        for piece in decoder_for(coding, charge).feed(body):
            content += piece
            if len(content) > MOST_READ:
                break
    except BadCoding as error:
        raise invalid(str(error)) from None
    return bytes(content)


def _text(data: bytes) -> str:
    return printable(data.decode(errors="backslashreplace"))
