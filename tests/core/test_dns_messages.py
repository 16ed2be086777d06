"""The guard's DNS messages, held against dnspython."""

from ipaddress import ip_address

import dns.message
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.core.resolver.messages import AAAA, A, Answer, question
from egressguard.core.resolver.replies import read_reply


def reply_with(*records):
    reply = dns.message.make_response(dns.message.make_query("a.test", "A"), recursion_available=True)
    reply.answer += [dns.rrset.from_text(name, ttl, "IN", kind, text) for name, ttl, kind, text in records]
    return reply.to_wire()


CHAIN = reply_with(
    ("a.test.", 30, "CNAME", "b.a.test."),
    ("b.a.test.", 60, "A", "192.0.2.1"),
    ("b.a.test.", 60, "AAAA", "2001:db8::1"),
    ("b.a.test.", 60, "AAAA", "::ffff:10.0.0.1"),
)


@pytest.mark.parametrize("edns", [False, True])
def test_the_question_is_the_one_that_dnspython_writes(edns):
    theirs = dns.message.make_query("a.b-c.test", "AAAA", id=0)
    if edns:
        theirs.use_edns(0, payload=1200)
    assert question("a.b-c.test", AAAA, edns) == theirs.to_wire()


def test_addresses_are_found_past_aliases_and_last_as_long_as_the_shortest_record():
    assert read_reply(CHAIN, A) == Answer((ip_address("192.0.2.1"),), 30)
    assert read_reply(CHAIN, AAAA) == Answer((ip_address("2001:db8::1"), ip_address("10.0.0.1")), 30)


def test_a_cut_reply_is_a_failure():
    """The sockets drop what is shorter than a header."""
    assert {read_reply(CHAIN[:size], A) for size in range(12, len(CHAIN))} == {None}


def test_an_address_of_the_wrong_size_is_a_failure():
    whole = reply_with(("a.test.", 60, "A", "192.0.2.1"))
    assert read_reply(whole[:-6] + b"\0\x10" + bytes(16), A) is None


@given(st.dictionaries(st.integers(2, len(CHAIN) - 1), st.integers(0, 255), max_size=4))
def test_a_garbled_reply_raises_nothing_and_invents_no_address(changes):
    reply = bytes(changes.get(place, byte) for place, byte in enumerate(CHAIN))
    answer = read_reply(reply, A)
    assert all(address.packed in reply for address in (answer.addresses if answer else ()))
