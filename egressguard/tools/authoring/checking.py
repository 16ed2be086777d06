"""The record that a guard would write for a URL, for `egressguard check` and `egressguard.check`."""

import time
from collections.abc import Sequence

from egressguard.core.policy.hosts import Address
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.request import Request
from egressguard.core.policy.text import quoted
from egressguard.core.policy.verdict import Verdict
from egressguard.log.record import Record, decision_record
from egressguard.policy_file.dry_run import Question, dry_run, grant_for, is_held


def require_client(policy: Policy, client: str) -> None:
    """Raises BadValue if the policy has no such client."""
    if client not in (DEFAULT_CLIENT, *policy.clients):
        known = ", ".join(policy.clients) or "none"
        raise BadValue(f"the policy has no client {quoted(client)}", f"It has: {known}")


def check_url(
    policy: Policy, client: str, question: Question, addresses: Sequence[Address]
) -> tuple[Record, Request, Verdict]:
    """Decides a URL for a sandbox whose token names no host.

    A refusal's detail says if another token would be allowed.
    """
    now = time.time()
    request, verdict = dry_run(policy.scope(client), question.request, now, addresses)
    if verdict.reason and (rule := grant_for(policy.clients.get(client), question.request, now, addresses)):
        lifted = f"a token that names this host is allowed, by `may_grant` at {rule.place}"
        verdict = verdict._replace(detail="; ".join(filter(None, (verdict.detail, lifted))))
    if not verdict.passes and is_held(policy.scope(client), question.request, now, addresses):
        held = "under --ask, it is held for a person's answer"
        verdict = verdict._replace(detail="; ".join(filter(None, (verdict.detail, held))))
    package, registries = request.package, package_rules(verdict.read_for)
    if package and package.version and any(each.needs_date(package.name) for each in registries):
        verdict = verdict._replace(detail="its age is not judged, since no index is asked")
    record = decision_record(
        verdict,
        request,
        record_id=None,
        policy=policy.sha256,
        client=client,
        asked=question.asked,
        detail=verdict.detail,
    )
    return record, request, verdict
