"""Decisions and reason codes. The spellings are public."""

from enum import StrEnum


class Decision(StrEnum):
    ALLOW = "allow"
    DENY = "deny"
    WOULD_DENY = "would_deny"
    ERROR = "error"


class Reason(StrEnum):
    HOST_NOT_ALLOWED = "host_not_allowed"
    PORT_NOT_ALLOWED = "port_not_allowed"
    ADDRESS_NOT_ALLOWED = "address_not_allowed"
    HOST_MISMATCH = "host_mismatch"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    PATH_NOT_ALLOWED = "path_not_allowed"
    OPERATION_NOT_ALLOWED = "operation_not_allowed"
    SECRET_IN_REQUEST = "secret_in_request"
    UPLOAD_LIMIT_EXCEEDED = "upload_limit_exceeded"
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded"
    CLIENT_NOT_ALLOWED = "client_not_allowed"
    SNI_MISMATCH = "sni_mismatch"
    PROTOCOL_NOT_ALLOWED = "protocol_not_allowed"
    INVALID_REQUEST = "invalid_request"
    AUTHENTICATION_REQUIRED = "authentication_required"
    TOO_MANY_CONNECTIONS = "too_many_connections"
    LOG_UNAVAILABLE = "log_unavailable"
    STORE_UNAVAILABLE = "store_unavailable"
    INTERNAL_ERROR = "internal_error"
    DNS_FAILURE = "dns_failure"
    CONNECT_FAILURE = "connect_failure"
    UPSTREAM_TLS_FAILURE = "upstream_tls_failure"
    CLIENT_TLS_FAILURE = "client_tls_failure"

    @property
    def decision(self) -> Decision:
        """A failure of the network is an error, so that nobody edits the policy to fix it."""
        return Decision.ERROR if self in _FAILURES else Decision.DENY

    @property
    def status(self) -> int:
        return 502 if self in _FAILURES else _STATUS.get(self, 403)


_FAILURES = frozenset(
    {Reason.DNS_FAILURE, Reason.CONNECT_FAILURE, Reason.UPSTREAM_TLS_FAILURE, Reason.CLIENT_TLS_FAILURE}
)
_STATUS = {
    Reason.INVALID_REQUEST: 400,
    Reason.AUTHENTICATION_REQUIRED: 407,
    Reason.RATE_LIMIT_EXCEEDED: 429,
    Reason.TOO_MANY_CONNECTIONS: 503,
    Reason.STORE_UNAVAILABLE: 503,
    Reason.LOG_UNAVAILABLE: 503,
    Reason.INTERNAL_ERROR: 503,
}
