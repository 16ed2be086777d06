"""The gate by itself, with a resolver, a clock and a log that the test controls."""

import asyncio
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from egressguard.asking.approvals import Answer, Approvals, Change
from egressguard.asking.plugin import GateQuestions
from egressguard.core.features import Features
from egressguard.core.gate import Gate
from egressguard.core.net.tasks import start
from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.identity import Source
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.request import Content, Request
from egressguard.core.policy.verdict import Need
from egressguard.core.settings import Limits, Upstream
from egressguard.core.wire.attempt import Attempt, Caller, RecordedRefusal
from egressguard.limits.budgets import Budgets
from egressguard.limits.connections import ConnectionLimits
from egressguard.policy_file.schema import Flags, read_policy
from egressguard.tokens.identities import Identities

PUBLIC, PRIVATE, METADATA = map(ip_address, ("11.0.0.1", "10.0.0.1", "169.254.169.254"))


def policy(text):
    return read_policy(text.encode(), "policy.yaml", {}, Flags())


class FakeResolver:
    """It answers each look-up only when the test says so."""

    def __init__(self):
        self.cache, self.asked = {}, {}

    def known(self, name):
        return self.cache.get(name)

    def look_up(self, name, entry, client):
        return self.asked.setdefault(name, asyncio.get_running_loop().create_future())


class FakeLog:
    writable = True

    def __init__(self):
        self.reasons = []

    def decision(self, attempt, client, verdict, policy, cause):
        self.reasons.append(verdict.reason)
        return self.writable


class World:
    def __init__(self, text):
        self.now, self.resolver, self.log = 1000.0, FakeResolver(), FakeLog()
        features = Features(
            Identities(None), self.log, ConnectionLimits(Limits(connections=10)), Budgets(None)
        )
        self.gate = Gate(policy(text), self.resolver, lambda: self.now, Upstream(), features)

    def admit(self, host, inspection=None, **request):
        self.attempt = Attempt(Caller(Source("main", None), "unix:main"))
        self.attempt.request = Request(read_host(host), 443, **request)
        return start(self.gate.admit(self.attempt, None, inspection))


def in_loop(test):
    def run():
        asyncio.run(test())

    return run


async def reason_of(admission):
    with pytest.raises(RecordedRefusal) as caught:
        await admission
    return caught.value.reason


@in_loop
async def test_a_refused_name_is_not_looked_up_even_if_its_addresses_are_known():
    world = World("allow: [a.test]")
    world.resolver.cache["cached.test"] = (PUBLIC,)
    for host in ("b.test", "cached.test", str(METADATA)):
        assert await reason_of(world.admit(host)) == "host_not_allowed"
    assert not world.resolver.asked and world.log.reasons == ["host_not_allowed"] * 3


@in_loop
async def test_a_grant_holds_only_the_addresses_that_pass():
    world = World("allow: [a.test, b.test]")
    admission = world.admit("a.test")
    world.resolver.asked["a.test"].set_result([METADATA, PUBLIC, PRIVATE])
    assert (await admission).addresses == (PUBLIC,)
    world.resolver.cache["b.test"] = (METADATA, PRIVATE)
    assert await reason_of(world.admit("b.test")) == "address_not_allowed"


@in_loop
async def test_what_changes_during_a_look_up_counts():
    for change in ({"policy": policy("allow: []")}, {"now": 2000.0}):
        world = World("allow: [{host: a.test, expires: 1970-01-01T00:20:00Z}]")
        admission = world.admit("a.test")
        vars(world.gate if "policy" in change else world).update(change)
        world.resolver.asked["a.test"].set_result([PUBLIC])
        assert await reason_of(admission) == "host_not_allowed"


@in_loop
async def test_without_a_log_nothing_is_looked_up_or_granted():
    world = World("allow: [a.test, cached.test]")
    world.log.writable, world.resolver.cache["cached.test"] = False, (PUBLIC,)
    for host in ("a.test", "cached.test"):
        assert await reason_of(world.admit(host)) == "log_unavailable"
    assert not world.resolver.asked


@in_loop
async def test_a_body_is_judged_before_the_name_is_looked_up():
    world = World("allow: [{host: a.test, mcp: {tools: [search]}}]")

    def calling(tool):
        async def read():
            await asyncio.sleep(0)
            world.attempt.request.operations = (Operation(Action.TOOL, tool),)

        inspection = SimpleNamespace(prepare=lambda *_: None, read=read)
        return world.admit("a.test", inspection, method="POST", path="/mcp", secure=True)

    assert await reason_of(calling("drop")) == "operation_not_allowed" and not world.resolver.asked
    world.resolver.cache["a.test"] = (PUBLIC,)
    assert await reason_of(calling("drop")) == "operation_not_allowed"
    assert (await calling("search")).addresses == (PUBLIC,)


@in_loop
async def test_an_approval_counts_like_an_entry_until_it_ends():
    world, approvals, revoked = World("deny: [denied.test]"), Approvals(), []

    async def approve(subject, attempt):
        approvals.apply(Change(subject, Answer(True, "test", until=1060), []))

    world.gate.features.questions = GateQuestions(SimpleNamespace(approvals=approvals, hold=approve))
    world.resolver.cache |= {"new.test": (PUBLIC,), "inside.test": (PRIVATE,), "denied.test": (PUBLIC,)}
    assert await reason_of(world.admit("inside.test")) == "address_not_allowed"
    assert await reason_of(world.admit("denied.test")) == "host_not_allowed"
    transfer = world.gate.open(await world.admit("new.test"), revoked.append)
    for world.now, expected in ((1059, []), (1060, ["host_not_allowed"])):
        world.gate.recheck(transfer)
        assert [refusal.reason for refusal in revoked] == expected


@in_loop
async def test_nobody_is_asked_about_a_host_that_is_removed_while_its_request_waits():
    world, asked = World("allow: [a.test]"), []

    async def hold(subject, attempt):
        asked.append(subject)

    world.gate.features.questions = GateQuestions(SimpleNamespace(approvals=Approvals(), hold=hold))
    admission = world.admit("a.test")
    world.gate.policy = policy("allow: []")
    world.resolver.asked["a.test"].set_result([PUBLIC])
    assert await reason_of(admission) == "host_not_allowed" and not asked


@pytest.mark.parametrize(
    ("entry", "content", "passes"),
    [
        ("a.test", Content.TLS, True),
        ("a.test", Content.RAW, False),
        ("{host: a.test, ports: [443], protocol: tcp}", Content.RAW, True),
        ("{host: a.test, inspect: true}", Content.TLS, False),
        ("{host: a.test, inspect: true}", Content.DECRYPTED, True),
    ],
)
def test_an_open_tunnel_is_judged_with_what_it_holds(entry, content, passes):
    known = Known(addresses=[PUBLIC], content=content)
    assert (
        decide(policy(f"allow: [{entry}]").top, Request(read_host("a.test"), 443), 0, known).passes == passes
    )


def test_the_decision_asks_for_one_thing_at_a_time_and_its_verdict_is_frozen():
    scope, request = policy("allow: [a.test]").top, Request(read_host("a.test"), 80, "GET", "/")
    steps = (Known(unread=True), Known(), Known(addresses=[PUBLIC]))
    assert [decide(scope, request, 0, known).need for known in steps] == [Need.BODY, Need.ADDRESSES, None]
    verdict = decide(scope, Request(read_host("b.test"), 80), 0, Known(may_ask=True))
    assert verdict.need is Need.APPROVAL and not verdict.passes
    with pytest.raises(AttributeError):
        verdict.decision = "allow"
