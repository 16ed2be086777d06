"""Whether to suggest allowing a refused host.

The agent chose that host, perhaps hoping for the suggestion.
"""

import shlex
from dataclasses import dataclass

from egressguard.asking.warnings import plain_host, suspicion
from egressguard.config.ports import RAW_SERVICES
from egressguard.core.policy.hosts import authority, is_this_machine
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import WEB_PORTS, DenyRule, Rule
from egressguard.core.policy.verdict import Verdict
from egressguard.log.concern import METADATA, concern
from egressguard.log.parsing import DecisionRecord
from egressguard.policy_file.clients import NAME
from egressguard.tools.authoring.presets import restricting_presets
from egressguard.tools.review.replay import Judge, is_raw, known_client

_METHOD_OR_PATH = (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED)
_FOR_EVERY_SANDBOX = "Every sandbox of this client would get it. To give it to one, use `may_grant`."
REFUSED_PACKAGE = (
    "The entry's `packages` refuses this. If its age is the cause and you trust it, see `except`."
)
_NOT_LISTED = (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED, Reason.ADDRESS_NOT_ALLOWED)
_THIS_MACHINE = (
    "An entry would open a loopback port of the guard's machine. "
    "If the sandbox meant a server of its own, add the host to its NO_PROXY."
)
_NO_ENTRY_HELPS: dict[str | None, str] = {
    Reason.HOST_MISMATCH: "The Host header named another host, as in domain fronting. No entry allows that.",
    Reason.SNI_MISMATCH: "TLS named another host or none, as in domain fronting. No entry allows that.",
    Reason.UPLOAD_LIMIT_EXCEEDED: "If this much is expected, raise `upload_limit`.",
    Reason.RATE_LIMIT_EXCEEDED: "If this many requests are expected, raise `rate_limit`.",
    Reason.STORE_UNAVAILABLE: "The guard could not reach its --store, so it refused what has a limit.",
    Reason.CLIENT_NOT_ALLOWED: "The caller matches none of the policy's `clients`.",
    Reason.AUTHENTICATION_REQUIRED: "The caller sent no token. Clients often try once without it.",
    Reason.INVALID_REQUEST: "The request could not be read. No entry allows that.",
    Reason.TOO_MANY_CONNECTIONS: "A limit of the guard, not the policy: see --limit.",
    Reason.PROTOCOL_NOT_ALLOWED: "The entry does not allow this protocol. WebSockets need `websocket: true`.",
    Reason.METHOD_NOT_ALLOWED: "The entry restricts methods. If this is meant to work, widen its `methods`.",
    Reason.PATH_NOT_ALLOWED: "The entry restricts paths. If this is meant to work, widen its `paths`.",
    Reason.OPERATION_NOT_ALLOWED: "The entry restricts operations. If this is meant to work, list it there.",
    Reason.SECRET_IN_REQUEST: "The request held one of the policy's secrets. Find out what sent it.",
    Reason.ADDRESS_NOT_ALLOWED: "The name led to no address that the policy permits.",
}


def needs_tcp(record: DecisionRecord) -> bool:
    return is_raw(record) or (record.port in RAW_SERVICES and record.path is None)


def obstacle(record: DecisionRecord, verdict: Verdict | None, judge: Judge | None) -> str | None:
    """Why a new entry would be the wrong fix for a refusal.

    `verdict` and `judge` are those of the current policy, if it is known.
    """
    if (host := plain_host(record.host)) and is_this_machine(host) and record.reason in _NOT_LISTED:
        return _THIS_MACHINE
    if kind := concern(record):
        if kind == METADATA:
            return "Cloud metadata, which hands out the machine's credentials. Find out what asked for it."
        return f"Not a public address ({kind}). If it is yours and needed, write an entry for it by hand."
    rule = verdict.rule if verdict else None
    if isinstance(rule, DenyRule):
        return f"Denied on purpose, by `{rule.label}`."
    # A `deny` entry can also have matched a header, which the log does not hold.
    unchanged = judge is not None and record.policy == judge.policy.sha256
    if (record.rule or "").startswith("deny ") and (unchanged or not verdict):
        return f"Denied on purpose, by `{record.rule}`."
    reason = (verdict.reason if verdict else None) or record.reason
    if record.decision == "error":
        return "The policy allowed this, and then the connection failed."
    if reason == Reason.OPERATION_NOT_ALLOWED and record.package:
        return REFUSED_PACKAGE
    if (
        isinstance(rule, Rule)
        and (rule.restricted or rule.addresses)
        and (reason in (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED) or is_raw(record))
    ):
        return f"The entry {rule.label} is restricted, and another would get around it. Edit that entry."
    if record.rule and not rule and (presets := _presets_that_refuse_port(record)):
        return f"The preset {presets} restricts this host. In a profile, only `override: true` lifts that."
    if isinstance(rule, Rule) and rule.ask and reason in _METHOD_OR_PATH:
        return "The entry has `ask: true`, so you can release such a request under --ask."
    if record.reason in _METHOD_OR_PATH and reason not in _METHOD_OR_PATH:
        return "A restricted entry refused this, and is gone. A plain entry would allow more than it did."
    if is_raw(record) and record.decision == "deny" and record.port in WEB_PORTS:
        return "The tunnel held neither TLS nor HTTP. `protocol: tcp` here would weaken the check of names."
    if reason not in (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED) and not (
        is_raw(record) and reason == Reason.PROTOCOL_NOT_ALLOWED
    ):
        return _NO_ENTRY_HELPS.get(reason, "The policy did not cause this.")
    if plain_host(record.host) is None or not record.port:
        return "This is not the name of a real host."
    if str(record.host).endswith(".invalid"):
        return "No such name can exist. `egressguard verify` asks for one in order to be refused."
    if judge and (client := judge.granting_client(record)):
        return (
            f"The `may_grant` of {client} keeps this for the sandboxes whose tokens name it. An entry "
            "would open it to the others too. If this sandbox needs it, name it in the sandbox's token."
        )
    return None


def _presets_that_refuse_port(record: DecisionRecord) -> str:
    host = plain_host(record.host) if record.reason == Reason.PORT_NOT_ALLOWED else None
    return " or ".join(restricting_presets(host)) if isinstance(host, str) else ""


@dataclass(frozen=True, slots=True)
class Advice:
    command: str | None = None
    note: str | None = None


def advise(record: DecisionRecord, verdict: Verdict | None, judge: Judge | None) -> Advice:
    """The `egressguard allow` command for a refusal, or why there is none."""
    if note := obstacle(record, verdict, judge):
        return Advice(note=note)
    policy = judge.policy if judge else None
    host, port = plain_host(record.host), record.port
    client = known_client(policy, record.client) if policy else record.client
    assert host is not None
    words = ["egressguard", "allow", authority(host, port)]
    if needs_tcp(record):
        words += ["--protocol", "tcp"]
    # Name the client, or all other clients would get the host too. A saved page cannot know whether there are
    # others.
    if client and NAME.fullmatch(client) and (not policy or client in policy.clients):
        words += ["--client", client]
    warnings = [suspicion(str(host)), record.sandbox and _FOR_EVERY_SANDBOX]
    return Advice(shlex.join(words), " ".join(filter(None, warnings)) or None)
