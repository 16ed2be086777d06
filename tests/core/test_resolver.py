import asyncio
import os
import time
from ipaddress import ip_address

import pytest

from egressguard.core import resolver
from egressguard.core.policy.hosts import Hostname
from egressguard.core.resolver import servers, shares
from egressguard.core.resolver.system import read_hosts_file, read_resolv_conf
from tests.lab import network
from tests.lab.dns_server import NXDOMAIN, SERVFAIL, SILENCE, DnsServer

PUBLIC = (ip_address(network.PUBLIC),)
FIRST, SECOND = network.MORE_PUBLIC[:2]


def new_resolver(addresses=(network.DNS,), timeout=5):
    return resolver.Resolver([(ip_address(server), 53) for server in addresses], timeout, lambda _: None)


def look_up(names, name):
    async def ask():
        return await names.look_up(Hostname(name), "")

    return asyncio.run(ask())


def admitted(names, name, entry, client):
    try:
        return names.look_up(Hostname(name), entry, client)
    except resolver.LookupFailed:
        return None


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def first(lab):
    """A DNS server of the test's own, beside the lab's."""
    server = DnsServer(FIRST)
    yield server
    server.close()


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
    assert names.known(Hostname("a.test")) == PUBLIC
    monkeypatch.setattr(resolver.time, "monotonic", lambda: after + kept)
    assert names.known(Hostname("a.test")) is None


@pytest.mark.parametrize(
    ("record", "lasting", "timed_out"),
    [(NXDOMAIN, True, False), ([], True, False), (SERVFAIL, False, False), (SILENCE, False, True)],
)
def test_a_failure_says_whether_a_retry_can_help(lab, record, lasting, timed_out):
    lab.dns.records["a.test"] = record
    with pytest.raises(resolver.LookupFailed) as caught:
        look_up(new_resolver(timeout=0.3 if timed_out else 5), "a.test")
    assert (caught.value.lasting, caught.value.timed_out) == (lasting, timed_out)


def test_a_machine_with_no_dns_server_is_told_so(lab, monkeypatch, tmp_path):
    monkeypatch.setattr(resolver, "RESOLV_CONF", tmp_path / "absent")
    with pytest.raises(resolver.LookupFailed, match="no DNS server is set") as caught:
        look_up(new_resolver(()), "a.test")
    assert caught.value.lasting


def test_a_dead_server_is_remembered_and_so_is_its_return(lab, first, monkeypatch):
    async def ask():
        assert await names.look_up(Hostname("a.test"), "") == PUBLIC
        # Were the first server given its turn again, this would take an hour.
        names._servers._first_try = 3600
        assert await asyncio.wait_for(names.look_up(Hostname("b.test"), ""), 20) == PUBLIC
        first.default = lambda _: time.sleep(0.1) or [SECOND]
        for number in range(200):
            if await names.look_up(Hostname(f"n{number}.test"), "") != PUBLIC:
                return lab.dns.asked(f"n{number}.test")
            await asyncio.sleep(0.05)
        return "the first server was never used again"

    monkeypatch.setattr(servers, "FIRST_TRY", 0.05)
    first.default = SILENCE
    names = new_resolver([FIRST, network.DNS], timeout=3600)
    assert asyncio.run(ask()) == []


def test_a_reply_with_another_id_or_question_is_ignored(first):
    def forge(reply):
        forged = reply.replace(PUBLIC[0].packed, ip_address(SECOND).packed)
        return [b"", bytes([forged[0] ^ 1]) + forged[1:], forged.replace(b"\x01a\x04", b"\x01b\x04"), reply]

    first.tamper = forge
    assert look_up(new_resolver([FIRST]), "a.test") == PUBLIC


def test_ports_and_ids_vary(first):
    names = new_resolver([FIRST])
    for number in range(20):
        look_up(names, f"n{number}.test")
    ports, ids = zip(*first.sources, strict=True)
    assert len(set(ports)) > 35 and len(set(ids)) > 35


def test_the_cache_is_bounded(lab, monkeypatch):
    async def flood():
        for name in asked:
            await names.look_up(name, "")

    monkeypatch.setattr(resolver, "MOST_CACHED", 10)
    names, asked = new_resolver(), [Hostname(f"n{number}.test") for number in range(30)]
    asyncio.run(flood())
    assert [name for name in asked if names.known(name)] == asked[-10:]


def test_a_client_has_one_share_however_many_wildcards_it_has(lab):
    async def flood():
        taken = [
            admitted(names, f"n{n}.w{w}.test", f"*.w{w}.test", "a") for w in range(5) for n in range(200)
        ]
        assert [sum(map(bool, taken[start : start + 200])) for start in (0, 200, 400)] == [128, 128, 0]
        assert admitted(names, "other.w0.test", "*.w0.test", "b")

    names = new_resolver([network.BLACK_HOLE])
    asyncio.run(flood())


@pytest.mark.parametrize("options", ["", "use-vc"])
def test_many_flooding_clients_take_neither_the_last_place_nor_the_last_socket(first, monkeypatch, options):
    async def flood():
        at_rest = descriptors()
        wanted = admitted(names, "slow.test", "", "hostile0")
        assert admitted(names, "slow.test", "", "good") is wanted
        floods = [admitted(names, f"n{n}.c{c}.test", "", f"hostile{c}") for c in range(30) for n in range(20)]
        assert sum(1 for each in floods if each and not each.done()) <= 100
        assert await names.look_up(Hostname("good.test"), "", "good") == PUBLIC
        # Over TCP, the server's end of each connection is in this process too.
        assert descriptors() - at_rest <= resolver.MOST_SOCKETS <= 32
        assert await wanted == PUBLIC

    monkeypatch.setenv("RES_OPTIONS", options)
    monkeypatch.setattr(shares, "MOST_IN_ALL", 100)
    first.default = SILENCE
    first.records.update(
        {"good.test": [network.PUBLIC], "slow.test": lambda _: time.sleep(0.2) or [network.PUBLIC]}
    )
    names = new_resolver([network.BLACK_HOLE, FIRST], timeout=30)
    asyncio.run(flood())


def test_a_server_that_closes_after_each_reply_answers_a_burst(first, monkeypatch):
    async def burst():
        return await asyncio.gather(*(names.look_up(Hostname(f"n{n}.test"), "") for n in range(20)))

    monkeypatch.setenv("RES_OPTIONS", "use-vc")
    first.one_reply_a_connection = True
    names = new_resolver([FIRST], timeout=30)
    assert asyncio.run(burst()) == [PUBLIC] * 20
    assert first.sources == []


def test_a_new_resolv_conf_applies_to_names_already_known(first, monkeypatch, tmp_path):
    monkeypatch.setattr(resolver, "RESOLV_CONF", tmp_path / "resolv.conf")
    resolver.RESOLV_CONF.write_text(f"nameserver {network.DNS}\n")
    names = new_resolver(())
    assert look_up(names, "a.test") == PUBLIC
    first.default = [SECOND]
    resolver.RESOLV_CONF.write_bytes(f"\ufeffnameserver {FIRST}\r\n".encode())
    names.refresh()
    assert names.known(Hostname("a.test")) is None
    assert look_up(names, "a.test") == (ip_address(SECOND),)


def test_resolv_conf_as_people_write_it():
    config = read_resolv_conf(
        "nameserver\nnameserver dns.test\nnameserver\t127.1;note\nnameserver fe80::1%lo # note\n"
        "nameserver \0\n#\x85nameserver 10.0.0.9\noptions timeout:x attempts:99 ndots:\noptions use-vc\n"
    )
    assert config.servers == (("127.1", 53), ("fe80::1%lo", 53))
    assert (config.timeout, config.attempts, config.use_tcp) == (5, 5, True)


def test_the_hosts_file_as_people_write_it():
    hosts = read_hosts_file(
        "# note\n\n10.0.0.1\tA.test. b # c\r\nfe80::1%lo a.test\nnonsense d\n10.0.0.1 b\n"
    )
    assert hosts == {
        "a.test": (ip_address("10.0.0.1"), ip_address("fe80::1")),
        "b": (ip_address("10.0.0.1"),),
    }
