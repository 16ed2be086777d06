"""Making a sandbox's token. tokens/identities.py verifies it."""

import math
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import jwt

from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.signers import Verified, read_token_host
from egressguard.core.policy.text import quoted
from egressguard.policy_file.clients import NAME
from egressguard.tokens.identities import AUDIENCE, LONGEST_TOKEN, read_sandbox
from egressguard.tokens.key_files import read_key_file
from egressguard.tokens.keys import private_key


def token(
    key: str | os.PathLike[str] | bytes,
    *,
    client: str,
    sandbox: str,
    lifetime: timedelta,
    allow: Iterable[str] = (),
    probe: bool = False,
    verified: Verified | None = None,
) -> str:
    """A proxy password for one sandbox of a client that has `signed_by`.

    `key` is the private key's path, or its PEM as bytes. `allow` names hosts for this sandbox alone; each
    counts as far as the client's `may_grant` covers it. A `probe` token is for `verify` alone, since its
    refusals raise no alert. `verified` is what `verify` then found. Raises ValueError, which names the cause.
    """
    if not NAME.fullmatch(client) or client.lower() == DEFAULT_CLIENT:
        raise BadValue(f"{quoted(client)} cannot be a client with `signed_by`", "Give its name in the policy")
    if lifetime <= timedelta(0):
        raise BadValue("the token would have expired already", "Give it a lifetime such as one hour")
    claims: dict[str, object] = {
        "sub": read_sandbox(sandbox),
        "aud": AUDIENCE + client,
        "exp": math.ceil(time.time() + lifetime.total_seconds()),
    }
    if hosts := [allow] if isinstance(allow, str) else list(allow):
        for host in hosts:
            read_token_host(host)
        claims["allow"] = hosts
    if probe:
        claims["probe"] = True
    if verified:
        claims["verify"] = verified.fields()
    signing = private_key(key if isinstance(key, bytes) else read_key_file(Path(key).expanduser()))
    # Without `typ`, more of a SOCKS5 password's 255 bytes are left for the names.
    made = jwt.encode(claims, signing.material, signing.algorithm, headers={"typ": None})
    if len(made) > LONGEST_TOKEN:
        message = f"the token would have {len(made)} bytes, and a guard takes at most {LONGEST_TOKEN}"
        raise BadValue(message, "Name fewer hosts, or use a wildcard")
    return made
