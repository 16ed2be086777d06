"""What `learn` would say against a host, for a question about it."""

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import Scope
from egressguard.log.concern import METADATA, TELLING_NAMES


def warnings_for(scope: Scope, host: str, port: int) -> list[str]:
    # A guard that asks nothing need not load the log's readers, which this brings in.
    from egressguard.tools.review.advice import suspicion

    warnings = [suspicion(host)]
    if kind := TELLING_NAMES.get(host):
        what = "Cloud metadata" if kind == METADATA else f"Not a public address ({kind})"
        warnings.append(f"{what}, which a yes does not unlock. Find out what asked for it.")
    # An entry that has this port and still leaves a question can only have run out.
    entries = [rule for group in scope.allow_index.covering(Hostname(host)) for rule in group.rules]
    warnings += [f"The entry {rule.label} has expired." for rule in entries if port in rule.ports][:1]
    if any(rule.addresses for rule in entries):
        warnings.append("Its entry has `addresses`. A yes unlocks none of them, but any public one.")
    return list(filter(None, warnings))
