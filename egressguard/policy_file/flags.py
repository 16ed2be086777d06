"""What `--allow` adds to the file's entries: hosts, and the presets and API keys of a profile."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from egressguard.core.policy.rules import Origin, Rule
from egressguard.policy_file.document import Node, Pairs
from egressguard.policy_file.entries import read_allow
from egressguard.policy_file.fields import Reader

# preset:NAME
PRESET = "preset:"
# credential:HOST:HEADER:VARIABLE
CREDENTIAL = "credential:"


def with_flags(
    rules: list[Rule], flags: Sequence[str], reader: Reader, preset: Callable[[str], list[Rule]]
) -> list[Rule]:
    """The file's entries together with those of the flags.

    `preset` returns a preset's entries, or raises BadValue.
    """
    hosts: list[Rule] = []
    from_presets: list[Rule] = []
    keys: list[Rule] = []
    for number, text in enumerate(flags, 1):
        if text.startswith(PRESET):
            from_presets += reader.value(Node(number, text.removeprefix(PRESET)), preset) or []
        elif text.startswith(CREDENTIAL) and text.count(":") == 3:
            _, host, header, variable = text.split(":")
            credential = _mapping(number, header=Node(number, header), from_env=Node(number, variable))
            entry = _mapping(number, host=Node(number, host), credential=credential)
            keys += filter(None, [read_allow(reader, entry, Origin.FLAG)])
        else:
            hosts += filter(None, [read_allow(reader, Node(number, text), Origin.FLAG)])
    # If the policy file lists a host, the profile's presets do not change it.
    named = {rule.pattern for rule in rules}
    rules = [*rules, *(rule for rule in from_presets if rule.pattern not in named), *hosts]
    # An API key is only added to a host that is already allowed. If the file gives that host a credential,
    # the file's is used.
    taken = {rule.pattern for rule in rules if rule.credential}
    wanted = {key.pattern: key.credential for key in keys if key.pattern not in taken}
    return [
        replace(rule, credential=wanted[rule.pattern])
        if rule.pattern in wanted and not rule.raw_tcp
        else rule
        for rule in rules
    ]


def _mapping(line: int, **fields: Node) -> Node:
    return Node(line, Pairs((Node(line, key), value) for key, value in fields.items()))
