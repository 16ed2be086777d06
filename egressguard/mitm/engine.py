"""The addon's core, the same under mitmdump and in `serve`: it chooses every layer itself."""

from mitmproxy.options import Options
from mitmproxy.proxy.layer import Layer

from egressguard.config.settings import Settings
from egressguard.gate.passage import Caller, Content, Passage
from egressguard.gate.poller import Socket
from egressguard.mitm.decryption import Decryption
from egressguard.mitm.http import HttpLayer
from egressguard.mitm.session import Session
from egressguard.mitm.tls import decrypting_layer
from egressguard.mitm.tunnel import TunnelLayer
from egressguard.server.guard import Guard
from egressguard.server.reload import PolicyFile


class Engine:
    """Loads the policy (raises PolicyError). `assemble` then makes the running guard."""

    guard: Guard

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decryption = Decryption(settings)
        self._policy_file = PolicyFile(settings, self._decryption.prepare)
        self._first_policy = [self._policy_file.load()]
        # Our own, at their defaults: no option of the hosting mitmdump reaches the layers.
        self._options = Options()

    def assemble(self) -> Guard:
        """Raises StartError."""
        self.guard = Guard(self._settings, self._policy_file, self._first_policy.pop())
        return self.guard

    def carry_connection(self, client: Socket, caller: Caller, data: bytes) -> None:
        """Take over a seated connection, of which `data` has been read."""
        session = Session(self.guard.gate, self._options, client, caller)
        session.start(lambda: self._http_layer(session), data)

    def carry_tunnel(self, client: Socket, origin: Socket, passage: Passage, data: bytes) -> None:
        """Take over an open tunnel whose first bytes, `data`, have been checked and need reading."""
        session = Session(self.guard.gate, self._options, client, passage.caller)
        session.tunnel, passage.carrier = passage, session
        session.attach_origin(origin)
        session.start(lambda: self._reading_layer(session), data)

    def _http_layer(self, session: Session) -> Layer:
        return HttpLayer(session, self._policy_file.path.parent, self._tunnel_layer)

    def _tunnel_layer(self, session: Session, passage: Passage) -> Layer:
        return TunnelLayer(session, passage, self._reading_layer)

    def _reading_layer(self, session: Session) -> Layer:
        tunnel = session.tunnel
        assert tunnel and tunnel.request
        if tunnel.content is not Content.DECRYPTED:
            return self._http_layer(session)
        host, decryption = tunnel.request.host, self._decryption
        return decrypting_layer(
            session, decryption.to_client(host), decryption.to_origin(host), self._http_layer
        )
