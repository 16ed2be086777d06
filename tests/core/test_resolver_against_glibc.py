"""Each network here is one where glibc resolves the name. `getent` shows that, and we must do so too."""

import asyncio
import itertools
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest

from egressguard.core import resolver
from egressguard.core.policy.hosts import Hostname
from tests.lab import network, programs
from tests.lab.dns_server import LAME, NXDOMAIN, REFUSED, SERVFAIL, SILENCE, DnsServer

V4, V6 = network.PUBLIC, network.PUBLIC_V6
UNROUTED_V4, UNROUTED_V6 = "11.200.0.1", "2a00:200::1"
MANY = [V4, *(f"11.1.0.{last}" for last in range(60))]
CLOSED_PORT = None


def late(seconds, record, only=None):
    return lambda kind: time.sleep(seconds if only in (None, kind) else 0) or record


def at_first(failure, record, only=None):
    """The first query of each type fails."""
    counts = {"A": itertools.count(), "AAAA": itertools.count()}
    return lambda kind: failure if only in (None, kind) and next(counts[kind]) == 0 else record


def server(record=(V4,), **settings):
    return {"default": record} | settings


def bare_refusal(reply):
    return [reply[:4] + bytes(8)]


def networks():
    """For each: the servers in order, the other text of resolv.conf, and an address that must be found."""
    aliases = [f"c{number}.test." for number in range(20)]
    return {
        "A lost once, no IPv6": (
            [server(at_first(SILENCE, [V4, UNROUTED_V6], "A"))],
            b"options timeout:1",
            V4,
        ),
        "A late, no IPv6": ([server(late(1.3, [V4, UNROUTED_V6], "A"))], b"", V4),
        "AAAA late, no IPv4": ([server(late(1.3, [UNROUTED_V4, V6], "AAAA"))], b"", V6),
        "AAAA does not exist": ([server(lambda kind: NXDOMAIN if kind == "AAAA" else [V4])], b"", V4),
        "one slow server": ([server(late(3.2, [V4]))], b"", V4),
        "two slow servers": ([server(late(2.3, [V4])), server(late(2.3, [V4]))], b"", V4),
        "a slow private zone first": ([server(late(1.5, [V4])), server(NXDOMAIN)], b"", V4),
        "two dead servers first": ([server(SILENCE), server(SILENCE), server()], b"options timeout:1", V4),
        "a closed port first": ([CLOSED_PORT, server()], b"", V4),
        "failing servers first": ([server(SERVFAIL), server(REFUSED), server()], b"", V4),
        "a lame server first": ([server(LAME), server()], b"", V4),
        "a bare refusal first": ([server(REFUSED, tamper=bare_refusal), server()], b"options timeout:1", V4),
        "one failure": ([server(at_first(SERVFAIL, [V4]))], b"", V4),
        "Latin-1 in a comment": ([server()], b"# r\xe9seau", V4),
        "malformed lines": (
            [server()],
            b"nameserver 10.0.0.300\nnameserver\ndomain\nsearch ..\nsortlist x",
            V4,
        ),
        "use-vc": ([server(udp=False)], b"options use-vc", V4),
        "use-vc, a closed port first": ([CLOSED_PORT, server(udp=False)], b"options use-vc", V4),
        "truncation": ([server(MANY)], b"", V4),
        "edns0 where TCP is closed": ([server(MANY, tcp=False)], b"options edns0", V4),
        "a long chain of aliases": ([server([*aliases, V4])], b"", V4),
        "bytes after the reply": ([server(tamper=lambda reply: [reply + b"junk"])], b"", V4),
        "a wrong count of extra records": ([server(tamper=lambda r: [r[:11] + b"\x01" + r[12:]])], b"", V4),
    }


@pytest.fixture(scope="module")
def outcomes(whole_lab, tmp_path_factory):
    """For each network: glibc's addresses and seconds, then ours. They all wait at the same time."""
    getent, unshare, folder = (
        programs.need("getent"),
        programs.need("unshare"),
        tmp_path_factory.mktemp("dns"),
    )
    addresses = (f"127.53.0.{last}" for last in itertools.count(1))
    started = []

    def set_up(name):
        listed, text, _ = networks()[name]
        for settings in listed:
            address = next(addresses)
            text += f"\nnameserver {address}\n".encode()
            if settings is not CLOSED_PORT:
                started.append(
                    DnsServer(address, udp=settings.pop("udp", True), tcp=settings.pop("tcp", True))
                )
                vars(started[-1]).update(settings)
        (path := folder / next(addresses)).write_bytes(text)
        return path

    def ask_glibc(path):
        script = f'mount --bind "$0" /etc/resolv.conf && exec {getent} ahosts --no-addrconfig a.test.'
        began = time.monotonic()
        printed = subprocess.run([unshare, "-m", "sh", "-c", script, path], capture_output=True, text=True)
        return {ip_address(line.split()[0]) for line in printed.stdout.splitlines()}, time.monotonic() - began

    async def ask_ours(path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(resolver, "RESOLV_CONF", path)
            names = resolver.Resolver([], 5, lambda _: None)
        began = time.monotonic()
        try:
            found = set(await names.look_up(Hostname("a.test"), ""))
        except resolver.LookupFailed as failure:
            found = {str(failure)}
        return found, time.monotonic() - began

    async def ask_all(paths):
        return await asyncio.gather(*map(ask_ours, paths))

    theirs, ours = ([set_up(name) for name in networks()] for _ in range(2))
    with ThreadPoolExecutor(len(theirs)) as pool:
        from_glibc = pool.map(ask_glibc, theirs)
        results = zip(from_glibc, asyncio.run(ask_all(ours)), strict=True)
    yield dict(zip(networks(), results, strict=True))
    for each in started:
        each.close()


@pytest.mark.parametrize("name", networks())
def test_we_resolve_where_glibc_does(outcomes, name):
    (theirs, their_seconds), (ours, our_seconds) = outcomes[name]
    print(f"{name}: glibc {their_seconds:.2f} s, egressguard {our_seconds:.2f} s")
    assert ip_address(networks()[name][2]) in theirs & ours
    assert ours <= theirs
