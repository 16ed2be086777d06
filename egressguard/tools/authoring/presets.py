"""What the shipped presets say about themselves."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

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


def catalogue() -> list[Preset]:
    return [
        Preset(
            name,
            yaml.load(data, yaml.BaseLoader)["about"],
            policy_from(f"presets: [{name}]".encode(), name).top.written,
        )
        for name, data in sorted(presets().items())
    ]
