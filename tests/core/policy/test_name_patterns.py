"""Patterns for refs, tools and sandboxes: what they match, and that no name makes them backtrack."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.core.policy.operations import Action, GitRule, GraphqlRule, McpRule, ModelApiRule, Operation
from egressguard.core.policy.signers import SandboxNames

NAMES = st.lists(st.text("ab-", min_size=1, max_size=4), min_size=1, max_size=5)
PARTS = st.just("**") | st.text("ab-*", min_size=1, max_size=5).filter(lambda part: "**" not in part)


@given(st.lists(PARTS, min_size=1, max_size=4), st.lists(NAMES, min_size=20, max_size=20))
def test_a_ref_pattern_matches_what_the_obvious_expression_does(parts, refs):
    pattern = "/".join(["refs", *parts])
    obvious = re.escape(pattern).replace(r"\*\*/", "(?:.+/)?").replace(r"\*\*", ".+").replace(r"\*", "[^/]*")
    fitting = [[part.replace("**", gap).replace("*", "a-") for part in parts] for gap in ("a", "a/b-/a")]
    for ref in ("/".join(["refs", *names]) for names in refs + fitting):
        assert GitRule(push=(pattern,)).permits(Operation(Action.PUSH, ref)) == bool(
            re.fullmatch(obvious, ref)
        )


STARS = "*-" * 30 + "x"


@pytest.mark.parametrize(
    ("rule", "action", "name"),
    [
        (GitRule(push=(f"refs/{STARS}",)), Action.PUSH, "refs/" + "-" * 1000),
        (GitRule(push=("refs/" + "**/a/" * 30 + "x",)), Action.PUSH, "refs/" + "a/" * 500),
        (GitRule(push=("refs/" + "**/*-*-*/" * 30 + "x",)), Action.PUSH, "refs/" + "------/" * 140),
        (McpRule("/mcp", (STARS,)), Action.TOOL, "-" * 1000),
        (GraphqlRule("/graphql", (STARS,)), Action.MUTATION, "-" * 1000),
        (ModelApiRule((STARS,)), Action.HOSTED_TOOL, "-" * 1000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_many_stars_do_not_backtrack(rule, action, name):
    """A matcher that backtracks would need longer than the age of the universe for these."""
    assert not rule.permits(Operation(action, f"{name}y"))
    assert rule.permits(Operation(action, f"{name}x"))


def test_nor_do_those_in_a_sandboxs_name():
    names = SandboxNames([STARS])
    assert "-" * 339 + "x" in names and "-" * 340 not in names
