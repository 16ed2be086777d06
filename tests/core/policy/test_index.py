from ipaddress import IPv4Address, IPv6Address, ip_network

from hypothesis import given, settings
from hypothesis import strategies as st

from egressguard.core.policy.hosts import Hostname
from egressguard.core.policy.index import HostIndex
from egressguard.core.policy.patterns import Wildcard

names = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=4).map(".".join).map(Hostname)
addresses = st.builds(
    lambda kind, number: kind(number), st.sampled_from([IPv4Address, IPv6Address]), st.integers(0, 31)
)
networks = st.builds(
    lambda address, bits: ip_network((address, address.max_prefixlen - bits), False),
    addresses,
    st.integers(0, 5),
)
patterns = st.one_of(names, names.map(lambda name: Wildcard(f"*.{name}")), networks)


def matches(pattern, host):
    if isinstance(pattern, str) != isinstance(host, str):
        return False
    if isinstance(pattern, Wildcard):
        return host.endswith(pattern[1:])
    return pattern == host if isinstance(pattern, str) else host in pattern


def breadth(pattern):
    if isinstance(pattern, str):
        return (isinstance(pattern, Wildcard), -len(pattern))
    return (False, pattern.num_addresses)


@settings(max_examples=400)
@given(st.sets(patterns, max_size=25), st.lists(st.one_of(names, addresses), min_size=1, max_size=8))
def test_the_index_agrees_with_a_linear_scan(listed, hosts):
    index = HostIndex({pattern: pattern for pattern in listed})
    for host in hosts:
        expected = sorted((pattern for pattern in listed if matches(pattern, host)), key=breadth)
        assert index.covering(host) == expected
        for position, pattern in enumerate(expected):
            assert index.wider_than(pattern) == expected[position + 1 :]
