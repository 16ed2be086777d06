"""Refreshing the sign-in that serves every project, so that one project cannot spoil it for the others.

A server may take any field or header as a wish about the new tokens: a narrower scope, another audience, a
key to bind them to, or an answer in a format that we cannot read. So only what a refresh needs goes out.
"""

from egressguard.core.wire.attempt import invalid
from egressguard.core.wire.messages import RequestHead
from egressguard.decrypt.logins.store import REFRESH, SignIn
from egressguard.decrypt.logins.tokens import JSON, Document

# These say which client the tokens are for, and where it may use them.
_TERMS = ("client_id", "resource", "audience")
# These authenticate the client. With a wrong value, the server refuses the refresh and changes nothing.
_PROOFS = ("client_id", "client_secret", "client_assertion", "client_assertion_type")
_HEADERS = (b"host", b"user-agent", b"authorization", b"connection")


def terms_of(request: Document) -> dict[str, str]:
    """What a sign-in asked for, and each of its refreshes must ask for again."""
    return {name: value for name in _TERMS if isinstance(value := request.get(name), str)}


def narrowed_refresh(head: RequestHead, request: Document, sign_in: SignIn) -> Document:
    """Changes `head`. Without a `scope`, a refresh keeps the one that was granted. Raises Refusal."""
    if head.version == "2":
        # The exchange would end when its client left, and the rotated token would be lost.
        raise invalid("the sign-in that serves every project is refreshed only in HTTP/1")
    accepts = [(b"Accept", JSON)] if any(each.startswith(JSON) for each in head.tokens(b"accept")) else []
    head.set_headers([*(each for each in head.headers if each[0].lower() in _HEADERS), *accepts])
    proofs = {name: value for name in _PROOFS if isinstance(value := request.get(name), str)}
    return Document(list({"grant_type": REFRESH, **proofs, **sign_in.terms}.items()), request.is_json)
