"""Verifying signed tokens.

Only the keys in a client's `signed_by` are tried, each with its own algorithm. A token's `jku`, `jwk` and
`x5u` are never read. Nothing in a token is believed, or repeated, until its signature has passed.

PyJWT is slow to load, so it is imported only where it is used. tests/sandbox/test_run_start.py holds this.
"""

import math
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import msgspec

from egressguard.core.policy.identity import Identity, Source, comes_from, identify, whole_client
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.signers import TokenHosts, Verified
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Refusal, TokenRefused
from egressguard.policy_file.clients import read_sandbox_pattern
from egressguard.tokens.key_files import Key
from egressguard.tokens.keyring import Keyring

if TYPE_CHECKING:
    from jwt.types import Options

# A token's `aud` is this and the client's name.
AUDIENCE = "egressguard:"
# Room for about 200 hosts. Anyone can make the guard parse a token, at a cost that grows with its length.
LONGEST_TOKEN = 8192
# Checking a signature costs about as much as a new tunnel, so verified tokens are remembered.
_MOST_REMEMBERED_BYTES = 4 * 1024 * 1024
# How far the signer's clock may be ahead of ours, for `nbf`. `exp` gets no such allowance.
_CLOCK_SKEW = 60
# `exp` is judged at each use, and `iat` restricts nothing.
_CHECKS: "Options" = {"require": ["exp", "sub", "aud"], "verify_exp": False, "verify_iat": False}


class Identities:
    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring
        self._verified: OrderedDict[bytes, tuple[Identity, Key]] = OrderedDict()
        self._remembered_bytes = 0

    def of(self, policy: Policy, source: Source, token: bytes | None) -> Identity:
        """The caller's identity, by the policy and the keys in force now. Raises Refusal."""
        if not (token and token in self._verified and policy.callers.key_files):
            client = identify(policy, source, token)
            if not isinstance(client, Reason):
                return whole_client(client)
            if not (token and policy.callers.key_files):
                raise Refusal(client)
        identity, key = self._verified.get(token) or self._verify(policy, token)
        declared = policy.clients.get(identity.client)
        signer = declared and declared.signer
        if not (declared and signer and key in self.keyring.keys(signer.key_file)):
            # The key file has changed since the token was verified. Its key may still be in the new file.
            self._forget(token)
            return self.of(policy, source, token)
        sandbox = identity.sandbox or ""
        if time.time() >= identity.expires:
            raise TokenRefused("the token has expired", identity)
        if sandbox in signer.revoked:
            raise TokenRefused("the token is revoked", identity)
        if signer.subjects is not None and sandbox not in signer.subjects:
            raise TokenRefused("the token's sandbox is not among the client's subjects", identity)
        if not comes_from(declared, source):
            raise TokenRefused("the token does not count from this source")
        return identity

    def forget_expired(self) -> None:
        now = time.time()
        for token in [token for token, (identity, _) in self._verified.items() if identity.expires <= now]:
            self._forget(token)

    def _forget(self, token: bytes) -> None:
        del self._verified[token]
        self._remembered_bytes -= len(token)

    def _verify(self, policy: Policy, token: bytes) -> tuple[Identity, Key]:
        import jwt

        if len(token) > LONGEST_TOKEN:
            raise TokenRefused(f"the token is longer than {LONGEST_TOKEN} bytes")
        name, key_id = _claimed_client(token)
        client = policy.clients.get(name)
        for key in self.keyring.keys(client.signer.key_file) if client and client.signer else ():
            if key.id and key_id and key.id != key_id:
                continue
            try:
                claims = jwt.decode(
                    token,
                    key.material,
                    [key.algorithm],
                    _CHECKS,
                    audience=AUDIENCE + name,
                    leeway=_CLOCK_SKEW,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
            except (jwt.PyJWTError, TypeError, OverflowError) as error:
                raise TokenRefused(f"the token cannot be used: {str(error)[:100]}") from None
            verified = _read_identity(name, claims), key
            while self._verified and self._remembered_bytes + len(token) > _MOST_REMEMBERED_BYTES:
                self._forget(next(iter(self._verified)))
            self._verified[token] = verified
            self._remembered_bytes += len(token)
            return verified
        # Both cases get one answer, so that a caller cannot find out which clients there are.
        raise TokenRefused("no key of the token's client has signed it, or there is no such client")


def _claimed_client(token: bytes) -> tuple[str, object]:
    """The client and the key id that a token claims, unverified. They only choose among our own keys."""
    import jwt

    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        raise Refusal(Reason.CLIENT_NOT_ALLOWED) from None
    audience = unverified["payload"].get("aud")
    audiences = audience if isinstance(audience, list) else [audience]
    ours = {each for each in audiences if isinstance(each, str) and each.startswith(AUDIENCE)}
    if len(ours) != 1:
        raise TokenRefused(f"the token's aud must name one client, as {AUDIENCE}CLIENT")
    return ours.pop().removeprefix(AUDIENCE), unverified["header"].get("kid")


def read_sandbox(text: str) -> str:
    if "*" in text:
        raise BadValue(f"{quoted(text)} has a star", "A token is for one sandbox: give its whole name")
    return read_sandbox_pattern(text)


def _read_verified(claim: object) -> Verified | None:
    if claim is None:
        return None
    try:
        return msgspec.convert(claim, Verified)
    except msgspec.ValidationError:
        raise TokenRefused("the token's verify is not a result of `run --verify`") from None


def _read_identity(client: str, claims: dict[str, Any]) -> Identity:
    expires, hosts = claims["exp"], claims.get("allow", [])
    if type(expires) not in (int, float) or not -math.inf < expires < 2**63:
        raise TokenRefused("the token's exp is not a time")
    if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts)):
        raise TokenRefused("the token's allow is not a list of hosts")
    try:
        sandbox = read_sandbox(claims["sub"])
        account, granted = f"{client}/{sandbox}", TokenHosts(hosts) if hosts else None
        probes, verified = claims.get("probe") is True, _read_verified(claims.get("verify"))
        return Identity(client, account, sandbox, expires, granted, probes, verified)
    except BadValue as error:
        raise TokenRefused(f"the token cannot be used: {error.message}") from None
