"""Our heads as mitmproxy's requests and responses, and back."""

import time

from mitmproxy import http

from egressguard.core.policy.reasons import Reason
from egressguard.core.policy.text import printable
from egressguard.core.wire.attempt import Attempt, Refusal
from egressguard.core.wire.messages import (
    UNKNOWN_SIZE,
    Headers,
    RequestHead,
    ResponseHead,
    checked_headers,
    checked_method,
    cleaned_headers,
)

_FRAMING = (b"content-length", b"transfer-encoding")
# A sandbox's token is a secret, and flows get saved and shared.
_TOKEN = b"proxy-authorization"


def _version(version: str | None) -> bytes:
    return b"HTTP/2.0" if version == "2" else b"HTTP/" + (version or "1.1").encode()


def to_request(attempt: Attempt, head: RequestHead | None) -> http.Request:
    """Without a head it is a CONNECT, or whatever could be read of a malformed request."""
    request = attempt.request
    host, port = (str(request.host), request.port) if request else (printable(attempt.asked or ""), 0)
    headers = [each for each in head.headers if each[0].lower() != _TOKEN] if head else []
    method = head.method if head else attempt.method or "CONNECT"
    path = head.target if head else b""
    if not path.startswith((b"/", b"*")):
        path = b"".join(path.partition(b"://")[2].partition(b"/")[1:]) or b"/"
    scheme, authority = b"https" if request and request.secure else b"http", b""
    if method == "CONNECT":
        # A CONNECT has no scheme, but mitmweb shows one.
        scheme, authority, path = b"http" if port == 80 else b"https", _authority(host, port), b""
    elif head and head.version == "2" and headers and headers[0][0] == b"host":
        authority = headers.pop(0)[1]
    line = (method.encode(), scheme, authority, path, _version(attempt.http_version))
    return _unread(http.Request(host, port, *line, http.Headers(headers), *_placeholders()))


def from_request(request: http.Request, version: str, size: int) -> RequestHead:
    """An edited request, for the gate's readers. Its framing is made to fit its body. Raises Refusal."""
    data = request.data
    method, authority = checked_method(data.method), _authority(data.host, data.port)
    if method == "CONNECT":
        return RequestHead(version, [], method, authority)
    headers = [each for each in data.headers.fields if each[0].lower() not in (*_FRAMING, _TOKEN)]
    if data.authority and "host" not in data.headers:
        headers.insert(0, (b"Host", data.authority))
    if size > 0 or (size == 0 and "content-length" in data.headers):
        headers.append((b"Content-Length", b"%d" % size))
    target = data.path if data.path == b"*" else b"%b://%b%b" % (data.scheme, authority, data.path)
    return RequestHead(version, checked_headers(headers), method, target, open_ended=size == UNKNOWN_SIZE)


def to_response(head: ResponseHead, content: bytes | None = None) -> http.Response:
    version, headers = _version(head.version), http.Headers(head.headers)
    response = _unread(http.Response(version, head.status, head.phrase, headers, *_placeholders()))
    response.raw_content, response.timestamp_end = content, response.timestamp_start
    return response


def from_response(response: http.Response) -> ResponseHead:
    """A response that an addon may have made or edited. Raises Refusal."""
    if not 100 <= response.status_code <= 999:
        raise Refusal(Reason.INTERNAL_ERROR, "another addon set a status that HTTP does not have")
    ((_, phrase),) = cleaned_headers([(b"phrase", response.data.reason)])
    return ResponseHead("1.1", cleaned_headers(fields(response.headers)), response.status_code, phrase)


def fields(headers: http.Headers | None) -> Headers:
    return list(headers.fields) if headers else []


def _placeholders() -> tuple[bytes, http.Headers, float, float]:
    """A new message's content, trailers, start and end, of which none may be None.

    mitmproxy's type check of a None leaves an exception in a reference cycle. Its traceback holds our frames,
    so the flow and its bodies would stay in memory until the garbage collector came by.
    """
    return b"", http.Headers(), time.time(), 0.0


def _unread[M: http.Message](message: M) -> M:
    message.raw_content = message.trailers = message.timestamp_end = None
    return message


def _authority(host: str, port: int) -> bytes:
    return (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode(errors="backslashreplace")
