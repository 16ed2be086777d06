"""The two TLS connections of a decrypted tunnel."""

import re
import ssl
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from OpenSSL import SSL

from egressguard.config import trust
from egressguard.config.settings import Settings
from egressguard.core.grant import Transfer
from egressguard.core.net.stream import Disconnected, Stream
from egressguard.core.policy.hosts import Host
from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.core.policy.reasons import Reason
from egressguard.core.wire.attempt import Refusal, Unused, too_slow
from egressguard.core.wire.refusals import lasting
from egressguard.decrypt.ca import Authority
from egressguard.decrypt.decryption import HTTP1, HTTP2
from egressguard.decrypt.tls import TlsStream

_DISTRUST = re.compile(r"unknown ca|bad certificate|certificate unknown|decrypt error")
_DAY = 86400
# pyOpenSSL has no public way to have OpenSSL check the name during the handshake; mitmproxy does it so too.
_openssl, _ffi = SSL._lib, SSL._ffi  # type: ignore[attr-defined]
_HOST_FLAGS = _openssl.X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | _openssl.X509_CHECK_FLAG_NEVER_CHECK_SUBJECT


class TlsEnds:
    """Raises PolicyError."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # A mistake in --upstream-ca must show at the start.
        self._origin_context = self._make_origin_context() if settings.upstream_ca else None
        self._client_context = lru_cache(maxsize=256)(self._make_client_context)

    async def to_origin(self, stream: Stream, transfer: Transfer, offers: Sequence[bytes] = ()) -> TlsStream:
        """TLS that is verified against the granted host, whatever name the client's own hello had.

        `offers` are the client's ALPN protocols. Raises Refusal, after closing the stream.
        """
        host = transfer.grant.request.host
        connection = None
        try:
            # The name leaves in our hello, and can carry data like any other bytes.
            await transfer.spend(len(str(host)), whole=True)
            connection = self._verifying(host)
            connection.set_alpn_protos([each for each in (HTTP2, HTTP1) if each in offers] or [HTTP1])
            secured = TlsStream(stream, connection, to_client=False)
            await secured.handshake(time.monotonic() + self._settings.limits.connect_timeout)
        except BaseException as error:
            stream.close()
            if connection and isinstance(error, SSL.Error | Disconnected | TimeoutError):
                raise _origin_failure(connection, error) from None
            raise
        return secured

    async def to_client(self, stream: Stream, authority: Authority, host: Host, protocol: bytes) -> TlsStream:
        """TLS with our own certificate for `host`. `protocol` is the ALPN answer. Raises Refusal."""
        # The day is part of the key, so that no leaf is kept until it expires.
        connection = SSL.Connection(self._client_context(authority, host, int(time.time() // _DAY)))
        connection.set_app_data(protocol)
        connection.set_accept_state()
        secured = TlsStream(stream, connection, to_client=True)
        try:
            await secured.handshake(time.monotonic() + self._settings.limits.head_timeout)
        except TimeoutError:
            raise too_slow() from None
        except (SSL.ZeroReturnError, Disconnected):
            raise Unused from None
        except SSL.Error as error:
            if _DISTRUST.search(str(error)):
                detail = (
                    "the client does not trust the guard's CA: give it the bundle (see `egressguard env`)"
                )
            else:
                detail = "the client gave up the TLS handshake; it may not trust the guard's CA"
            raise Refusal(Reason.CLIENT_TLS_FAILURE, detail) from None
        return secured

    def _verifying(self, host: Host) -> SSL.Connection:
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

    def _make_client_context(self, authority: Authority, host: Host, _day: int) -> SSL.Context:
        context = _context(SSL.TLS_SERVER_METHOD)
        context.use_certificate(authority.issue(host))
        for certificate in authority.chain:
            context.add_extra_chain_cert(certificate)
        context.use_privatekey(authority.leaf_key)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_alpn_select_callback(_choose_protocol)
        return context

    def _make_origin_context(self) -> SSL.Context:
        context = _context(SSL.TLS_CLIENT_METHOD)
        context.set_verify(SSL.VERIFY_PEER)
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
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    return context


def _choose_protocol(connection: SSL.Connection, offers: list[bytes]) -> Any:
    protocol = connection.get_app_data()
    return protocol if protocol in offers else SSL.NO_OVERLAPPING_PROTOCOLS


def _origin_failure(connection: SSL.Connection, error: Exception) -> Refusal:
    if isinstance(error, TimeoutError):
        return Refusal(Reason.UPSTREAM_TLS_FAILURE, "no handshake within connect_timeout", 504)
    if code := _openssl.SSL_get_verify_result(connection._ssl):
        cause = _ffi.string(_openssl.X509_verify_cert_error_string(code)).decode().lower()
        advice = lasting("If the host uses a private CA, ask your operator to add it with --upstream-ca.")
        return Refusal(Reason.UPSTREAM_TLS_FAILURE, f"certificate verify failed: {cause}", advice=advice)
    if isinstance(error, Disconnected):
        return Refusal(Reason.UPSTREAM_TLS_FAILURE, "the origin closed during the TLS handshake")
    advice = lasting("Check that this port speaks TLS 1.2 or later, and needs no client certificate.")
    return Refusal(Reason.UPSTREAM_TLS_FAILURE, "the TLS handshake failed", advice=advice)
