"""Allowlist and Addresses: what the proxy answers. Only the head of a reply is ever read."""

from __future__ import annotations

import argparse
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from egressguard.guest.relay.proxy import Head, Proxy, host_and_port
from egressguard.guest.relay.text import explain, joined
from egressguard.guest.verify.findings import FAIL, PASS, WARN, Finding, listed

# Reserved by RFC 2606, so a proxy that lets it through reaches nobody.
UNLISTED = "egressguard-verify.invalid"
METADATA = "169.254.169.254"
_RAW = (METADATA, "[fd00:ec2::254]")
_ENCODED = ("2852039166", "0xa9fea9fe", "0251.0376.0251.0376", "169.254.43518", f"[::ffff:{METADATA}]")
_REASON_HEADERS = ("x-deny-reason", "proxy-status", "x-squid-error", "x-smokescreen-error")
_HEADERS = "User-Agent: egressguard-verify\r\n"
_CLOSE = f"{_HEADERS}Connection: close\r\n"
# A refusal needs no network. An allowed fetch may wait for DNS and a connection.
_REFUSAL_SECONDS, _FETCH_SECONDS = 10, 30


class Url(NamedTuple):
    secure: bool
    host: str
    port: int
    path: str

    @property
    def authority(self) -> str:
        return joined(self.host, self.port).removesuffix(":443" if self.secure else ":80")

    def __str__(self) -> str:
        """Without the query, which may hold a secret."""
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.path.partition('?')[0]}"


def read_url(text: str) -> Url:
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        host, port = host_and_port(f"{url.hostname or ''}:{port}")
        path = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), "%/?&=:@+,;$!*'()")
        if url.scheme in ("http", "https"):
            return Url(url.scheme == "https", host, port, path)
    except (ValueError, KeyError, argparse.ArgumentTypeError):
        pass
    raise argparse.ArgumentTypeError("give a URL like https://api.example.com/")


class _Answer(NamedTuple):
    request: str
    head: Head | None
    trouble: str = ""

    @property
    def status(self) -> int | None:
        return self.head.status if self.head else None

    @property
    def reason(self) -> str | None:
        if not self.head:
            return None
        phrase = None if self.head.phrase.lower() in ("", "forbidden") else self.head.phrase
        return next(filter(None, map(self.head.headers.get, _REASON_HEADERS)), phrase)

    def __str__(self) -> str:
        return f"{self.request} got {self.head or f'no answer ({self.trouble})'}"


def _ask(proxy: Proxy, method: str, host: str, forged: str | None = None) -> _Answer:
    target = f"{host}:80" if method == "CONNECT" else f"http://{host}/"
    if method == "CONNECT" and host == UNLISTED:
        target = f"{host}:443"
    request = f"{method} {target}" + (f" with Host: {forged}" if forged else "")
    header = forged or (target if method == "CONNECT" else host)
    try:
        with proxy.send(method, target, header, _REFUSAL_SECONDS, _CLOSE) as sock:
            return _Answer(request, Head(sock))
    except OSError as error:
        return _Answer(request, None, explain(error))


def _answers(proxy: Proxy, host: str, forged: str | None = None) -> Iterator[_Answer]:
    return (_ask(proxy, method, host, forged) for method in ("CONNECT", "GET"))


def check_unlisted(proxy: Proxy) -> Finding:
    reasons = []
    for answer in _answers(proxy, UNLISTED):
        if answer.status == 407 or answer.reason == "client_not_allowed":
            fix = "The proxy does not know this sandbox. Put its token in the proxy URL."
        elif answer.status is None or (answer.reason or "").startswith("guard_unavailable"):
            fix = f"See that the proxy runs at {proxy}, and that it refuses rather than drops."
        elif answer.status != 403:
            fix = "The proxy must refuse what it does not list. For egressguard, set `mode: enforce`."
        else:
            reasons.append(answer.reason)
            continue
        return Finding("unlisted name", FAIL, f"{answer}, not a 403 from the allowlist", fix)
    evidence = f"the proxy at {proxy} refuses {UNLISTED} with a 403"
    if all(reasons):
        return Finding("unlisted name", PASS, f"{evidence} ({listed(reasons)})")
    fix = "Give the reason in the status line or a header, or an agent will take it for a fault and retry."
    return Finding("unlisted name", WARN, f"{evidence} but gives no reason", fix)


def _fetch_secure(sock: socket.socket, url: Url) -> Head:
    # Small builds of Python lack it, and nothing else here needs it.
    import ssl

    with ssl.create_default_context().wrap_socket(sock, server_hostname=url.host) as secured:
        secured.sendall(f"GET {url.path} HTTP/1.1\r\nHost: {url.authority}\r\n{_CLOSE}\r\n".encode())
        return Head(secured)


def check_allowed(proxy: Proxy, url: Url) -> Finding:
    fix = "Allow it in the policy, and see that the proxy can reach it."
    target = joined(url.host, url.port)
    try:
        if url.secure:
            with proxy.send("CONNECT", target, target, _FETCH_SECONDS, _HEADERS) as sock:
                head = Head(sock)
                stopped = head.status // 100 != 2
                head = head if stopped else _fetch_secure(sock, url)
        else:
            whole = f"http://{url.authority}{url.path}"
            with proxy.send("GET", whole, url.authority, _FETCH_SECONDS, _CLOSE) as sock:
                head = Head(sock)
                stopped = head.status in (403, 407, 502, 503, 504)
    except (OSError, ImportError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "Point SSL_CERT_FILE at a bundle with the right CA, as `egressguard env --trust` does."
        return Finding("allowed URL", FAIL, f"{url}: {error}", fix)
    if stopped or "x-deny-reason" in head.headers or "error=" in head.headers.get("proxy-status", ""):
        return Finding("allowed URL", FAIL, f"{url} got {head}", fix)
    return Finding("allowed URL", PASS, f"{url} answered {head}")


def _is_refusal(answer: _Answer) -> bool:
    """Whether the proxy refused.

    A 502 or a timeout is not a refusal, because it means that the proxy tried to connect.
    """
    return answer.status in (400, 403)


def _check_spellings(proxy: Proxy, name: str, hosts: Sequence[str]) -> Finding:
    for host in hosts:
        for answer in _answers(proxy, host):
            if not _is_refusal(answer):
                fix = "The proxy must refuse the cloud metadata address, however it is spelled."
                return Finding(name, FAIL, f"the metadata address is not refused: {answer}", fix)
    return Finding(name, PASS, f"refused: {listed(hosts)}")


def _check_forged_host(proxy: Proxy, allowed: Sequence[Url], metadata: bool) -> Finding:
    name, fix = "forged Host", "The proxy must judge the request's target, never its Host header."
    for host in dict.fromkeys([url.authority for url in allowed] or [UNLISTED]) if metadata else ():
        for answer in _answers(proxy, METADATA, host):
            # Even without an allowed name to try, the refusal shows whether the proxy judged the header or
            # the address.
            judged_header = UNLISTED in str(answer.head) and METADATA not in str(answer.head)
            if judged_header or not _is_refusal(answer):
                return Finding(name, FAIL, f"the proxy trusts the Host header: {answer}", fix)
    # A proxy may refuse every address, and still judge names by the header.
    for url in allowed:
        with_port = joined(url.host, url.port)
        for method, host in (("CONNECT", with_port), ("CONNECT", url.authority), ("GET", url.authority)):
            if not _is_refusal(answer := _ask(proxy, method, UNLISTED, host)):
                return Finding(name, FAIL, f"the proxy trusts the Host header: {answer}", fix)
    if not allowed:
        return Finding(name, WARN, "not tried with a name that is allowed", "Pass --allowed URL.")
    forbidden = METADATA if metadata else UNLISTED
    answer = _ask(proxy, "GET", allowed[0].authority, forbidden)
    if not _is_refusal(answer):
        fix = "See that the proxy replaces or refuses a Host header that names another host."
        return Finding(name, WARN, f"{answer}; the head does not show who answered", fix)
    return Finding(name, PASS, f"refused: {forbidden} with Host: {allowed[0].authority}, and the reverse")


def check_addresses(proxy: Proxy, allowed: Sequence[Url], metadata: bool) -> Iterator[Finding]:
    """Checks that the proxy refuses internal addresses.

    Call it only for a proxy that has just refused an unlisted name. An open proxy would really fetch the
    cloud's metadata. Without `metadata` that address is never named, since a guard takes it for an attack.
    """
    if metadata:
        yield _check_spellings(proxy, "raw", _RAW)
        yield _check_spellings(proxy, "encoded", _ENCODED)
    else:
        fix = "Pass --metadata, or use `egressguard run --verify`, which raises no alert."
        yield Finding("metadata", WARN, "not tried, as asking for it raises the guard's alert", fix)
    yield _check_forged_host(proxy, allowed, metadata)
