"""The hash that names an effective policy. Comments, notes, spelling and file names do not change it."""

import hashlib
from collections.abc import Iterable, Iterator

from egressguard.policy.model import Client, Scope
from egressguard.policy.rules import Rule


def fingerprint(top: Scope, clients: Iterable[Client]) -> str:
    digest = hashlib.sha256()
    for line in _scope_lines(top):
        digest.update(f"{line}\n".encode())
    for client in clients:
        sources = sorted([*map(str, client.networks), *client.listeners])
        for line in (f"client {client.name} {sources} {client.token_sha256!r}", *_scope_lines(client.scope)):
            digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def _scope_lines(scope: Scope) -> Iterator[str]:
    yield f"{scope.mode} {sorted(map(str, scope.treat_as_public))}"
    for rule in scope.allow:
        yield _rule_line(rule)
    for denial in scope.deny:
        yield f"{denial.label} {sorted(denial.ports or ())}"


def _rule_line(rule: Rule) -> str:
    credential, limit = rule.credential, rule.upload_limit
    return ascii(
        (
            rule.label,
            sorted(rule.ports),
            (rule.raw_tcp, rule.websocket, rule.inspect, rule.override, rule.expires),
            rule.addresses and sorted(map(str, rule.addresses)),
            rule.methods and sorted(rule.methods),
            rule.paths and sorted(path.text for path in rule.paths),
            limit and (limit.size, limit.seconds),
            credential
            and (credential.header, credential.format, credential.username, sorted(credential.strip)),
            credential and (credential.from_env, credential.from_file),
        )
    )
