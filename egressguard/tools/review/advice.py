"""Whether to offer a refused destination to the operator. The agent chose it, perhaps to be offered."""

import re
import shlex
from dataclasses import dataclass

from egressguard.config.ports import RAW_SERVICES
from egressguard.core.policy.hosts import Host, authority, read_host
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.rules import WEB_PORTS, DenyRule, Rule
from egressguard.core.policy.verdict import Verdict
from egressguard.log.concern import METADATA, concern
from egressguard.log.parsing import DecisionRecord
from egressguard.policy_file.clients import NAME
from egressguard.tools.authoring.lint.services import SERVICES, SHARED_STORES, lineage
from egressguard.tools.review.replay import is_raw, known_client

BARE_ADDRESS = "A bare address: nothing shows whose it is."
SMUGGLED = "The name looks like encoded data, which a look-up alone would carry out."

_WORDS = re.compile(r"[a-z0-9]+")
_DIGITS = re.compile(r"[0-9]+")
_VOWELS = re.compile(r"[aeiouy]")
_OF_A_RESTRICTED_ENTRY = (Reason.METHOD_NOT_ALLOWED, Reason.PATH_NOT_ALLOWED)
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


def looks_smuggled(name: str) -> bool:
    """Hex, base32 and the like. Data written as ordinary words passes for a name."""
    if len(name) > 100 or name.count(".") >= 8:
        return True
    return any(len(word) >= 16 and _is_gibberish(word) for word in _WORDS.findall(name))


def _is_gibberish(word: str) -> bool:
    numbers = _DIGITS.findall(word)
    mostly_digits = 2 * sum(map(len, numbers)) > len(word)
    return len(word) >= 32 or len(numbers) >= 3 or mostly_digits or 5 * len(_VOWELS.findall(word)) < len(word)


def plain_host(text: str | None) -> Host | None:
    """The host, if it is spelled as the guard would, and could not be taken for a flag."""
    try:
        host = read_host(text or "")
    except BadValue:
        return None
    return host if str(host) == text and not text.startswith("-") else None


def needs_tcp(record: DecisionRecord) -> bool:
    return is_raw(record) or (record.port in RAW_SERVICES and record.path is None)


def obstacle(record: DecisionRecord, verdict: Verdict | None) -> str | None:
    """Why adding an entry is not the answer to a refusal. `verdict` is today's, where the policy is known."""
    if kind := concern(record):
        if kind == METADATA:
            return "Cloud metadata, which hands out the machine's credentials. Find out what asked for it."
        return f"Not a public address ({kind}). If it is yours and needed, write an entry for it by hand."
    rule = verdict.rule if verdict else None
    if isinstance(rule, DenyRule) or (not verdict and (record.rule or "").startswith("deny ")):
        return f"Denied on purpose, by `{rule.label if rule else record.rule}`."
    reason = (verdict.reason if verdict else None) or record.reason
    if record.decision == "error":
        return "The policy allowed this, and then the connection failed."
    if (
        isinstance(rule, Rule)
        and (rule.restricted or rule.addresses)
        and (reason in (Reason.HOST_NOT_ALLOWED, Reason.PORT_NOT_ALLOWED) or is_raw(record))
    ):
        return f"The entry {rule.label} is restricted, and another would get around it. Edit that entry."
    if record.reason in _OF_A_RESTRICTED_ENTRY and reason not in _OF_A_RESTRICTED_ENTRY:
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
    return None


def suspicion(host: str) -> str | None:
    """Why to think twice about a host that an entry could allow."""
    if not isinstance(plain_host(host), str):
        return BARE_ADDRESS
    if service := next((SERVICES[domain] for domain in lineage(host) if domain in SERVICES), None):
        return f"This is {service}, through which an agent can send data to anyone."
    if host in SHARED_STORES:
        return "This holds every customer's storage. Restrict its entry with `methods` or `paths`."
    if "xn--" in host:
        return "An international name, which may imitate a familiar one."
    return SMUGGLED if looks_smuggled(host) else None


@dataclass(frozen=True, slots=True)
class Advice:
    command: str | None = None
    note: str | None = None


def advise(record: DecisionRecord, verdict: Verdict | None, policy: Policy | None) -> Advice:
    """The `egressguard allow` command for a refusal, or why there is none."""
    if note := obstacle(record, verdict):
        return Advice(note=note)
    host, port = plain_host(record.host), record.port
    client = known_client(policy, record.client) if policy else record.client
    assert host is not None
    words = ["egressguard", "allow", authority(host, port)]
    if needs_tcp(record):
        words += ["--protocol", "tcp"]
    # A saved page cannot know whether there are other clients, who would get the host too.
    if client and NAME.fullmatch(client) and (not policy or client in policy.clients):
        words += ["--client", client]
    return Advice(shlex.join(words), suspicion(str(host)))
