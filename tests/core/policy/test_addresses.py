from ipaddress import ip_address

import pytest

from egressguard.core.policy.addresses import Machine, classify

METADATA = """169.254.169.254 169.254.170.2 169.254.170.23 169.254.42.42 169.254.169.252 168.63.129.16
    100.100.100.200 192.0.0.192 fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:42::42
    fd00:a9fe:a9fe::1 fe80::a9fe:a9fe 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe:: ::a9fe:a9fe
    100.96.0.96 100.80.80.80 169.254.0.23 fd00:100::100:200"""
CLASSES = {
    "public": """
        1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0
        168.63.129.17 198.17.255.255 198.20.0.0 223.255.255.255 2a00:11::1 2001:200::1
        64:ff9b::101:101 2a00::5efe:101:101""",
    "private": """
        10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1 100.64.0.1 fd12::1
        2a00::5efe:a00:1""",
    "loopback": "127.0.0.1 127.255.255.254 ::1 64:ff9b::7f00:1",
    "link_local": "169.254.0.1 fe80::1",
    "metadata": METADATA,
    "reserved": """
        0.0.0.0 0.1.2.3 192.0.0.1 192.0.2.1 192.88.99.1 198.18.0.1 198.51.100.1 203.0.113.1
        224.0.0.1 240.0.0.1 255.255.255.255 :: ::101:101 ::ffff:0:101:101 64:ff9b:1::1:101:101
        100::1 2001::1 2001:2::1 2001:db8::1 2002:101:101:: 3fff::1 5f00::1 fec0::1 ff02::1""",
}


@pytest.mark.parametrize("kind", CLASSES)
def test_each_address_has_its_class_plain_and_mapped(kind):
    for text in CLASSES[kind].split():
        assert classify(ip_address(text)) == kind, text
        if ":" not in text:
            assert classify(ip_address(f"::ffff:{text}")) == kind, text


def test_no_range_unlocks_a_metadata_endpoint_and_its_exact_address_does(load, decide):
    ranges = '[0.0.0.0/1, 128.0.0.0/1, "::/1", "8000::/1"]'
    broad = load(f"{{allow: [{{host: a.test, addresses: {ranges}}}, {{host: 128.0.0.0/1}}]}}")
    public = load(f"{{allow: [a.test], treat_as_public: {ranges}}}")
    assert decide(broad, "a.test", "10.0.0.1") is decide(public, "a.test", "10.0.0.1") is None
    for text in [*METADATA.split(), "127.0.0.1", "0.0.0.0", "::", "169.254.0.1"]:
        assert decide(broad, "a.test", text) == decide(public, "a.test", text) == "address_not_allowed", text
        assert decide(load(f'allow: [{{host: a.test, addresses: ["{text}"]}}]'), "a.test", text) is None, text
    assert decide(broad, "169.254.169.254") == "host_not_allowed"


def test_a_denied_range_holds_inside_ipv6_too(load, decide):
    policy = load("{allow: [a.test], deny: [11.0.0.0/24, '12.0.0.1:443']}")
    for text in ("11.0.0.1", "64:ff9b::b00:1", "2a00::5efe:b00:1", "12.0.0.1"):
        assert decide(policy, "a.test", text) == "address_not_allowed"
    assert decide(policy, "http://a.test", "12.0.0.1") is None


def test_the_guards_own_addresses_are_not_public_and_its_listeners_never_pass(load, decide):
    own, anywhere = ip_address("11.9.9.9"), ip_address("0.0.0.0")
    machine = Machine(frozenset({own}), frozenset({(anywhere, 443)}))
    policy = load(
        "{allow: [a.test, {host: b.test, addresses: [11.9.9.9, 127.0.0.9]}], treat_as_public: [11.0.0.0/8]}"
    )
    assert decide(policy, "http://a.test", "11.9.9.9", machine=machine) == "address_not_allowed"
    for text in ("11.9.9.9", "127.0.0.9"):
        assert decide(policy, "http://b.test", text, machine=machine) is None
        assert decide(policy, "https://b.test", text, machine=machine) == "address_not_allowed"


def test_addresses_means_inside_only(load, decide):
    policy = load("allow: [{host: a.test, addresses: [10.0.0.0/24]}, {host: 10.0.1.0/24}, b.test]")
    assert decide(policy, "a.test", "10.0.0.5") is decide(policy, "10.0.1.5") is None
    assert (
        decide(policy, "a.test", "11.0.0.1") == decide(policy, "b.test", "10.0.1.5") == "address_not_allowed"
    )
