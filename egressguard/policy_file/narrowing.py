"""The file's entries for a host that a profile restricts. A request must pass both.

The same file also serves runs without that profile, so an entry that allows more is only held back.
"""

from collections.abc import Iterator
from dataclasses import replace

from egressguard.core.policy.paths import PathSet, RequestPath, path_allowed, read_path_pattern
from egressguard.core.policy.rules import Rule
from egressguard.policy_file.overlaps import subject_of


def within_limits(rule: Rule, limits: list[Rule], beside: list[Rule]) -> Iterator[Rule]:
    """What `rule` has in common with each of the profile's `limits`. `beside` are the file's for the host."""
    # When an override expires, the profile's rule must still be there.
    lasting = (other for other in beside if not other.override or other.expires is None)
    own = {subject_of(each) for other in lasting for each in other.protocols}
    for limit in limits:
        # Rules for a protocol add up, so the profile's would widen the file's own.
        protocols = tuple(each for each in limit.protocols if subject_of(each) not in own)
        if limit.protocols and not protocols:
            continue
        methods = (
            rule.methods & limit.methods if rule.methods and limit.methods else rule.methods or limit.methods
        )
        paths = paths_in_both(rule.paths, limit.paths)
        if (methods is None or methods) and (paths is None or paths):
            yield replace(
                rule,
                methods=methods,
                paths=paths,
                protocols=protocols,
                model_api=rule.model_api or limit.model_api,
                websocket=limit.websocket and (rule.websocket or not rule.limits_requests),
                raw_tcp=False,
            )


def lists_more(rule: Rule, parts: list[Rule]) -> bool:
    """Whether `rule` lists methods or paths that did not stay whole in its `parts`."""
    if not (rule.methods or rule.paths):
        return False
    for method in rule.methods or [None]:
        left = [
            each.paths
            for each in parts
            if not each.protocols and (not each.methods or method in each.methods)
        ]
        if None not in left and not (
            rule.paths and set(rule.paths) <= {path for each in left for path in each or ()}
        ):
            return True
    return False


def paths_in_both(one: PathSet | None, other: PathSet | None) -> PathSet | None:
    """None stands for every path. What no one pattern can express is left out."""
    if one is None or other is None:
        return one or other
    shared = (_in_both(first.text, second.text) for first in one for second in other)
    return PathSet(map(read_path_pattern, dict.fromkeys(filter(None, shared))))


def _in_both(one: str, other: str) -> str | None:
    shared: list[str] = []
    first, second = one.split("/"), other.split("/")
    while first != second:
        if ["**"] in (first, second):
            return "/".join(shared + (second if first == ["**"] else first))
        if not (first and second) or "**" in (first[0], second[0]):
            return None
        mine, theirs = first.pop(0), second.pop(0)
        if _segment_within(mine, theirs):
            shared.append(mine)
        elif _segment_within(theirs, mine):
            shared.append(theirs)
        else:
            return None
    return "/".join(shared + first)


def _segment_within(narrow: str, wide: str) -> bool:
    """A segment can be tried as if it were a path, since only a * matches its *."""
    if narrow == wide or "*" not in wide:
        return narrow == wide
    return path_allowed(PathSet([read_path_pattern(f"/{wide}")]), RequestPath(f"/{narrow}"))
