import asyncio
import time
from ipaddress import ip_address

import pytest

from egressguard.gate import resolver
from egressguard.policy.hosts import Hostname
from tests.lab import dns_server, network


def new_resolver():
    return resolver.Resolver([(ip_address(network.DNS), 53)], 5, lambda _: None)


@pytest.mark.parametrize(
    ("ttl", "kept"), [(0, resolver.SHORTEST_TTL), (60, 60), (2**31 - 1, resolver.LONGEST_TTL)]
)
def test_a_ttl_is_clamped(lab, monkeypatch, ttl, kept):
    async def look_up():
        await names.look_up(Hostname("a.test"), "")

    lab.dns.ttl = ttl
    names = new_resolver()
    before = time.monotonic()
    asyncio.run(look_up())
    after = time.monotonic()
    monkeypatch.setattr(resolver.time, "monotonic", lambda: before + kept - 0.001)
    assert names.known(Hostname("a.test")) == (ip_address(network.PUBLIC),)
    monkeypatch.setattr(resolver.time, "monotonic", lambda: after + kept)
    assert names.known(Hostname("a.test")) is None


def test_the_cache_is_bounded(lab, monkeypatch):
    async def flood():
        for name in asked:
            await names.look_up(name, "")

    monkeypatch.setattr(resolver, "MOST_CACHED", 10)
    names, asked = new_resolver(), [Hostname(f"n{number}.test") for number in range(30)]
    asyncio.run(flood())
    assert [name for name in asked if names.known(name)] == asked[-10:]


def test_look_ups_in_flight_are_bounded_for_each_entry_and_in_all(lab, monkeypatch):
    async def flood():
        outcomes = []
        for number, entry in enumerate("aaabbc"):
            lab.dns.records[f"n{number}.test"] = dns_server.SILENCE
            try:
                outcomes.append(bool(names.look_up(Hostname(f"n{number}.test"), entry)))
            except resolver.LookupFailed:
                outcomes.append(False)
        return outcomes

    monkeypatch.setattr(resolver, "MOST_IN_FLIGHT", 4)
    monkeypatch.setattr(resolver, "MOST_IN_FLIGHT_FOR_ONE_ENTRY", 2)
    names = new_resolver()
    assert asyncio.run(flood()) == [True, True, False, True, True, False]


def test_the_hosts_file_as_people_write_it():
    hosts = resolver.read_hosts_file(
        "# note\n\n10.0.0.1\tA.test. b # c\r\nfe80::1%lo a.test\nnonsense d\n10.0.0.1 b\n"
    )
    assert hosts == {
        "a.test": (ip_address("10.0.0.1"), ip_address("fe80::1")),
        "b": (ip_address("10.0.0.1"),),
    }
