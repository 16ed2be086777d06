"""AWS Signature Version 4, through botocore. Only a policy with `aws_sigv4` loads this module."""

import logging
import time
from urllib.parse import parse_qsl, quote, unquote_to_bytes

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials
from botocore.session import Session

from egressguard.core.policy.rules import AwsScope
from egressguard.core.policy.secrets import DEFAULT_TTL
from egressguard.core.wire.attempt import invalid
from egressguard.core.wire.messages import Headers, RequestHead
from egressguard.decrypt.secrets.reading import MissingSecret

# botocore logs the session token and a credential process's output, and mitmweb shows every log line.
logging.getLogger("botocore").addHandler(logging.NullHandler())
logging.getLogger("botocore").propagate = False

_PAYLOAD_HASH = b"x-amz-content-sha256"
# These take a path as it is written, and a body that is not signed.
_LIKE_S3 = frozenset({"s3", "s3express", "s3-outposts", "s3-object-lambda"})
# With all that start with x-amz. Others may be changed on the way, by the guard too.
_SIGNED = frozenset({b"host", b"content-type", b"content-md5", b"content-encoding"})


class AwsKeys:
    """The keys from botocore's usual sources."""

    def __init__(self) -> None:
        self._found: Credentials | None = None
        self._search_again_at = 0.0

    def read(self) -> bytes:
        """The key's ID, the secret key and the session token, a line each. Raises MissingSecret."""
        try:
            # botocore renews temporary keys by itself, and would never notice that a file has changed.
            if (
                not isinstance(self._found, RefreshableCredentials)
                and time.monotonic() > self._search_again_at
            ):
                self._found = Session().get_credentials()
                self._search_again_at = time.monotonic() + (DEFAULT_TTL if self._found else 0)
            keys = self._found.get_frozen_credentials() if self._found else None
        except Exception as error:
            # Its message may hold a program's output.
            raise MissingSecret(f"botocore cannot get the AWS keys ({type(error).__name__})") from None
        if not keys:
            raise MissingSecret("botocore finds no AWS keys")
        lines = [each.strip() for each in (keys.access_key, keys.secret_key, keys.token or "")]
        if not all(each.isascii() and each.isprintable() for each in lines):
            raise MissingSecret("an AWS key is not one line of ASCII text")
        return "\n".join(lines).encode()


KEYS = AwsKeys()


def payload_hash(scope: AwsScope, head: RequestHead) -> str | None:
    """What stands for the body in the signature, or None if the body must be hashed. Raises Refusal."""
    if not (given := head.fields.get(_PAYLOAD_HASH)):
        return "UNSIGNED-PAYLOAD" if scope.service in _LIKE_S3 else None
    if given[0].startswith(b"STREAMING-AWS4-"):
        refusal = invalid("each chunk of its body is signed, and the sandbox has no real key")
        refusal.advice = (
            "Retrying will not help. Turn off chunked signing in the client, as with "
            "chunkedEncodingEnabled(false) in Java or UseChunkEncoding = false in .NET."
        )
        raise refusal
    # The service compares it with the body, so the body need not be held.
    return given[0].decode("latin-1")


def signature_headers(scope: AwsScope, keys: bytes, head: RequestHead, payload: str) -> Headers:
    """The headers to add. Raises Refusal."""
    like_s3 = scope.service in _LIKE_S3
    try:
        request = _as_request(head, like_s3)
    except ValueError:
        raise invalid("its URL or a header is not UTF-8, so it cannot be signed") from None
    signer = S3SigV4Auth if like_s3 else SigV4Auth
    auth = signer(ReadOnlyCredentials(*keys.decode().split("\n")), scope.service, scope.region)
    # botocore would hash the body, which it is not given.
    auth.payload = lambda _: payload
    auth.add_auth(request)
    present = {*head.fields, *(name.lower() for name, _ in head.secret_headers)}
    headers = [(name.encode(), value.encode()) for name, value in request.headers.items()]
    return [(name, value) for name, value in headers if name.lower() not in present]


def _as_request(head: RequestHead, like_s3: bool) -> AWSRequest:
    path, _, query = (head.secret_target or head.target).decode().partition("?")
    if like_s3:
        path = quote(unquote_to_bytes(path), safe="/~")
    parameters = parse_qsl(query, keep_blank_values=True, errors="strict")
    # The Host header is signed, and not this name.
    request = AWSRequest(head.method, f"https://host{path}", params=parameters)
    for name, value in (*head.headers, *head.secret_headers):
        if name.lower() in _SIGNED or name.lower().startswith(b"x-amz"):
            # A name that is set twice is kept twice.
            request.headers[name.decode()] = value.decode()
    return request
