"""The sandbox's resolver, read with dnspython, and its table of stand-in addresses."""

from ipaddress import IPv4Network

import dns.message
import dns.name
import dns.rcode
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.guest.relay.names import MOST_NAMES, StandIns, answer


def ask(table, name, kind="A"):
    query = dns.message.make_query(name, kind, use_edns=0)
    reply = dns.message.from_wire(answer(query.to_wire(), table))
    assert query.is_response(reply)
    return dns.rcode.to_text(reply.rcode()), [each.address for rrset in reply.answer for each in rrset]


def test_a_name_gets_one_address_in_any_letter_case_and_no_other_record():
    table = StandIns()
    assert ask(table, "Api.Example.com") == ask(table, "api.example.COM") == ("NOERROR", ["28.0.0.1"])
    assert table.host("28.0.0.1") == "api.example.com"
    assert ask(table, "app.localhost") == ("NOERROR", ["127.0.0.1"])
    for kind in ("AAAA", "HTTPS", "TXT", "SRV"):
        assert ask(table, "api.example.com", kind) == ("NOERROR", [])


@pytest.mark.parametrize("address", ["28.0.0.2", "28.0.0.0", "169.254.169.254", "2001:db8::1"])
def test_an_address_that_was_never_given_stands_for_itself(address):
    table = StandIns()
    table.address("a.test")
    assert table.host(address) == address


@pytest.mark.parametrize("label", [b"a\r\nX: 1", b"a:22 b", b"a.b", b"a@b", b"\xff", b"a\n"])
def test_a_name_that_could_change_the_connect_line_gets_no_address(label):
    assert ask(StandIns(), dns.name.Name([label, b"test", b""])) == ("NXDOMAIN", [])


@given(st.binary(max_size=12), st.binary(max_size=300))
def test_any_datagram_gets_a_valid_reply_or_none(start, rest):
    for query in (start + rest, b"id\1\0\0\1" + bytes(6) + rest):
        if reply := answer(query, StandIns()):
            assert dns.message.from_wire(reply).id == int.from_bytes(query[:2])


def test_a_range_that_is_used_up_gives_no_address_twice():
    table = StandIns(IPv4Network("28.0.0.0/24"))
    assert len({table.address(f"{number}.test") for number in range(254)} - {None}) == 254
    assert ask(table, "one-more.test") == ("SERVFAIL", [])
    assert ask(table, "0.test") == ("NOERROR", ["28.0.0.1"])


def test_a_dropped_address_means_nothing_also_after_a_restart(tmp_path):
    def start(sandbox):
        table = StandIns()
        table.keep_in(tmp_path / "table", sandbox)
        return table

    table = start("one")
    given = [str(table.address(f"{number}.test")) for number in range(2 * MOST_NAMES + 1)]
    chosen = (given[0], given[MOST_NAMES], given[-1])
    assert list(map(table.host, chosen)) == ["0.test", None, f"{2 * MOST_NAMES}.test"]
    table = start("one")
    assert str(table.address("new.test")) not in given
    assert list(map(table.host, chosen)) == ["0.test", None, None]
    assert str(start("another").address("new.test")) == given[0]


def test_a_file_of_something_else_is_not_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="holds something else"):
        StandIns().keep_in(tmp_path / "notes", "one")
    assert (tmp_path / "notes").read_text() == "mine"
