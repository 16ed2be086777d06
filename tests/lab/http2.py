"""An HTTP/2 peer that sends exactly the frames that a test gives it, and an origin made of one."""

import ssl
from collections import defaultdict, deque
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from tests.lab.lab import HELLO


@dataclass
class Received:
    headers: dict = field(default_factory=dict)
    trailers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset: int | None = None

    @property
    def outcome(self):
        return int(self.headers[":status"]), self.headers.get("x-deny-reason")


class Peer:
    def __init__(self, sock, client_side=True):
        unchecked = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.sock = sock
        self.h2 = H2Connection(H2Configuration(client_side, "latin-1", **unchecked))
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**30)
        self.streams = defaultdict(Received)
        # Streams whose data is never acknowledged.
        self.stalled = set()
        self.goaway = None
        self.flush()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def step(self):
        """Handles one read, and returns its events."""
        if not (data := self.sock.recv(65536)):
            raise ConnectionError("closed")
        received = self.h2.receive_data(data)
        for event in received:
            stream = self.streams[getattr(event, "stream_id", 0)]
            if isinstance(event, events.RequestReceived | events.ResponseReceived):
                stream.headers = dict(event.headers)
            elif isinstance(event, events.TrailersReceived):
                stream.trailers = dict(event.headers)
            elif isinstance(event, events.DataReceived):
                stream.body += event.data
                if event.stream_id not in self.stalled:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, events.StreamEnded):
                stream.ended = True
            elif isinstance(event, events.StreamReset):
                stream.reset = event.error_code
            elif isinstance(event, events.ConnectionTerminated):
                self.goaway = event.error_code
        self.flush()
        return received

    def request(self, host, path, method="GET", more=(), end=True):
        head = [(":method", method), (":scheme", "https"), (":authority", host), (":path", path), *more]
        self.h2.send_headers(number := self.h2.get_next_available_stream_id(), head, end_stream=end)
        self.flush()
        return number

    def send(self, number, data):
        """Sends what the window allows, and returns how much that was."""
        sent = 0
        while size := min(len(data) - sent, self.h2.local_flow_control_window(number), 16384):
            self.h2.send_data(number, data[sent : sent + size])
            sent += size
        self.flush()
        return sent

    def finished(self, number):
        while not (self.streams[number].ended or self.streams[number].reset is not None):
            self.step()
        return self.streams[number]

    def fetch(self, *request, **options):
        return self.finished(self.request(*request, **options))


def connect(guard, target, headers=None, offers=("h2", "http/1.1")):
    context = ssl.create_default_context(cafile=guard.bundle)
    context.set_alpn_protocols(offers)
    sock = guard.keep(
        context.wrap_socket(guard.tunnel(target, headers), server_hostname=target.partition(":")[0])
    )
    assert sock.selected_alpn_protocol() == "h2"
    return Peer(sock)


class Origin:
    """Answers each whole request with HELLO, unless `routes` has a function for its path.

    /endless sends for as long as its window allows, and /deaf takes no more than its first window.
    """

    def __init__(self, lab, host, port, remember=True):
        self.requests = [] if remember else deque(maxlen=0)
        self.routes = {}
        self.sent = 0
        self._context = lab.pki.context_for(host, "with-h2.test")
        self._context.set_alpn_protocols(["h2", "http/1.1"])
        self._lab = lab
        self.server = lab.serve(self._serve, port=port)

    def _serve(self, connection):
        with self._context.wrap_socket(connection, server_side=True) as sock:
            if sock.selected_alpn_protocol() != "h2":
                return self._lab.origin.serve_http(sock)
            peer, endless = Peer(sock, client_side=False), set()
            while True:
                for event in peer.step():
                    self._handle(peer, event, endless)
                for number in endless:
                    self.sent += (
                        0 if peer.streams[number].reset is not None else peer.send(number, bytes(2**22))
                    )

    def _handle(self, peer, event, endless):
        number = getattr(event, "stream_id", 0)
        stream = peer.streams[number]
        path = stream.headers.get(":path")
        if isinstance(event, events.RequestReceived):
            self.requests.append(stream)
            if path == "/deaf":
                peer.stalled.add(number)
        elif isinstance(event, events.StreamEnded) and stream.reset is None:
            if path in self.routes:
                self.routes[path](peer, number)
            else:
                peer.h2.send_headers(number, [(":status", "200")])
                endless.add(number) if path == "/endless" else peer.h2.send_data(
                    number, HELLO, end_stream=True
                )
            peer.flush()
