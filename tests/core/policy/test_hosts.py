import socket
from ipaddress import IPv4Address, ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressguard.core.policy.hosts import Hostname, authority, read_authority, read_host
from egressguard.core.policy.problems import BadValue


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("API.Example.COM.", "api.example.com"),
        ("build_cache.example.com", "build_cache.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("XN--BCHER-KVA.example", "xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("ｅxample。com", "example.com"),
        ("exa\u00admple.com", "example.com"),
        ("1.2.3.4a", "1.2.3.4a"),
        ("0x.example", "0x.example"),
        ("0x", ip_address("0.0.0.0")),
        ("127.1.", ip_address("127.0.0.1")),
        ("[::FFFF:7f00:1]", ip_address("127.0.0.1")),
        ("[2001:DB8:0::5]", ip_address("2001:db8::5")),
    ],
)
def test_spellings_of_one_host(text, host):
    assert read_host(text) == host
    assert isinstance(read_host(text), Hostname) == isinstance(host, str)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            ".",
            "a..b",
            ".a",
            "a.b..",
            "a b",
            "a\n",
            "a\0",
            "a%2e",
            "a/b",
            "a\\b",
            "a@b",
            "*.a",
            "a／b",
            "\ud800",
        ),
        *("[a.test]", "[1.2.3.4]", "[::1%lo]", "[::1", "a.1", "1.2.3.256", "1.2.3.4.5", "08", "0x100000000"),
        *("a" * 64, ".".join(["a" * 63] * 4), "1" * 5000),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_anything_doubtful_is_invalid(text):
    with pytest.raises(BadValue):
        read_host(text)


numbers = st.one_of(st.integers(0, 300), st.integers(0, 2**33), st.sampled_from([2**16, 2**24, 2**32]))
parts = st.one_of(
    st.builds(str.format, st.sampled_from(["{}", "0{:o}", "000{:o}", "0x{:x}", "0X00{:X}", "0{}"]), numbers),
    st.text("0123456789abfx", min_size=1, max_size=4).filter(lambda part: part != "0x"),
)


@settings(max_examples=600)
@given(st.lists(parts, min_size=1, max_size=5).map(".".join))
def test_an_address_is_exactly_what_inet_aton_takes(text):
    """Bare "0x" is left out: browsers take it for 0 and glibc does not."""
    try:
        expected = IPv4Address(socket.inet_aton(text))
    except OSError:
        expected = None
    try:
        host = read_host(text)
    except BadValue:
        host = None
    assert (host if isinstance(host, IPv4Address) else None) == expected


@settings(max_examples=300)
@given(st.one_of(st.text(max_size=12), st.text("aZ09.:-_[]xü。１", max_size=12)))
def test_reading_is_idempotent_and_never_crashes(text):
    try:
        host = read_host(text)
    except BadValue:
        return
    assert read_authority(authority(host, 443)) == (host, 443)
