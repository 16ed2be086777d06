"""Every warning about one policy. The work grows in step with the number of entries."""

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import Problem
from egressguard.tools.authoring.lint.as_written import problems_as_written
from egressguard.tools.authoring.lint.coverage import Denials, scopes_with_origin
from egressguard.tools.authoring.lint.leftovers import Grants, idle_denials, idle_entries
from egressguard.tools.authoring.lint.reach import Sites, reach


def lint(policy: Policy, data: bytes, file: str, now: float) -> list[Problem]:
    """The warnings about `policy`, which was read from `data`.

    Presets are not checked, because the user cannot fix them.
    """
    found = list(problems_as_written(policy, data, file))
    shared_denials = Denials(policy.top)
    sites = Sites(policy, now)
    grants: dict[int, Grants] = {}
    # A client's scope is visited only for what it adds to the top level's.
    for scope, origin in scopes_with_origin(policy):
        denials = Denials(scope, shared_denials)
        for rule in scope.own_in_force:
            if rule.origin == origin and (rule.expires is None or now < rule.expires):
                found += reach(denials, rule)
        found += sites.undone_restrictions(scope, denials)
        found += idle_entries(scope, denials, grants, origin, now)
        found += idle_denials(denials, scope.own_deny)
    return sorted(dict.fromkeys(found), key=lambda each: (each.place.file, each.place.line or 0))
