import asyncio
import time
from ipaddress import ip_address

import pytest

from egressguard.gate import resolver
from egressguard.policy.hosts import Hostname
from tests.lab import dns_server, network


def new_resolver(servers=(network.DNS,), timeout=5):
    return resolver.Resolver([(ip_address(server), 53) for server in servers], timeout, lambda _: None)


def look_up(names, name):
    async def ask():
        return await names.look_up(Hostname(name), "")

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("ttl", "kept"), [(0, resolver.SHORTEST_TTL), (60, 60), (2**31 - 1, resolver.LONGEST_TTL)]
)
def test_a_ttl_is_clamped(lab, monkeypatch, ttl, kept):
    lab.dns.ttl = ttl
    names = new_resolver()
    before = time.monotonic()
    look_up(names, "a.test")
    after = time.monotonic()
    monkeypatch.setattr(resolver.time, "monotonic", lambda: before + kept - 0.001)
    assert names.known(Hostname("a.test")) == (ip_address(network.PUBLIC),)
    monkeypatch.setattr(resolver.time, "monotonic", lambda: after + kept)
    assert names.known(Hostname("a.test")) is None


def test_a_longer_timeout_waits_for_a_slower_server(lab):
    lab.dns.records["a.test"] = lambda _: time.sleep(2.2) or [network.PUBLIC]
    assert look_up(new_resolver(timeout=12), "a.test") == (ip_address(network.PUBLIC),)


def test_a_lost_query_is_sent_again(lab):
    lab.dns.records["a.test"] = lambda kind: (
        [network.PUBLIC] if lab.dns.asked("a.test").count(kind) > 1 else dns_server.SILENCE
    )
    assert look_up(new_resolver(), "a.test") == (ip_address(network.PUBLIC),)


def test_a_longer_timeout_does_not_wait_longer_for_dead_servers(lab, monkeypatch):
    monkeypatch.setattr(resolver, "FIRST_TRY", 0.1)
    dead = [network.BLACK_HOLE, network.BLACK_HOLE_V6, network.BLACK_HOLE]
    names = new_resolver([*dead, network.DNS], timeout=3600)
    assert look_up(names, "a.test") == (ip_address(network.PUBLIC),)


def test_a_machine_with_no_dns_server_is_told_so(lab, monkeypatch, tmp_path):
    monkeypatch.setattr(resolver, "RESOLV_CONF", tmp_path / "absent")
    with pytest.raises(resolver.LookupFailed, match="no DNS server is set"):
        look_up(new_resolver(servers=()), "a.test")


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
