"""`egressguard.check` and `egressguard.token`, which need no guard and send nothing."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

import msgspec

from egressguard.api import shared
from egressguard.api.shared import Decision, Error, PolicySource, StrPath
from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.model import DEFAULT_CLIENT
from egressguard.core.policy.text import quoted
from egressguard.policy_file.dry_run import read_question
from egressguard.policy_file.loading import load_policy, policy_from
from egressguard.tokens import signing
from egressguard.tools.authoring.checking import check_url, require_client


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
        require_client(loaded, client)
    if names := [host for host in hosts if isinstance(host, str)]:
        raise Error(f"{quoted(names[0])} is not an IP address.")
    resolved = [host for host in hosts if not isinstance(host, str)]
    record, _, _ = check_url(loaded, client, question, resolved)
    return msgspec.convert(record, Decision)


def token(
    key: StrPath | bytes, *, client: str, sandbox: str, lifetime: timedelta, allow: Iterable[str] = ()
) -> str:
    """A sandbox's proxy password. `key` is the private key's file, or its PEM. Raises Error."""
    with shared.as_error():
        return signing.token(
            key, client=client, sandbox=sandbox, lifetime=lifetime, allow=shared.texts(allow)
        )
