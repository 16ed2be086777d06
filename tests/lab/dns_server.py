"""The lab's DNS server. It remembers every query, so that a test can show that there was none."""

import socket
import threading
from contextlib import nullcontext, suppress

import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab import network

SERVFAIL = "servfail"
NXDOMAIN = "nxdomain"
REFUSED = "refused"
SILENCE = "silence"
GARBAGE = "garbage"
# No records, from a server that does not look names up.
LAME = "lame"


class DnsServer:
    """A name that is not in `records` answers `default`, over UDP and TCP.

    A record is a list of addresses, one of the constants above, or a function of the query's type
    ("A" or "AAAA") that returns either. Such a function runs in a thread of its own, so it may sleep.
    A name that ends in a dot, among the addresses, is an alias on the way to them.
    """

    def __init__(self, address=network.DNS, *, udp=True, tcp=True):
        self.records = {}
        self.default = [network.PUBLIC]
        self.ttl = 60
        # (name, type)
        self.queries = []
        # (port, id) of each query over UDP.
        self.sources = []
        # Turns a reply's bytes into the messages that are sent.
        self.tamper = lambda reply: [reply]
        self.one_reply_a_connection = False
        self._sockets = []
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with nullcontext() if address.startswith("127.") else network.world():
            place = socket.getaddrinfo(address, 53, flags=socket.AI_NUMERICHOST)[0][4]
            if udp:
                datagrams = socket.socket(family, socket.SOCK_DGRAM)
                datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * 1024 * 1024)
                datagrams.bind(place)
                self._start(self._serve_udp, datagrams)
            if tcp:
                self._start(self._serve_tcp, socket.create_server(place, family=family))

    def _start(self, serve, sock):
        thread = threading.Thread(target=serve, args=(sock,), daemon=True)
        self._sockets.append((sock, thread))
        thread.start()

    def close(self):
        for sock, thread in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            thread.join()
            sock.close()

    def asked(self, name):
        return [kind for asked, kind in self.queries if asked == name]

    def _serve_udp(self, sock):
        while (received := sock.recvfrom(4096))[1]:
            wire, peer = received
            self.sources.append((peer[1], wire[:2]))
            self._take(wire, lambda reply, peer=peer: sock.sendto(reply, peer), udp=True)

    def _serve_tcp(self, listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._converse, args=(listener.accept()[0],), daemon=True).start()

    def _converse(self, sock):
        with suppress(OSError), sock, sock.makefile("rb") as stream:
            while wire := stream.read(int.from_bytes(stream.read(2))):
                self._take(wire, lambda reply: sock.sendall(len(reply).to_bytes(2) + reply), udp=False)
                if self.one_reply_a_connection:
                    return

    def _take(self, wire, send, udp):
        with suppress(Exception):
            query = dns.message.from_wire(wire)
            name = query.question[0].name.to_text(omit_final_dot=True).lower()
            kind = dns.rdatatype.to_text(query.question[0].rdtype)
            self.queries.append((name, kind))
            record = self.records.get(name, self.default)
            work = (query, kind, record, send, max(512, query.payload) if udp else 65535)
            if callable(record):
                threading.Thread(target=self._answer, args=work, daemon=True).start()
            else:
                self._answer(*work)

    def _answer(self, query, kind, record, send, room):
        record = record(kind) if callable(record) else record
        if record == SILENCE:
            return
        response = dns.message.make_response(query, recursion_available=record != LAME)
        if record in (SERVFAIL, NXDOMAIN, REFUSED):
            response.set_rcode(dns.rcode.from_text(record))
        elif record not in (LAME, GARBAGE):
            owner = query.question[0].name
            for alias in (each for each in record if each.endswith(".")):
                response.answer.append(dns.rrset.from_text(owner, self.ttl, "IN", "CNAME", alias))
                owner = alias
            addresses = [each for each in record if not each.endswith(".")]
            if found := [each for each in addresses if kind == ("AAAA" if ":" in each else "A")]:
                response.answer.append(dns.rrset.from_text_list(owner, self.ttl, "IN", kind, found))
        reply = response.to_wire(max_size=65535, want_shuffle=False)
        if record == GARBAGE:
            reply = reply[:2] + b"\x81\x80" + b"\xff" * 40
        elif len(reply) > room:
            response.answer.clear()
            response.flags |= dns.flags.TC
            reply = response.to_wire()
        with suppress(OSError):
            for message in self.tamper(reply):
                send(message)
