"""What the log says of the settings, the policy and the keys that are in force."""

from dataclasses import asdict
from hashlib import sha256

from egressguard.config.settings import Settings
from egressguard.core.policy.hosts import authority
from egressguard.core.policy.model import Mode, Policy
from egressguard.core.policy.patterns import show
from egressguard.log.record import Record, encode
from egressguard.log.texts import folder_for, keep_text
from egressguard.policy_file.modes import client_modes
from egressguard.tokens.keyring import Keyring

# Pipes and log shippers cut or hold up long lines. So a list of clients that takes more bytes than this is
# kept in a file beside the log.
_LONGEST_CLIENTS = 4096
_FIRST_CLIENTS = 10


def settings_facts(settings: Settings) -> Record:
    """The settings that affect a decision. Each is named here, so that a new one cannot leak a secret."""
    return {
        "allow": list(settings.allow),
        "preset": list(settings.preset),
        "profile_rules": list(settings.profile_rules),
        "report": settings.report,
        "ask": settings.ask,
        "unasked": list(settings.unasked),
        # The command's text may hold a token.
        "ask_command": bool(settings.ask_command),
        "dns": [authority(*server) for server in settings.dns],
        # As text, the store and the parent proxy are without their logins.
        "store": settings.store and str(settings.store),
        "upstream_proxy": settings.upstream_proxy and str(settings.upstream_proxy),
        "upstream_resolves": settings.upstream_resolves,
        "upstream_direct": list(map(show, settings.upstream_direct)),
        "upstream_ca": settings.upstream_ca and str(settings.upstream_ca),
        "limit": asdict(settings.limits),
        "no_why": settings.no_why,
    }


def keep_beside_log(settings: Settings, text: bytes) -> None:
    keep_text(folder_for(settings.log, settings.state), text, settings.log_budget)


def policy_facts(policy: Policy, keyring: Keyring, settings: Settings) -> Record:
    """The fields of a `policy` record that describe a policy in force. It may write a file."""
    modes, keys = client_modes(policy), keyring.fingerprints(policy)
    signers = {name: client.signer.key_file for name, client in policy.clients.items() if client.signer}
    # Those in report mode come first, so that a list which is cut still shows some.
    clients = {
        name: {"mode": str(modes[name]), "keys": keys[signers[name]] if name in signers else []}
        for name in sorted(modes, key=lambda name: modes[name] is not Mode.REPORT)
    }
    facts = {
        "policy": policy.sha256,
        "mode": policy.mode,
        "entries": len(policy.rules),
        "report_clients": sum(mode is Mode.REPORT for mode in modes.values()),
        "clients": clients,
        "clients_sha256": None,
    }
    if len(text := encode(clients)) > _LONGEST_CLIENTS:
        keep_beside_log(settings, text)
        facts["clients"] = dict(list(clients.items())[:_FIRST_CLIENTS])
        facts["clients_sha256"] = sha256(text).hexdigest()
    return facts
