"""A login's part in one exchange: real tokens go into the request, and stand-ins into a token answer."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from egressguard.config.places import command_line
from egressguard.core.grant import Grant
from egressguard.core.policy.logins import Login, Url
from egressguard.core.policy.paths import LoosePath, PathSet, read_path_pattern
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.request import ECHOING_METHODS, PATH_OVERRIDES, Request
from egressguard.core.policy.text import printable
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.attempt import Refusal, invalid
from egressguard.core.wire.messages import RequestHead, ResponseHead, folded
from egressguard.core.wire.refusals import costly_response, lasting
from egressguard.decrypt.bodies import whole_body
from egressguard.decrypt.codings import BadCoding, Decoder, decoder_for_all
from egressguard.decrypt.logins import shared, tokens
from egressguard.decrypt.logins.store import ACCESS, MOST_SIGN_INS, REFRESH, SignIn, SignIns, UnreadableSignIn
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.resources import Resources

logger = logging.getLogger(__name__)

# Of a token request or answer, which is held whole.
_LONGEST_MESSAGE = 128 * 1024
_LOCK_RETRY_SECONDS = 0.02
_REVOKED_FIELDS = ("token", ACCESS, REFRESH)

# Reads all of a request's body, which may be at most so long. Raises Refusal.
type ReadBody = Callable[[int], Awaitable[bytes]]


def logins_at(logins: Sequence[Login], request: Request) -> list[Login]:
    """A token host counts on every port, since its token path must not be reached in some other way."""
    service = request.host, request.port
    return [each for each in logins if service in each.services or each.token_url.host == request.host]


class LoginExchange:
    """`logins` are those at the request's host. The methods raise Refusal."""

    def __init__(self, resources: Resources, logins: Sequence[Login], grant: Grant, verified: bool) -> None:
        self._resources = resources
        self._logins = logins
        self._account = grant.account
        self._request = grant.request
        # An echo of the request would hold the token.
        echoes = grant.request.method.upper() in ECHOING_METHODS
        self._may_send = verified and grant.request.secure and not echoes
        self._owners = resources.logins.owners_for(grant.identity)
        self._lock: int | None = None
        self._signs_out = False
        # The sign-in that takes the answer's tokens, and the one that the request revokes.
        self._renewed: SignIn | None = None
        self._revoked: SignIn | None = None
        # The real tokens that the response must not show.
        self.secrets: set[bytes] = set()
        # Whether an answer is awaited that may hold the only copy of a stored sign-in's next tokens.
        self.is_refresh = False

    async def outgoing(self, head: RequestHead, body: Body, read_body: ReadBody) -> Body:
        """Changes `head`, and returns the body to send."""
        login = next((each for each in self._logins if self._is_for(each.token_url)), None)
        revoking = [each for each in self._logins if self._is_for(each.revoke_url)]
        self._signs_out = not login and any(self._could_be_for(each.revoke_url) for each in self._logins)
        with _storing():
            if login or revoking:
                # A part of an answer could hold a part of a token, which would not be recognised.
                head.drop(b"range")
                data = await read_body(_LONGEST_MESSAGE)
                if login:
                    body = await self._ask_for_tokens(login, head, data)
                else:
                    body = await self._revoke(revoking, head, data)
            elif any(self._could_be_for(each.token_url) for each in self._logins):
                advice = lasting("Ask for tokens at exactly the login's `token_url`.")
                raise Refusal(Reason.PATH_NOT_ALLOWED, "it may be a login's token_url", advice=advice)
            self._authorize(head)
            urls = {str(each.token_url) for each in self._logins}
            for owner in self._owners:
                for sign_in in self._of(owner):
                    self.secrets |= tokens.secrets_of(sign_in) if sign_in.token_url in urls else set()
        return body

    def _is_for(self, url: Url | None) -> bool:
        request = self._request
        # Such a header could take the request, and the token in its body, to another path.
        rerouted = request.header_names & PATH_OVERRIDES
        return self._may_send and not rerouted and url == (request.host, request.port, request.path)

    def _could_be_for(self, url: Url | None) -> bool:
        request = self._request
        if not url or url.host != request.host:
            return False
        # Rails and others also answer at the path with a suffix such as .json.
        paths = PathSet(map(read_path_pattern, (url.path, f"{url.path}.*")))
        return bool(request.header_names & PATH_OVERRIDES) or LoosePath(request.path or "").might_match(paths)

    def _of(self, owner: str) -> SignIns:
        return self._resources.logins.of(owner)

    def _login_command(self, *arguments: str) -> str:
        return printable(command_line("login", *arguments, state=self._resources.logins.state))

    def _find(self, logins: Sequence[Login], sign_in_id: str) -> SignIn | None:
        """None for a stand-in of another caller or login. It then goes out as it is, and is worthless."""
        for owner in self._owners:
            sign_in = self._of(owner).find(sign_in_id)
            if sign_in and any(sign_in.token_url == str(each.token_url) for each in logins):
                if self._signs_out and owner != self._owners[0]:
                    # Otherwise one jail could sign out all projects, as `codex login` tries to.
                    command = self._login_command("--remove", sign_in.short_id)
                    advice = lasting(f"To end it, run `{command}` outside the jail.")
                    detail = "this sign-in serves every project"
                    raise Refusal(Reason.OPERATION_NOT_ALLOWED, detail, advice=advice)
                self.secrets |= tokens.secrets_of(sign_in)
                return sign_in
        return None

    async def _find_and_lock(self, logins: Sequence[Login], sign_in_id: str) -> SignIn | None:
        """It is read again under the lock, since whoever held that may have rotated its tokens."""
        if not (sign_in := self._find(logins, sign_in_id)):
            return None
        self._lock = await self._wait_for_lock(self._of(sign_in.owner))
        return self._find(logins, sign_in_id)

    async def _wait_for_lock(self, sign_ins: SignIns) -> int:
        # A thread that waited for the lock could not be ended when its request is.
        while not self._resources.logins.stopping:
            with suppress(BlockingIOError):
                return sign_ins.lock(wait=False)
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        raise Refusal(Reason.INTERNAL_ERROR, "the guard is stopping", advice="Try again.")

    def _authorize(self, head: RequestHead) -> None:
        logins = [each for each in self._logins if (self._request.host, self._request.port) in each.hosts]

        def access_token(sign_in_id: str) -> str | None:
            sign_in = self._find(logins, sign_in_id)
            return sign_in.tokens.get(ACCESS) if sign_in else None

        given = head.fields.get(b"authorization", [])
        if not (self._may_send and len(given) == 1):
            return
        if value := tokens.with_real_token(given[0].decode("latin-1"), access_token):
            head.drop(b"authorization")
            head.secret_headers.append((b"Authorization", value.encode()))

    async def _ask_for_tokens(self, login: Login, head: RequestHead, data: bytes) -> Body:
        request = _read_request(head, data)
        stand_in = tokens.stand_in_fields(request, (REFRESH,)).get(REFRESH)
        if stand_in and stand_in[2] == REFRESH:
            if head.method != "POST" or b"?" in head.target or not tokens.is_plain_refresh(request):
                raise invalid("it has a stand-in for a refresh token, and is not a plain refresh")
            sign_in = await self._find_and_lock([login], stand_in[1])
            if sign_in and REFRESH in sign_in.tokens:
                return self._refresh(sign_in, head, request)
        self.close()
        own = self._of(self._owners[0])
        self._lock = await self._wait_for_lock(own)
        if not own.has_room():
            command = self._login_command("--list")
            advice = lasting(f"Ask your operator to run `{command}`, and to pass some IDs to --remove.")
            detail = f"this caller has {MOST_SIGN_INS} sign-ins already"
            raise Refusal(Reason.OPERATION_NOT_ALLOWED, detail, advice=advice)
        terms = shared.terms_of(request)
        self._renewed = SignIn(self._owners[0], login.name, str(login.token_url), terms=terms)
        return whole_body(head, data)

    def _refresh(self, sign_in: SignIn, head: RequestHead, request: tokens.Document) -> Body:
        if sign_in.owner != self._owners[0]:
            request = shared.narrowed_refresh(head, request, sign_in)
        self._of(sign_in.owner).reserve()
        self._renewed, self.is_refresh = sign_in, True
        self._resources.logins.refreshes += 1
        return _with_tokens(head, request, {REFRESH: sign_in.tokens[REFRESH]})

    async def _revoke(self, logins: Sequence[Login], head: RequestHead, data: bytes) -> Body:
        request = _read_request(head, data)
        stand_ins = tokens.stand_in_fields(request, _REVOKED_FIELDS)
        ids = {stand_in[1] for stand_in in stand_ins.values()}
        if len(ids) == 1 and (sign_in := await self._find_and_lock(logins, ids.pop())):
            kinds = {name: each[2] for name, each in stand_ins.items() if each[2] in sign_in.tokens}
            # A refresh token can outlive its access token, and the client may go on to revoke it.
            if REFRESH in kinds.values() or REFRESH not in sign_in.tokens:
                self._revoked = sign_in
            return _with_tokens(head, request, {name: sign_in.tokens[kind] for name, kind in kinds.items()})
        return whole_body(head, data)

    async def response(self, head: ResponseHead, body: Body) -> Body:
        """Changes `head`, and returns the body to pass on. Both must still be masked."""
        if head.status < 200 and head.status != 101:
            return body
        with _storing():
            if self._renewed:
                body = Body(await self._take_tokens(self._renewed, head, body))
                head.drop(b"content-encoding")
                # A session's cookie would be as good as a token.
                head.drop(b"set-cookie")
            elif self._revoked and 200 <= head.status < 300:
                self._of(self._revoked.owner).remove(self._revoked)
        self.close()
        return body

    async def _take_tokens(self, sign_in: SignIn, head: ResponseHead, body: Body) -> bytes:
        try:
            data = await self._read_answer(head, body)
            # Servers mislabel their answers, so the content decides.
            answer = tokens.read_document(data, is_json=b"{" in data[:16])
            found = tokens.tokens_in(answer, head.status)
        except (Unreadable, BadCoding) as error:
            detail = f"its token answer, with status {head.status}, cannot be read: {error}"
            advice = "The guard passes on no answer that may hold a real token. Try again, or sign in again."
            # An error keeps its status, which tells the client whether to sign in again.
            status = head.status if head.status >= 400 else None
            raise Refusal(Reason.CONNECT_FAILURE, detail, status, advice) from None
        self.secrets |= set(tokens.secrets_in(answer)) - {token.encode() for token in found.values()}
        if not found:
            return data
        sign_in.renew(found, tokens.lifetime_in(answer))
        self.secrets |= tokens.secrets_of(sign_in)
        self._of(sign_in.owner).save(sign_in)
        return answer.written_with({kind: tokens.stand_in_for(sign_in, kind) for kind in found})

    async def _read_answer(self, head: ResponseHead, body: Body) -> bytes:
        data = b""
        while len(data) <= _LONGEST_MESSAGE and (piece := await body.read()):
            data += piece
        work = self._resources.work_for(self._account, costly_response)
        try:
            return await work.run(partial(_decoded, head.codings, data))
        finally:
            work.close()

    def close(self) -> None:
        if self.is_refresh:
            self.is_refresh = False
            self._resources.logins.refreshes -= 1
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _decoded(codings: Sequence[str], data: bytes) -> bytes:
    decoder = decoder_for_all(codings, lambda _: None) if codings else Decoder()
    decoded = b""
    for piece in decoder.feed(data):
        decoded += piece
        if max(len(data), len(decoded)) > _LONGEST_MESSAGE:
            raise Unreadable("it is too long")
    return decoded


def _read_request(head: RequestHead, data: bytes) -> tokens.Document:
    """A request that cannot be read has no fields, so no token is put into it."""
    if not head.codings and head.media_type in (tokens.JSON, tokens.FORM):
        with suppress(Unreadable):
            return tokens.read_document(data, is_json=head.media_type == tokens.JSON)
    return tokens.Document([], is_json=False)


def _with_tokens(head: RequestHead, request: tokens.Document, values: dict[str, str]) -> Body:
    """The server must read the body as we did, which a second type or a charset could prevent."""
    others = [each for each in head.headers if folded(each[0]) != b"content-type"]
    head.set_headers([*others, (b"Content-Type", tokens.JSON if request.is_json else tokens.FORM)])
    return whole_body(head, request.written_with(values))


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except (OSError, UnreadableSignIn) as error:
        logger.error("a sign-in cannot be read or stored: %s", error)
        raise Refusal(Reason.INTERNAL_ERROR, "a sign-in cannot be read or stored") from None
