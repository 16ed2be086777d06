"""Properties of the SOCKS5 and ClientHello readers, with OpenSSL as the second opinion."""

import ssl
from contextlib import suppress
from itertools import chain

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.request import Content, Request
from egressguard.core.wire.attempt import Refusal
from egressguard.core.wire.client_hello import HelloReader
from egressguard.core.wire.opening import Opening
from egressguard.core.wire.socks5 import SUCCEEDED, SocksHandshake
from tests.fuzz.cutting import WAITING, one_verdict
from tests.fuzz.http_targets import assert_clean_refusal, new_attempt

LIMIT = 2048
_names_seen = []
_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_server.sni_callback = lambda _connection, name, _context: _names_seen.append(name)


def socks(data):
    def read(pieces):
        attempt, said = new_attempt(), b""
        handshake = SocksHandshake(attempt)
        try:
            for piece in pieces:
                said += handshake.feed(piece)
                if handshake.done:
                    return said, attempt.request, attempt.token, handshake.rest + b"".join(pieces)
        except Refusal as refusal:
            said += handshake.answer(refusal)
            assert not said.endswith(SUCCEEDED)
            return said, refusal.reason
        return said, WAITING

    # The listener has looked at the version by then.
    said, outcome, *more = one_verdict(read, b"\x05" + data)
    if isinstance(outcome, Request):
        assert said in (b"\x05\x00", b"\x05\x02\x01\x00")
        handshake = data.removesuffix(more[1])
        assert 0 < outcome.port == int.from_bytes(handshake[-2:])
        assert read_host(str(outcome.host)) == outcome.host


def _name_that_openssl_reads(data):
    _names_seen.clear()
    incoming = ssl.MemoryBIO()
    incoming.write(data)
    with suppress(ssl.SSLError):
        _server.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return _names_seen[0] if _names_seen else None


def client_hello(data):
    def read(pieces):
        reader, stream = HelloReader(LIMIT), b""
        for piece in pieces:
            stream += piece
            if (names := reader.read(stream)) is not None:
                return names
        return WAITING

    names = one_verdict(read, data)
    # Python's binding cannot hand over a name that is not ASCII.
    if isinstance(names, list) and b"".join(names).isascii() and (seen := _name_that_openssl_reads(data)):
        assert names == [seen.encode()], f"we read {names}, and OpenSSL reads {seen}"


def opening(data):
    """The first bytes of a tunnel to a.test, followed by the end of the stream."""

    def read(pieces):
        check = Opening(read_host("a.test"), LIMIT)
        pieces = filter(None, pieces)
        for piece in chain(pieces, [b""]):
            if (content := check.feed(piece, None)) is Content.TLS:
                passed = check.data + b"".join(map(check.retry.from_client, pieces))
                assert data.lstrip(b"\r\n").startswith(passed)
            if content is not Content.UNKNOWN:
                return content
        return WAITING

    verdict = one_verdict(read, data)
    if isinstance(verdict, Refusal):
        assert_clean_refusal(new_attempt(), verdict)
    elif verdict is Content.TLS and (seen := _name_that_openssl_reads(data.lstrip(b"\r\n"))):
        assert seen.lower().removesuffix(".") == "a.test"
