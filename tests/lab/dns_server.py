"""The lab's DNS server. It remembers every query, so that a test can show that there was none."""

import socket
import threading
from contextlib import suppress

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab import network

SERVFAIL = "servfail"
NXDOMAIN = "nxdomain"
SILENCE = "silence"
GARBAGE = "garbage"


class DnsServer:
    """A name that is not in `records` answers PUBLIC.

    A record is a list of addresses, one of the constants above, or a function of the query's type
    ("A" or "AAAA") that returns either. Such a function runs in a thread of its own, so it may sleep.
    """

    def __init__(self):
        self.records = {}
        self.ttl = 60
        # (name, type)
        self.queries = []
        with network.world():
            self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((network.DNS, 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def asked(self, name):
        return [kind for asked, kind in self.queries if asked == name]

    def _serve(self):
        while True:
            wire, peer = self._socket.recvfrom(4096)
            with suppress(Exception):
                query = dns.message.from_wire(wire)
                name = query.question[0].name.to_text(omit_final_dot=True).lower()
                kind = dns.rdatatype.to_text(query.question[0].rdtype)
                self.queries.append((name, kind))
                record = self.records.get(name, [network.PUBLIC])
                if callable(record):
                    threading.Thread(
                        target=self._answer, args=(query, kind, record, peer), daemon=True
                    ).start()
                else:
                    self._answer(query, kind, record, peer)

    def _answer(self, query, kind, record, peer):
        record = record(kind) if callable(record) else record
        response = dns.message.make_response(query)
        if record == SILENCE:
            return
        if record == GARBAGE:
            self._socket.sendto(query.to_wire()[:2] + b"\x81\x80" + b"\xff" * 40, peer)
            return
        if record in (SERVFAIL, NXDOMAIN):
            response.set_rcode(dns.rcode.from_text(record))
        elif found := [address for address in record if kind == ("AAAA" if ":" in address else "A")]:
            response.answer.append(
                dns.rrset.from_text_list(query.question[0].name, self.ttl, "IN", kind, found)
            )
        self._socket.sendto(response.to_wire(want_shuffle=False), peer)
