"""Reading the keys that identify a client: `from`, `token_sha256` and `signed_by`."""

import re
from collections.abc import Collection, Iterator

from egressguard.core.policy.addresses import Network
from egressguard.core.policy.model import DEFAULT_CLIENT, Callers, Client, Scope
from egressguard.core.policy.patterns import read_network
from egressguard.core.policy.problems import BadValue, Problem
from egressguard.core.policy.rules import Rule
from egressguard.core.policy.signers import SandboxNames, Signer
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node
from egressguard.policy_file.fields import Reader

IDENTITY_KEYS = ("from", "token_sha256", "signed_by")
SIGNER_KEYS = ("subjects", "may_grant", "revoked")
# "none" is what the metrics call a caller that matched no client.
NAME = re.compile(r"(?!none$)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
# Long enough for any Kubernetes service account.
_SANDBOX = re.compile(r"[!-~]{1,340}")


def check_identity(reader: Reader, name: str, node: Node, fields: dict[str, Node]) -> None:
    if not NAME.fullmatch(name):
        fix = "Use letters, digits, dots, hyphens and underscores, and not `none`"
        reader.complain(node, f"{quoted(name)} cannot be a client's name", fix)
    known_by = [key for key in IDENTITY_KEYS if key in fields]
    if name == DEFAULT_CLIENT and known_by:
        message = f"`default` is whoever matches no other client, so it has no `{known_by[0]}`"
        reader.complain(node, message, "Give this client another name")
    elif name != DEFAULT_CLIENT and not known_by:
        message = f"no caller could be the client {quoted(name)}"
        reader.complain(node, message, "Add `from`, `token_sha256` or `signed_by`")
    if "signed_by" in fields and "token_sha256" in fields:
        reader.complain(node, "a client cannot have both `signed_by` and `token_sha256`", "Make it two")
    for key in SIGNER_KEYS:
        if key in fields and "signed_by" not in fields:
            reader.complain(fields[key], f"`{key}` needs `signed_by`", "Add it, or remove this key")


def read_signer(reader: Reader, fields: dict[str, Node], may_grant: list[Rule]) -> Signer | None:
    if "signed_by" not in fields:
        return None
    subjects = reader.some(fields, "subjects", read_sandbox_pattern)
    return Signer(
        reader.value(fields["signed_by"], _read_key_file) or "",
        None if subjects is None else SandboxNames(subjects),
        SandboxNames(reader.values(fields.get("revoked"), read_sandbox_pattern)),
        tuple(may_grant),
    )


def check_inspection(reader: Reader, may_grant: list[Rule], scope: Scope) -> None:
    """Reports a `may_grant` entry that would let a token avoid decryption.

    The most specific entry decides a request, so a token for one host could override a wildcard that has
    `inspect`.
    """
    for rule in may_grant:
        wider = [each for group in scope.allow_index.wider_than(rule.pattern) for each in group.rules]
        reader.findings.count_comparisons(len(wider) // 4, rule.place)
        inspected = next((each for each in wider if each.inspect and each.ports & rule.ports), None)
        if inspected and not rule.decrypts:
            message = f"{rule.label} would let a token avoid the `inspect` of the entry at {inspected.place}"
            reader.findings.add(Problem(rule.place, message, "Add `inspect: true`, or remove it"))


def read_sandbox_pattern(text: str) -> str:
    if not _SANDBOX.fullmatch(text):
        raise BadValue(f"{quoted(text)} cannot name a sandbox", "Use up to 340 ASCII characters and no space")
    return text


def _read_key_file(text: str) -> str:
    # The value is left out because it may be a private key.
    if not text or "://" in text or "-----" in text or not text.isprintable():
        fix = "Save the public key or the JWKS beside the policy, and write its name"
        raise BadValue("`signed_by` must be the path of a file; keys are never fetched", fix)
    return text


def read_source(text: str) -> Network | str:
    kind, _, name = text.partition(":")
    if kind.lower() != "listener":
        return read_network(text)
    if not NAME.fullmatch(name.strip()):
        raise BadValue(f"{quoted(text)} names no listener", 'Write "listener:NAME", as in --listen NAME=...')
    return name.strip()


def read_token_hash(text: str) -> bytes:
    if not _SHA256.fullmatch(text):
        fix = 'Store the hash, not the token: printf %s "$TOKEN" | sha256sum'
        raise BadValue("`token_sha256` must be 64 hexadecimal digits", fix)
    return bytes.fromhex(text)


def clashes(clients: Collection[Client], callers: Callers) -> Iterator[Problem]:
    """Pairs of clients that one caller could match."""
    position = {client.name: number for number, client in enumerate(clients)}
    reported = set()
    for client in clients:
        for other, shared in _rivals(client, callers):
            first, second = sorted((client, other), key=lambda each: position[each.name])
            if (first.name, second.name) not in reported:
                reported.add((first.name, second.name))
                pair = f"the clients {first.name} and {second.name}"
                message = f"{pair} share {shared}, so one caller could match both"
                yield Problem(second.place, message, "Give each its own")


def _rivals(client: Client, callers: Callers) -> Iterator[tuple[Client, str]]:
    if client.token_sha256 and (holder := callers.by_token[client.token_sha256]) is not client:
        yield holder, "a token"
    sharing = [(callers.by_listener[listener], "a listener") for listener in sorted(client.listeners)]
    for network in client.networks:
        for same in (callers.by_network[network], *callers.by_address.wider_than(network)):
            sharing.append((same, "an address"))
    for same, shared in sharing:
        # If there is a rival, one is among the first two: those without a token come first.
        for other in same[:2]:
            if other is not client and not (client.needs_token and other.needs_token):
                yield other, shared
