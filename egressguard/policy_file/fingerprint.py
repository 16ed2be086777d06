"""The hash that names an effective policy. Comments, notes, spelling and file names do not change it."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from functools import cache

from egressguard.core.policy.logins import Login
from egressguard.core.policy.model import Client, Scope
from egressguard.core.policy.patterns import Pattern, show
from egressguard.core.policy.rules import DenyRule, Origin, Rule
from egressguard.core.policy.secrets import Secret, Source
from egressguard.policy_file.logins import login_fields

# The hashed text repeats the top level's entries for every client, which keeps the hashes that stored logs
# name. Past this size that would be too slow, so the text has them only once.
_LONGEST_REPEATED_TEXT = 512 * 1024 * 1024


def fingerprint(
    top: Scope, clients: Collection[Client], secrets: Collection[Secret] | None, logins: Collection[Login]
) -> str:
    text = _Text(top)
    size = len(text.top) * len(clients) + sum(text.own_size(client.scope) for client in clients)
    client_text = text.in_full if size <= _LONGEST_REPEATED_TEXT else text.in_short
    digest = hashlib.sha256(text.top)
    for client in clients:
        sources = sorted([*map(str, client.networks), *client.listeners])
        digest.update(f"client {client.name} {sources} {client.token_sha256!r}\n".encode())
        digest.update(_limits_and_signer(client))
        for part in client_text(client.scope):
            digest.update(part)
    if secrets is not None:
        listed = [(_source_fields(secret.source), sorted(map(show, secret.exceptions))) for secret in secrets]
        digest.update(f"secrets {listed!a}\n".encode())
    if logins:
        written = sorted(ascii((login.name, login_fields(login))) for login in logins)
        digest.update(f"logins {written}\n".encode())
    return digest.hexdigest()


class _Text:
    """The lines that stand for a scope. Each entry's line is made once, however many clients have it."""

    def __init__(self, top: Scope) -> None:
        self._lines: dict[int, bytes] = {}
        self._line_digest = cache(lambda line: hashlib.sha256(line).digest())
        self._public = f" {sorted(map(str, top.treat_as_public))}\n".encode()
        self._presets, self._groups, self._denials = _preset_patterns(top), self._own(top), _denials(top)
        self.top = b"".join([top.mode.encode(), self._public, *self._groups.values(), self._denials])

    def own_size(self, scope: Scope) -> int:
        return sum(len(self._line(rule)) for rule in scope.own_in_force) if scope.shared else 0

    def in_full(self, scope: Scope) -> Iterator[bytes]:
        if not scope.shared:
            yield self.top
            return
        # Patterns keep the order in which they first appear, with the presets' before the file's.
        groups = self._presets | _preset_patterns(scope) | self._groups | self._own(scope)
        yield from (scope.mode.encode(), self._public, b"".join(groups.values()))
        yield from (self._denials, _denials(scope))

    def in_short(self, scope: Scope) -> Iterator[bytes]:
        yield f"adds {scope.mode}\n".encode()
        if scope.shared:
            for pattern, group in scope.own_groups.items():
                yield f"{show(pattern)} {len(group.rules)}\n".encode()
                yield from (self._line_digest(self._line(rule)) for rule in group.rules)
            yield _denials(scope)

    def _own(self, scope: Scope) -> dict[Pattern, bytes]:
        groups = scope.own_groups
        return {pattern: b"".join(map(self._line, group.rules)) for pattern, group in groups.items()}

    def _line(self, rule: Rule) -> bytes:
        if id(rule) not in self._lines:
            self._lines[id(rule)] = f"{_rule_line(rule)}\n".encode()
        return self._lines[id(rule)]


def _source_fields(source: Source) -> tuple[object, ...]:
    return source.from_env, source.from_file, source.from_command, source.ttl


def _limits_and_signer(client: Client) -> bytes:
    """Empty unless one of these keys is used, so that a policy without them keeps its hash."""
    limits = [limit and (limit.size, limit.seconds) for limit in (client.upload_limit, client.rate_limit)]
    signed = (signer := client.signer) and (
        signer.key_file,
        signer.subjects and sorted(signer.subjects.patterns),
        sorted(signer.revoked.patterns),
        [_rule_line(rule) for rule in signer.may_grant],
    )
    return f"{limits!a} {signed!a}\n".encode() if signed or any(limits) else b""


def _preset_patterns(scope: Scope) -> dict[Pattern, bytes]:
    return {rule.pattern: b"" for rule in scope.own_allow if rule.origin is Origin.PRESET}


def _denials(scope: Scope) -> bytes:
    return "".join(f"{_denial_line(denial)}\n" for denial in scope.own_deny).encode()


def _denial_line(denial: DenyRule) -> str:
    line = f"{denial.label} {sorted(denial.ports or ())}"
    requests = (sorted(denial.methods or ()), sorted(path.text for path in denial.paths or ()))
    return f"{line} {requests!a}" if denial.decrypts else line


def _rule_line(rule: Rule) -> str:
    credential, limit = next(iter(rule.credentials), None), rule.upload_limit
    # These are added only where they are used, so that a policy without them keeps its hash.
    optional: list[object] = [(each.key, each.fields()) for each in rule.operation_rules]
    if credential and (credential.from_command or credential.placeholder_env):
        optional.append((credential.from_command, credential.ttl, credential.placeholder_env))
    if len(rule.credentials) > 1 or (credential and (credential.query or credential.aws)):
        optional += [
            (astuple(replace(each, strip=frozenset())), sorted(each.strip)) for each in rule.credentials
        ]
    if rule.rate_limit:
        optional.append(("rate_limit", rule.rate_limit.size, rule.rate_limit.seconds))
    if rule.ask:
        optional.append("ask")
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
            *optional,
        )
    )
