"""Every warning about one policy. The work grows in step with the number of entries."""

from egressguard.authoring.lint.coverage import Denials
from egressguard.authoring.lint.leftovers import idle_denials, idle_entries
from egressguard.authoring.lint.reach import reach, undone_restrictions
from egressguard.authoring.lint.wording import wording
from egressguard.policy.model import Policy
from egressguard.policy.problems import Problem
from egressguard.policy.rules import Origin


def lint(policy: Policy, data: bytes, file: str, now: float) -> list[Problem]:
    """`policy` was read from `data`. What a preset lists is not the user's to mend, so it is left alone."""
    found = list(wording(policy, data, file))
    for scope in dict.fromkeys([policy.top, *(client.scope for client in policy.clients.values())]):
        origin = Origin.FILE if scope is policy.top else Origin.CLIENT
        denials = Denials(scope)
        for rule in scope.allow:
            if rule.origin == origin and (rule.expires is None or now < rule.expires):
                found += reach(denials, rule)
        found += undone_restrictions(scope, denials, now)
        found += idle_entries(scope, denials, origin, now)
        found += idle_denials(
            denials, scope.deny if scope is policy.top else scope.deny[len(policy.top.deny) :]
        )
    return sorted(dict.fromkeys(found), key=lambda each: (each.place.file, each.place.line or 0))
