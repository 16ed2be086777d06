"""Asking the guard, from inside a sandbox, what it has refused."""

from egressguard.guest.relay.proxy import Head, Proxy
from egressguard.guest.relay.text import GUARD_HOST, explain

_MOST_BODY = 1024 * 1024


class NoAnswer(Exception):
    """The message says why, and what to do."""


def recent_refusals(proxy: Proxy, as_json: bool) -> str:
    """The guard's own text or JSON."""
    accept = f"Accept: {'application/json' if as_json else 'text/plain'}\r\nConnection: close\r\n"
    url = f"http://{GUARD_HOST}/why"
    try:
        with proxy.send("GET", url, GUARD_HOST, 20, accept) as sock, sock.makefile("rb") as body:
            head = Head(sock)
            if head.status == 200:
                return body.read(_MOST_BODY).decode(errors="replace")
    except OSError as error:
        raise NoAnswer(f"cannot ask the proxy at {proxy}: {explain(error)}") from None
    if head.headers.get("x-deny-reason") == "host_not_allowed" or head.phrase.startswith("dns_failure"):
        raise NoAnswer(
            "this proxy does not list refusals, as with `serve --no-why`. "
            "Its operator can see them with `egressguard log`."
        )
    raise NoAnswer(f"the proxy at {proxy} answered {head}")
