"""Reasons to think twice before allowing a host. A question shows them, and so does `learn`."""

import re

from egressguard.config.services import SERVICES, SHARED_STORES, lineage
from egressguard.core.policy.hosts import Host, Hostname, read_host
from egressguard.core.policy.model import Scope
from egressguard.core.policy.problems import BadValue
from egressguard.log.concern import INTERNAL_NAMES, METADATA

BARE_ADDRESS = "A bare address: nothing shows whose it is."
SMUGGLED = "The name looks like encoded data, which a look-up alone would carry out."

_WORDS = re.compile(r"[a-z0-9]+")
_DIGITS = re.compile(r"[0-9]+")
_VOWELS = re.compile(r"[aeiouy]")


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


def warnings_for(scope: Scope, host: str, port: int) -> list[str]:
    warnings = [suspicion(host)]
    if kind := INTERNAL_NAMES.get(host):
        what = "Cloud metadata" if kind == METADATA else f"Not a public address ({kind})"
        warnings.append(f"{what}, which a yes does not unlock. Find out what asked for it.")
    # An entry that has this port and still leaves a question can only have run out.
    entries = [rule for group in scope.allow_index.covering(Hostname(host)) for rule in group.rules]
    warnings += [f"The entry {rule.label} has expired." for rule in entries if port in rule.ports][:1]
    if any(rule.addresses for rule in entries):
        warnings.append("Its entry has `addresses`. A yes unlocks none of them, but any public one.")
    return list(filter(None, warnings))
