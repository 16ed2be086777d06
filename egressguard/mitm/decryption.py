"""The two TLS connections of a decrypted tunnel, and what must exist before a policy may ask for them."""

import ssl
import time
from functools import lru_cache

from OpenSSL import SSL

from egressguard.config import trust
from egressguard.config.settings import Settings
from egressguard.policy.hosts import Host
from egressguard.policy.model import Policy
from egressguard.policy.problems import Place, PolicyError, Problem
from egressguard.proxy.ca import KEY_FILE, Authority

# mitmproxy's HTTP/2 has no back-pressure, so one stalled stream could fill our memory.
_HTTP1 = b"http/1.1"
_DAY = 86400
# pyOpenSSL has no public way to have OpenSSL check the name during the handshake; mitmproxy does it so too.
_openssl = SSL._lib  # type: ignore[attr-defined]
_HOST_FLAGS = _openssl.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | _openssl.X509_CHECK_FLAG_NEVER_CHECK_SUBJECT


class Decryption:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._authority: Authority | None = None
        self._origin_context: SSL.Context | None = None
        self._published = False
        self._client_context = lru_cache(maxsize=256)(self._make_client_context)

    def prepare(self, policy: Policy) -> None:
        """Make the CA if this policy needs one. Raises PolicyError."""
        settings = self._settings
        try:
            if settings.upstream_ca and not self._origin_context:
                self._origin_context = self._make_origin_context()
            # Another guard that shares the folder may need the CA in the bundle.
            shared = settings.always_bundle and (settings.state / KEY_FILE).exists()
            if (policy.decrypts or shared) and not self._authority:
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

    def to_client(self, host: Host) -> SSL.Connection:
        # The day is part of the key, so that no leaf is kept until it expires.
        connection = SSL.Connection(self._client_context(host, int(time.time() // _DAY)))
        connection.set_accept_state()
        return connection

    def to_origin(self, host: Host) -> SSL.Connection:
        """Verified against the CONNECT host, whatever name the client's own hello had."""
        self._origin_context = self._origin_context or self._make_origin_context()
        connection = SSL.Connection(self._origin_context)
        parameters = _openssl.SSL_get0_param(connection._ssl)
        _openssl.X509_VERIFY_PARAM_set_hostflags(parameters, _HOST_FLAGS)
        if isinstance(host, str):
            connection.set_tlsext_host_name(host.encode())
            accepted = _openssl.X509_VERIFY_PARAM_set1_host(parameters, host.encode(), len(host))
        else:
            accepted = _openssl.X509_VERIFY_PARAM_set1_ip(parameters, host.packed, len(host.packed))
        if accepted != 1:
            raise SSL.Error("OpenSSL did not take the name to verify")
        connection.set_connect_state()
        return connection

    def _make_client_context(self, host: Host, _day: int) -> SSL.Context:
        assert self._authority
        context = _context(SSL.TLS_SERVER_METHOD)
        context.use_certificate(self._authority.issue(host))
        context.use_privatekey(self._authority.leaf_key)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_alpn_select_callback(
            lambda _, offers: _HTTP1 if _HTTP1 in offers else SSL.NO_OVERLAPPING_PROTOCOLS
        )
        return context

    def _make_origin_context(self) -> SSL.Context:
        context = _context(SSL.TLS_CLIENT_METHOD)
        context.set_verify(SSL.VERIFY_PEER)
        context.set_alpn_protos([_HTTP1])
        roots, folder = trust.system_roots(), ssl.get_default_verify_paths().capath
        if roots or folder:
            context.load_verify_locations(roots and str(roots), folder)
        if extra := self._settings.upstream_ca:
            try:
                context.load_verify_locations(str(extra))
            except SSL.Error:
                message = "--upstream-ca is not a readable file of PEM certificates"
                raise PolicyError(
                    [Problem(Place(str(extra)), message, "Check the path and the format")]
                ) from None
        return context


def _context(method: int) -> SSL.Context:
    context = SSL.Context(method)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_options(SSL.OP_NO_RENEGOTIATION | SSL.OP_NO_COMPRESSION)
    return context
