"""The policy of a run, as its guard will load it."""

from dataclasses import replace

from egressguard.config.places import default_policy
from egressguard.core.policy.model import DEFAULT_CLIENT, Policy
from egressguard.core.policy.problems import PolicyError
from egressguard.decrypt.secrets.reading import missing_secrets
from egressguard.jail.guard import listener_for
from egressguard.jail.options import Options
from egressguard.policy_file.loading import REFUSE_EVERYTHING, load_policy, policy_from
from egressguard.policy_file.schema import Flags


def load_run_policy(options: Options) -> Policy:
    """Raises PolicyError."""
    if options.guard:
        # Only that guard knows its policy.
        return policy_from(REFUSE_EVERYTHING, str(options.guard))
    path, flags = options.policy_file, Flags(options.allowed(), options.report, options.profile_rules)
    if options.policy is None and not default_policy().exists():
        return policy_from(REFUSE_EVERYTHING, str(path), flags)
    policy = load_policy(path, flags)
    if problems := missing_secrets(policy, path.parent):
        raise PolicyError(problems)
    return policy


def with_client(options: Options, policy: Policy) -> Options:
    """Names the client that the jail is, so that our advice opens a host to it alone. Raises BadValue."""
    if options.client or not policy.clients:
        return options
    listener = listener_for(policy, None)
    named = (client.name for client in policy.clients.values() if listener in client.listeners)
    return replace(options, client=next(named, DEFAULT_CLIENT))
