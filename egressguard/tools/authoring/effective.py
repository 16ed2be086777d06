"""The policy in force, entry by entry, with where each came from."""

from collections.abc import Iterator

from egressguard.core.policy.model import DEFAULT_CLIENT, Client, Policy, Scope
from egressguard.core.policy.packages import package_rules
from egressguard.core.policy.patterns import show
from egressguard.core.policy.rules import WEB_PORTS, Credential, DenyRule, Limit, Rule
from egressguard.core.policy.text import printable
from egressguard.policy_file.logins import login_fields
from egressguard.tools.authoring.editing.spelling import Fields, entry_text, time_text, value_text

_WINDOWS = {60: "minute", 3600: "hour", 86400: "day"}


def fields_of(rule: Rule | DenyRule) -> Fields:
    """The rule in the policy file's own keys. A credential is only where its secret is kept."""
    fields: Fields = {"host": show(rule.pattern), "ports": sorted(rule.ports or ())}
    requests: Fields = {
        "methods": sorted(rule.methods or ()),
        "paths": [path.text for path in rule.paths or ()],
    }
    if isinstance(rule, DenyRule):
        fields |= requests
    else:
        credentials = list(map(_credential_fields, rule.credentials))
        fields |= {
            "protocol": rule.raw_tcp and "tcp",
            "addresses": [show(network) for network in rule.addresses or ()],
            **requests,
            "ask": rule.ask,
            "websocket": rule.websocket,
            "inspect": rule.inspect,
            **_limits(rule.upload_limit, rule.rate_limit),
            "credential": credentials[0] if len(credentials) == 1 else credentials,
            "expires": rule.expires is not None and time_text(rule.expires),
            "override": rule.override,
        }
    # A rule for operations restricts the entry even if it is empty.
    narrowing = rule.operation_rules if isinstance(rule, Rule) else ()
    return (
        _given(fields) | {each.key: _given(each.fields()) for each in narrowing} | _given({"note": rule.note})
    )


def _credential_fields(credential: Credential) -> Fields:
    fields: Fields = {
        "header": credential.header,
        "query": credential.query,
        "format": credential.format,
        "username": credential.username,
        "from_env": credential.from_env,
        "from_file": credential.from_file,
        "from_command": list(credential.from_command or ()),
        "ttl": credential.from_command and f"{credential.ttl:.3f}".rstrip("0").rstrip(".") + "s",
        "placeholder_env": credential.placeholder_env,
    }
    if aws := credential.aws:
        fields = {"aws_sigv4": {"service": aws.service, "region": aws.region}}
    return _given(fields | {"strip": sorted(credential.strip)})


def _limits(upload: Limit | None, rate: Limit | None) -> Fields:
    return {
        "upload_limit": upload and f"{upload.size}B/{_WINDOWS[upload.seconds]}",
        "rate_limit": rate and f"{rate.size}/{_WINDOWS[rate.seconds]}",
    }


def _client_fields(client: Client | None) -> Fields:
    """Its limits, and what goes with `signed_by`."""
    fields = _limits(client.upload_limit, client.rate_limit) if client else {}
    if client and (signer := client.signer):
        fields |= {
            "signed_by": signer.key_file,
            "subjects": signer.subjects and sorted(signer.subjects.patterns),
            "revoked": sorted(signer.revoked.patterns),
            "may_grant": list(map(fields_of, signer.may_grant)),
        }
    return _given(fields)


def _secret_fields(policy: Policy) -> list[Fields]:
    return [
        _given({"from_env": each.source.from_env, "from_file": each.source.from_file})
        | _given({"except": list(map(show, each.exceptions))})
        for each in policy.secrets
        if not each.of_credential
    ]


def _logins(policy: Policy) -> Fields:
    return {login.name: login_fields(login) for login in policy.logins}


def _given(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value}


def describe(rule: Rule | DenyRule) -> str:
    fields = fields_of(rule)
    if isinstance(rule, Rule) and rule.ports == WEB_PORTS:
        del fields["ports"]
    return entry_text(fields)


def _states(scope: Scope, now: float) -> Iterator[tuple[Rule, str]]:
    kept = {id(rule) for rule in scope.allow}
    for rule in scope.written:
        if id(rule) not in kept:
            yield rule, "replaced"
        else:
            yield rule, "expired" if rule.expires is not None and rule.expires <= now else "in_force"


def _sections(policy: Policy, only: str | None) -> Iterator[tuple[str, Client | None, Scope]]:
    for name in [only] if only else policy.clients or [DEFAULT_CLIENT]:
        yield name, policy.clients.get(name), policy.scope(name)


def _sources(client: Client | None) -> list[str]:
    if client is None:
        return []
    return [*map(show, client.networks), *(f"listener:{name}" for name in sorted(client.listeners))]


def effective_json(policy: Policy, only: str | None, now: float) -> dict[str, object]:
    def placed(rule: Rule | DenyRule) -> Fields:
        return fields_of(rule) | {"file": rule.place.file, "line": rule.place.line}

    return {
        name: {
            "from": _sources(client),
            "token": bool(client and client.needs_token),
            **_client_fields(client),
            "mode": scope.mode,
            "allow": [placed(rule) | {"state": state} for rule, state in _states(scope, now)],
            "deny": [placed(rule) for rule in scope.deny],
            "treat_as_public": [show(network) for network in scope.treat_as_public],
            **({"secrets": _secret_fields(policy)} if policy.secrets else {}),
            **({"logins": _logins(policy)} if policy.logins else {}),
        }
        for name, client, scope in _sections(policy, only)
    }


def effective_lines(policy: Policy, only: str | None, now: float) -> Iterator[str]:
    for name, client, scope in _sections(policy, only):
        known_by = _sources(client) + (["a token"] if client and client.needs_token else [])
        if policy.clients:
            yield f"# client {name}" + (f" ({', '.join(known_by)})" if known_by else "")
        for key, value in _client_fields(client).items():
            yield printable(f"# {key}: {value_text(value)}")
        yield f"mode: {scope.mode}"
        yield "allow:" if scope.written else "allow: []"
        for rule, state in _states(scope, now):
            if state == "in_force" and any(each.index_at for each in package_rules(rule.protocols)):
                yield printable(f"  # downloads only, by `files`: {describe(rule)}  # {rule.place}")
            elif state == "in_force":
                yield printable(f"  - {describe(rule)}  # {rule.place}")
            else:
                yield printable(f"  # {state}: {describe(rule)}  # {rule.place}")
        yield "deny:" if scope.deny else "deny: []"
        yield from (printable(f"  - {describe(rule)}  # {rule.place}") for rule in scope.deny)
        if scope.treat_as_public:
            yield f"treat_as_public: [{', '.join(map(show, scope.treat_as_public))}]"
        yield ""
    if policy.secrets:
        yield f"secrets: {value_text(_secret_fields(policy))}"
    if policy.logins:
        yield f"logins: {value_text(_logins(policy))}"
    if policy.clients and DEFAULT_CLIENT not in policy.clients:
        yield "# A caller that matches no client is refused."
