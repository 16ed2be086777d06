"""Putting an entry's credentials into a request that is about to leave."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import quote, unquote_to_bytes

from egressguard.core.policy.rules import AwsScope, Credential
from egressguard.core.proxy.channel import Body
from egressguard.core.wire.messages import RequestHead, folded
from egressguard.decrypt.bodies import whole_body
from egressguard.decrypt.secrets.reading import forms_to_mask, value_to_send

# Some servers split a query at semicolons too.
_PARAMETER = re.compile(rb"[&;]([^&;=]*)[^&;]*")


async def add_credentials(
    secrets: Mapping[Credential, bytes],
    head: RequestHead,
    body: Body,
    read_body: Callable[[], Awaitable[bytes]],
) -> Body:
    """Returns the body to send. Raises Refusal."""
    parameters: dict[str, bytes] = {}
    for credential, secret in secrets.items():
        if credential.query:
            parameters[credential.query] = value_to_send(credential, secret)
        elif not credential.aws:
            head.secret_headers.append((credential.header.encode(), value_to_send(credential, secret)))
    if parameters and head.target.startswith(b"/"):
        head.secret_target = with_parameters(head.target, parameters)
    # The signature comes last, since it covers the query.
    for credential, secret in secrets.items():
        if credential.aws:
            body = await _sign(credential.aws, secret, head, body, read_body)
    return body


def secrets_sent(secrets: Mapping[Credential, bytes], head: RequestHead) -> set[bytes]:
    """What to mask in the response. A signature could be used again for some minutes, so it counts too."""
    sent: set[bytes] = set()
    for credential, secret in secrets.items():
        if credential.aws:
            signature = dict(head.secret_headers)[b"Authorization"].rpartition(b"=")[2]
            _, key, token = secret.split(b"\n")
            # When a signature does not match, S3 repeats the signed headers as a hex dump too.
            sent.update(filter(None, (signature, key, token, token.hex(" ").encode())))
        else:
            sent |= forms_to_mask(credential, secret)
    return sent


def with_parameters(target: bytes, parameters: Mapping[str, bytes]) -> bytes:
    """The client's own values go, in every spelling, or it could send its request to another account."""
    path, _, query = target.partition(b"?")
    names = {folded(name.encode()) for name in parameters}

    def unless_ours(parameter: re.Match[bytes]) -> bytes:
        name = unquote_to_bytes(parameter[1].replace(b"+", b" ")).strip()
        # To PHP and Rails, `key[]` is `key`, and to PHP `app[key` is `app_key`.
        return b"" if names & {folded(name), folded(name.partition(b"[")[0])} else parameter[0]

    rest = _PARAMETER.sub(unless_ours, b"&" + query)[1:]
    ours = [f"{name}={quote(value, safe='')}".encode() for name, value in parameters.items()]
    return path + b"?" + b"&".join([*ours, rest] if rest else ours)


async def _sign(
    scope: AwsScope, keys: bytes, head: RequestHead, body: Body, read_body: Callable[[], Awaitable[bytes]]
) -> Body:
    from egressguard.decrypt.secrets import aws

    if (payload := aws.payload_hash(scope, head)) is None:
        data = await read_body()
        payload = (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
        body = whole_body(head, data)
    head.secret_headers += aws.signature_headers(scope, keys, head, payload)
    return body
