"""Libraries that are slow to load and that not every guard needs.

The code that uses one imports it in a function. It is loaded here first, before the policy that needs it
comes into force, so that no request waits for it and no tunnel stalls. tests/sandbox/test_run_start.py
holds that a plain run loads none of them, which the benchmark of `run -- true` needs.
"""

from importlib import import_module

from egressguard.config.settings import Settings
from egressguard.core.policy.model import Policy
from egressguard.core.policy.operations import GraphqlRule
from egressguard.core.policy.packages import package_rules


def load_for(settings: Settings, policy: Policy) -> None:
    protocols = [each for rule in policy.written for each in rule.protocols] if policy.decrypts else []
    registries = {each.ecosystem.kind for each in package_rules(protocols)}
    signs_for_aws = policy.decrypts and any(each.aws for rule in policy.rules for each in rule.credentials)
    needed = {
        # Many runs look nothing up, so a run loads this at its first look-up.
        "egressguard.core.resolver.replies": not settings.run,
        # Likewise at its first plain HTTP request.
        "egressguard.decrypt.exchange": policy.decrypts or not settings.run,
        "prometheus_client": settings.admin,
        "egressguard.decrypt.secrets.aws": signs_for_aws,
        "egressguard.decrypt.http2.session": policy.decrypts,
        "egressguard.decrypt.operations.graphql": any(isinstance(each, GraphqlRule) for each in protocols),
        "egressguard.decrypt.packages.filtering": bool(registries),
        "packaging.version": "pypi" in registries,
    }
    for module in filter(needed.get, needed):
        import_module(module)
