"""`egressguard.check` and `egressguard.token`, which need no guard and send nothing."""

import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

import msgspec

from egressguard.api import shared
from egressguard.api.shared import Decision, Error, PolicySource, StrPath
from egressguard.audit.record import decision_record
from egressguard.config.loading import load_policy, policy_from
from egressguard.policy.dry_run import dry_run, read_question
from egressguard.policy.hosts import read_host
from egressguard.policy.model import DEFAULT_CLIENT
from egressguard.policy.text import quoted


def check(
    policy: PolicySource, url: str, *, client: str = DEFAULT_CLIENT, addresses: Iterable[str] = ()
) -> Decision:
    """What a guard would decide for `[METHOD] URL`. Raises Error.

    A name's addresses are judged only if they are given.
    """
    with shared.as_error():
        if isinstance(policy, Mapping):
            loaded = policy_from(shared.policy_bytes(policy), "policy")
        else:
            loaded = load_policy(Path(policy).expanduser())
        question = read_question(url)
        hosts = [read_host(each) for each in shared.texts(addresses)]
    if client not in (DEFAULT_CLIENT, *loaded.clients):
        raise Error(
            f"the policy has no client {quoted(client)}. It has: {', '.join(loaded.clients) or 'none'}."
        )
    if names := [host for host in hosts if isinstance(host, str)]:
        raise Error(f"{quoted(names[0])} is not an IP address.")
    resolved = [host for host in hosts if not isinstance(host, str)]
    request, verdict = dry_run(loaded.scope(client), question.request, time.time(), resolved)
    record = decision_record(
        verdict,
        request,
        record_id=None,
        policy=loaded.sha256,
        client=client,
        asked=question.asked,
        detail=verdict.detail,
    )
    return msgspec.convert(record, Decision)


def token(
    key: StrPath | bytes, *, client: str, sandbox: str, lifetime: timedelta, allow: Iterable[str] = ()
) -> str:
    """A sandbox's proxy password. `key` is the private key's file, or its PEM. Raises Error."""
    from egressguard.config import tokens

    with shared.as_error():
        signer = key if isinstance(key, bytes) else Path(key)
        return tokens.token(
            signer, client=client, sandbox=sandbox, lifetime=lifetime, allow=shared.texts(allow)
        )
