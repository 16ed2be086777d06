"""The policy in force, as the review page shows it. It holds no secret, and no place where one is kept."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from egressguard.config.places import default_policy
from egressguard.core.policy.model import Policy
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.rules import WEB_PORTS, DenyRule, Origin, Rule
from egressguard.core.policy.text import printable
from egressguard.tools.review.display import listed, size

_MOST_RULES = 200


def policy_file_facts(path: Path | None, shown_as: str | None) -> dict[str, str | None]:
    """How to show the file, and what `egressguard allow` needs to find it."""
    if path is None:
        return {"file": None, "option": ""}
    if shown_as and shown_as.isprintable():
        return {"file": shown_as, "option": f" --policy {shlex.quote(shown_as)}"}
    shown = str(path)
    with suppress(ValueError, RuntimeError):
        shown = str("~" / path.relative_to(Path.home()))
    # A path with control characters is not put into a command for the operator to paste.
    word = shlex.quote(str(path)) if path.is_absolute() and str(path).isprintable() else "FILE"
    return {"file": printable(shown), "option": "" if path == default_policy() else f" --policy {word}"}


def rule_lines(policy: Policy) -> list[dict[str, str]]:
    """The policy's first entries. The number is limited because this runs on the loop that serves traffic."""
    scopes = [policy.top, *(client.scope for client in policy.clients.values())]
    denials = {id(rule): rule for scope in scopes[:_MOST_RULES] for rule in scope.own_deny[:_MOST_RULES]}
    rules: list[Rule | DenyRule] = [*policy.rules[:_MOST_RULES], *islice(denials.values(), _MOST_RULES)]
    return [{"label": rule.label, "terms": printable(", ".join(_terms(rule)))} for rule in rules]


def _terms(rule: Rule | DenyRule) -> Iterator[str]:
    if rule.ports and rule.ports != WEB_PORTS:
        yield f"port {listed(sorted(rule.ports), 8)}"
    if rule.methods:
        yield " ".join(sorted(rule.methods))
    if rule.paths:
        yield listed(path.text for path in rule.paths)
    if isinstance(rule, DenyRule):
        return
    if rule.raw_tcp:
        yield "tcp"
    if rule.addresses:
        yield f"at {listed(rule.addresses)}"
    yield from (each.key for each in rule.operation_rules)
    for packages in package_rules(rule.protocols):
        fields = packages.fields()
        yield (
            f"{fields['kind']} downloads for {fields['index']}"
            if packages.index_at
            else f"{fields['kind']} at {fields['path']}"
        )
        for key in ("min_age", "as_of", "except", "deny", "downloads"):
            if value := fields[key]:
                yield f"{key} {listed(value) if isinstance(value, list) else value}"
    if rule.ask:
        yield "asks about the rest"
    if rule.credentials:
        yield "credential"
    if rule.upload_limit:
        yield f"uploads up to {size(rule.upload_limit.size)} in {rule.upload_limit.seconds // 60:,} min"
    if rule.rate_limit:
        yield f"up to {rule.rate_limit.size:,} requests in {rule.rate_limit.seconds // 60:,} min"
    if rule.starts is not None:
        yield f"after {datetime.fromtimestamp(rule.starts, UTC):%Y-%m-%d %H:%M} UTC"
    if rule.expires is not None:
        yield f"until {datetime.fromtimestamp(rule.expires, UTC):%Y-%m-%d %H:%M} UTC"
    if rule.origin is Origin.CLIENT:
        yield f"for one client (line {rule.place.line})"
    elif rule.origin is not Origin.FILE:
        yield f"from {rule.place.file}"
