"""The one decision. It does no I/O and reads no clock, so the same arguments always give the same verdict.

The gate calls `decide` for each request, and again for each open connection when the policy changes. `check`,
a policy's `tests` and the replay of a log call it too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from egressguard.core.policy.addresses import Machine
from egressguard.core.policy.by_address import judge_addresses, judge_literal, judge_unresolved
from egressguard.core.policy.by_name import can_be_approved, judge_name
from egressguard.core.policy.denials import request_denials, with_decryption
from egressguard.core.policy.held import judge_held
from egressguard.core.policy.hosts import Address
from egressguard.core.policy.model import Scope
from egressguard.core.policy.reasons import Decision, Reason
from egressguard.core.policy.request import Content, Request
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.verdict import Need, Verdict


class Known(NamedTuple):
    """What is known so far, beside the request itself."""

    machine: Machine = Machine()
    # What the name resolved to. None until it has been looked up.
    addresses: Sequence[Address] | None = None
    # The name goes to a parent proxy, so the guard never learns its addresses.
    parent_resolves: bool = False
    # A person's approval of this name and port, which counts like an entry.
    approval: Rule | None = None
    # A person can still be asked for an approval.
    may_ask: bool = False
    # The request has yet to be inspected, so its operations are not known.
    unread: bool = False
    # What an open tunnel has turned out to hold.
    content: Content = Content.UNKNOWN
    # The guard runs with --ask, so an entry with `ask: true` holds what it would refuse.
    asks: bool = False


def decide(scope: Scope, request: Request, now: float, known: Known, *, enforce: bool = False) -> Verdict:
    """`scope` holds the entries that apply to the caller. With `enforce`, report mode is disregarded.

    If the verdict has a `need`, supply that and ask again. Only a name that passes ever needs its addresses.
    """
    as_known = replace(request, operations=(), read_as=None, judged_by=None) if known.unread else request
    denials: Sequence[DenyRule] = ()
    if scope.denies_requests:
        denials = request_denials(scope, [request.host, *(known.addresses or ())], request.port)
    # A login's real token may be sent to its hosts, so report mode is disregarded there. The same holds for a
    # host with a credential.
    for_login = bool(scope.login_services) and (request.host, request.port) in scope.login_services
    verdict = judge_name(scope, as_known, now, denials, enforce=enforce or for_login)

    if known.asks and not verdict.passes:
        verdict = judge_held(scope, as_known, verdict, now, denials, known.unread)
        if verdict.need:
            return verdict
    if (known.approval or known.may_ask) and can_be_approved(scope, request, verdict):
        approval = known.approval
        if approval and approval.expires is not None and now < approval.expires:
            verdict = Verdict(Decision.ALLOW, None, approval, (approval,))
        elif known.may_ask:
            return verdict._replace(need=Need.APPROVAL)

    need = Need.BODY if known.unread else verdict.need
    if not isinstance(request.host, str):
        verdict = judge_literal(scope, request, verdict, known.machine)
    elif need or known.addresses is None:
        need = need or Need.ADDRESSES
    elif known.parent_resolves:
        verdict = judge_unresolved(verdict)
    else:
        verdict = judge_addresses(scope, request, verdict, known.addresses, known.machine)

    if not verdict.passes:
        return verdict
    if denials:
        verdict = with_decryption(verdict, denials[0])
    if for_login:
        rules = [replace(rule, for_login=True, raw_tcp=False) for rule in verdict.matching_rules]
        verdict = verdict._replace(matching_rules=rules)
    if known.content is not Content.UNKNOWN and not _may_carry(verdict.allowing_rule, known.content):
        return verdict.overruled(Decision.DENY, Reason.PROTOCOL_NOT_ALLOWED)
    return verdict._replace(need=need) if need else verdict


def _may_carry(rule: Rule | None, content: Content) -> bool:
    """A tunnel that passes unread cannot obey an entry that decrypts. Raw bytes need `protocol: tcp`."""
    if rule is None or content in (Content.HTTP, Content.DECRYPTED):
        return True
    return not rule.decrypts and (content is Content.TLS or rule.raw_tcp)
