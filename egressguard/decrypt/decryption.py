"""Setting up the CA and TLS before a policy needs them. OpenSSL is not loaded until then."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

from egressguard.config import trust
from egressguard.config.settings import Settings
from egressguard.core.grant import Transfer
from egressguard.core.net.stream import Stream
from egressguard.core.policy.hosts import Host
from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import Place, PolicyError, Problem

if TYPE_CHECKING:
    from egressguard.decrypt.ca import Authority
    from egressguard.decrypt.tls import TlsStream
    from egressguard.decrypt.tls_ends import TlsEnds

HTTP1, HTTP2 = b"http/1.1", b"h2"


class Decryption:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loaded: TlsEnds | None = None
        self._authority: Authority | None = None
        self._published = False

    @property
    def ca_expires(self) -> float | None:
        return self._authority.expires if self._authority else None

    def _ends(self) -> TlsEnds:
        if not self._loaded:
            from egressguard.decrypt.tls_ends import TlsEnds

            self._loaded = TlsEnds(self._settings)
        return self._loaded

    def prepare(self, policy: Policy) -> None:
        """Make the CA if this policy needs one. Raises PolicyError."""
        settings = self._settings
        try:
            if policy.decrypts or settings.upstream_ca:
                self._ends()
            # Another guard that shares the folder may need the CA in the bundle.
            shared = settings.always_bundle and (settings.state / trust.KEY_FILE).exists()
            if (policy.decrypts or shared) and not self._authority:
                from egressguard.decrypt.ca import Authority

                authority = Authority(settings.state)
                trust.publish(settings.state, authority.pem, settings.upstream_ca)
                self._authority = authority
            elif settings.always_bundle and not self._published:
                trust.publish(settings.state, None, settings.upstream_ca)
            self._published = True
        except OSError as error:
            message = f"the CA and its bundles cannot be kept here ({error.strerror})"
            raise PolicyError(
                [Problem(Place(str(settings.state)), message, "Choose another --state")]
            ) from None

    def to_origin(
        self, stream: Stream, transfer: Transfer, offers: Sequence[bytes] = ()
    ) -> Awaitable[TlsStream]:
        """The stream is closed if this fails."""
        try:
            return self._ends().to_origin(stream, transfer, offers)
        except BaseException:
            stream.close()
            raise

    def to_client(self, stream: Stream, host: Host, protocol: bytes) -> Awaitable[TlsStream]:
        if not self._authority:
            raise RuntimeError("the policy decrypts, and `prepare` made no CA")
        return self._ends().to_client(stream, self._authority, host, protocol)
