import textwrap

import pytest

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.dry_run import dry_run, read_question
from egressguard.policy_file.schema import Flags, read_policy

PRESETS = {
    "open": b"allow: [code.test, api.code.test]",
    "readonly": b"allow: [{host: code.test, methods: [GET]}]",
}


def _load(text, **flags):
    data = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
    return read_policy(data, "policy.yaml", PRESETS, Flags(**flags))


@pytest.fixture
def load():
    return _load


@pytest.fixture
def errors():
    def of(text, **flags):
        with pytest.raises(PolicyError) as caught:
            _load(text, **flags)
        return [str(problem) for problem in caught.value.problems]

    return of


@pytest.fixture
def decide():
    def reason(policy, url, *addresses, client="default", now=0.0, **more):
        """None if allowed."""
        request = read_question(url).request
        return dry_run(policy.scope(client), request, now, [*map(read_host, addresses)], **more)[1].reason

    return reason
