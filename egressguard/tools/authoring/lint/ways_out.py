"""Model APIs and code hosts that nothing narrows. This is advice: it does not fail `check --strict`."""

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.model import Policy
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.request import Request
from egressguard.core.policy.rules import Origin, Rule
from egressguard.policy_file.dry_run import dry_run
from egressguard.tools.authoring.lint.coverage import scopes_with_origin

_UNREADABLE = (Operation(Action.UNREADABLE, "anything"),)
# What an agent can do, and the key that stops it.
_MODEL = ("have the provider fetch any URL", "model_api")
_GIT = ("push to any branch that its token reaches", "git")
_GRAPHQL = ("run any mutation, such as one that publishes data", "graphql")
_PUSH = "/owner/repository.git/git-receive-pack"
_HOSTS = {
    "api.anthropic.com": (_MODEL, "/v1/messages", "anthropic-strict"),
    "api.openai.com": (_MODEL, "/v1/responses", "openai-strict"),
    "chatgpt.com": (_MODEL, "/backend-api/codex/responses", "openai-strict"),
    "generativelanguage.googleapis.com": (_MODEL, "/v1beta/models/model:generateContent", "gemini-strict"),
    "cloudcode-pa.googleapis.com": (_MODEL, "/v1internal:generateContent", "gemini-strict"),
    "github.com": (_GIT, _PUSH, "github-strict"),
    "api.github.com": (_GRAPHQL, "/graphql", "github-strict"),
    "gitlab.com": (_GIT, _PUSH, None),
    "bitbucket.org": (_GIT, _PUSH, None),
    "codeberg.org": (_GIT, _PUSH, None),
}


def advice(policy: Policy, now: float) -> list[Problem]:
    found = []
    for scope, _ in scopes_with_origin(policy):
        for host, ((risk, key), path, preset) in _HOSTS.items():
            # Every rule for operations refuses an unreadable request. If this one passes, the host has no
            # such rule.
            request = Request(Hostname(host), 443, "POST", path, secure=True, operations=_UNREADABLE)
            verdict = dry_run(scope, request, now, enforce=True)[1]
            if verdict.passes and isinstance(rule := verdict.rule, Rule):
                remedies = [f"use the preset `{preset}`"] if preset else []
                remedies += [] if rule.origin is Origin.PRESET and preset else [f"add `{key}` to the entry"]
                message = f"nothing narrows {host}, so an agent can {risk}"
                found.append(Problem(rule.place, message, f"To close that, {' or '.join(remedies)}"))
    return list(dict.fromkeys(found))
