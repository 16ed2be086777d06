"""What the shipped presets say about themselves."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import yaml

from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Pattern
from egressguard.core.policy.rules import Rule
from egressguard.policy_file.loading import policy_from, presets
from egressguard.tools.authoring.effective import describe, fields_of


@dataclass(frozen=True, slots=True)
class Preset:
    name: str
    # summary, source, date and perhaps left_out.
    about: dict[str, str]
    rules: tuple[Rule, ...]

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, **self.about, "allow": [fields_of(rule) for rule in self.rules]}

    def lines(self) -> Iterator[str]:
        yield f"{self.name}: {self.about['summary']}"
        yield from _wrapped(f"Source ({self.about['date']}): {self.about['source']}")
        if "left_out" in self.about:
            yield from _wrapped(f"Left out: {self.about['left_out']}")
        yield from (f"  - {describe(rule)}" for rule in self.rules)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def restricting_presets(pattern: Pattern) -> list[str]:
    """Under a profile that has one of these presets, a plain entry for the host has no effect."""
    return [
        name
        for name, hosts in _restricted_hosts().items()
        if pattern in hosts or HostIndex(hosts).wider_than(pattern)
    ]


@cache
def _restricted_hosts() -> dict[str, dict[Pattern, Rule]]:
    return {each.name: {rule.pattern: rule for rule in each.rules if rule.restricted} for each in catalogue()}


def catalogue() -> list[Preset]:
    return [
        Preset(
            name,
            yaml.load(data, yaml.BaseLoader)["about"],
            policy_from(f"presets: [{name}]".encode(), name).top.written,
        )
        for name, data in sorted(presets().items())
    ]
