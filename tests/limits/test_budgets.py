"""Which entries share a meter."""

import time

import pytest

from egressguard.core.policy.identity import Identity
from egressguard.core.wire.attempt import Refusal
from egressguard.limits.budgets import Budgets
from egressguard.policy_file.loading import policy_from

POLICY = b"""
allow:
  - {host: a.test, methods: [POST], upload_limit: 1KB/day, override: true}
  - {host: a.test, methods: [GET], upload_limit: 1MB/minute, override: true}
"""


def test_an_entry_with_a_short_window_does_not_empty_its_neighbours_long_one(monkeypatch):
    policy, budgets, who = policy_from(POLICY, "policy"), Budgets(None), Identity("default", "default")
    daily, brief = policy.rules
    assert budgets.of(policy, who, daily).charge(1000, whole=True) == 1000
    later = time.monotonic() + 120
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert budgets.of(policy, who, brief).charge(1, whole=True) == 1
    with pytest.raises(Refusal, match="upload_limit_exceeded"):
        budgets.of(policy, who, daily).charge(500, whole=True)
