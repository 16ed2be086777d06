"""Warnings that need the file's own lines and spellings, which a policy does not keep."""

from collections.abc import Iterator
from ipaddress import IPv4Network

from egressguard.core.policy.addresses import AddressClass, classify
from egressguard.core.policy.model import Mode, Policy
from egressguard.core.policy.patterns import read_network, read_pattern, show
from egressguard.core.policy.problems import BadValue, Problem
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node, parse
from egressguard.policy_file.fields import Reader
from egressguard.tools.authoring.lint.reach import is_broad

# What VPN clients answer from, and so what `treat_as_public` is for.
_FAKE_ADDRESSES = IPv4Network("198.18.0.0/15")


def problems_as_written(policy: Policy, data: bytes, file: str) -> Iterator[Problem]:
    if not _worth_reading(policy):
        return
    reader = Reader(file)
    top = _fields(reader, parse(data, file))
    clients = reader.mapping(top["clients"], "", None).values() if "clients" in top else ()
    for section in (top, *(_fields(reader, client) for client in clients)):
        if (mode := section.get("mode")) and str(mode.value).strip().lower() == Mode.REPORT:
            message = "report mode lets every unlisted public host through"
            yield Problem(reader.place(mode), message, "Run `egressguard learn`, then set `mode: enforce`")
        for node in _hosts(reader, section):
            if meant := oddly_spelled(str(node.value)):
                message = f"{quoted(str(node.value))} is read as the address {meant}"
                yield Problem(
                    reader.place(node), message, "Write four decimal numbers, with no leading zeros"
                )

    for node in reader.items(top.get("treat_as_public")):
        network = read_network(str(node.value))
        private = AddressClass.PRIVATE in (classify(network[0]), classify(network[-1]))
        if private or (is_broad(network) and not (network[0] in _FAKE_ADDRESSES and network.prefixlen >= 15)):
            kind = "private" if private else "broad"
            message = f"any allowed name may resolve into the {kind} range {show(network)}"
            yield Problem(reader.place(node), message, "Put `addresses` on the entries that need it instead")


def oddly_spelled(text: str) -> str | None:
    """The IPv4 address that `text` denotes, if a person would not see it there: 010.0.0.1 is 8.0.0.1."""
    try:
        pattern, _ = read_pattern(text)
    except BadValue:
        return None
    if not isinstance(pattern, IPv4Network):
        return None
    host = text.strip().rpartition("://")[2].partition("/")[0]
    plain = str(pattern.network_address)
    return None if host.partition(":")[0] == plain or host.endswith(f":{plain}") else plain


def _worth_reading(policy: Policy) -> bool:
    """Whether the file could hold anything to warn about.

    Parsing a long list of plain names again would find nothing.
    """
    return bool(policy.clients or policy.mode is Mode.REPORT or policy.top.treat_as_public) or (
        any(rule.addresses or not isinstance(rule.pattern, str) for rule in policy.top.written)
        or any(not isinstance(rule.pattern, str) for rule in policy.top.deny)
    )


def _fields(reader: Reader, node: Node) -> dict[str, Node]:
    return {key.lower(): value for key, value in reader.mapping(node, "", None).items()}


def _hosts(reader: Reader, section: dict[str, Node]) -> Iterator[Node]:
    for key in ("allow", "deny", "from", "treat_as_public"):
        for entry in reader.items(section.get(key)):
            if isinstance(entry.value, str):
                yield entry
            else:
                fields = _fields(reader, entry)
                yield from reader.items(fields.get("host"))
                yield from reader.items(fields.get("addresses"))
