"""What the guard would decide for a URL, by the code that decides live. Nothing is looked up or sent."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from egressguard.policy.addresses import Machine
from egressguard.policy.decision import (
    Request,
    Verdict,
    judge_addresses,
    judge_literal,
    judge_name,
    opens_git_push,
)
from egressguard.policy.hosts import Address, read_authority, split_authority
from egressguard.policy.model import Scope
from egressguard.policy.patterns import SCHEME_PORTS
from egressguard.policy.problems import BadValue
from egressguard.policy.text import quoted

BEFORE_ANY_EXPIRY = -math.inf
_QUESTION = re.compile(
    r"(?:(?P<method>[A-Za-z_-]+) +)?(?:(?P<scheme>[A-Za-z]+)://)?(?:[^/?#@\s]*@)?(?P<authority>[^/?#\s]+)"
    r"(?P<path>/[^?#]*)?(?:[?#].*)?"
)


@dataclass(frozen=True, slots=True)
class Question:
    # The host as written.
    asked: str
    request: Request


def read_question(text: str) -> Question:
    """`[METHOD] URL`. Without a scheme it is https, or a bare tunnel if it is only `host:port`."""
    match = _QUESTION.fullmatch(text.strip())
    scheme = (match["scheme"] or "https").lower() if match else None
    if not match or scheme not in SCHEME_PORTS:
        raise BadValue(
            f"{quoted(text.rpartition('@')[2].partition('?')[0])} is not a URL that can be judged",
            "Write https://host/path, 'POST https://host/path' or host:port",
        )
    host, port = read_authority(match["authority"])
    request = Request(host, port or SCHEME_PORTS[scheme])
    method = (match["method"] or "GET").upper()
    bare = port and not (match["scheme"] or match["path"] or match["method"])
    if not bare and method != "CONNECT":
        request.method = method
        request.path = quote(match["path"] or "/", safe="/%!$&'()*+,;=:@[]\\^|", errors="replace")
        request.opens_git_push = opens_git_push(method, text.strip())
        request.secure = scheme in ("https", "wss")
        request.upgrade = scheme in ("ws", "wss")
    return Question(split_authority(match["authority"])[0], request)


def dry_run(
    scope: Scope,
    request: Request,
    now: float,
    addresses: Sequence[Address] = (),
    *,
    enforce: bool = False,
    machine: Machine | None = None,
) -> tuple[Request, Verdict]:
    """The request that the guard would see, and its verdict. A name's addresses are judged only if given."""

    def judge(seen: Request) -> Verdict:
        verdict = judge_name(scope, seen, now, enforce=enforce)
        if not isinstance(seen.host, str):
            return judge_literal(scope, seen, verdict, machine or Machine())
        return (
            judge_addresses(scope, seen, verdict, addresses, machine or Machine()) if addresses else verdict
        )

    if request.secure:
        tunnel = replace(request, method="CONNECT", path=None, secure=False, upgrade=False)
        verdict = judge(tunnel)
        if not (verdict.passes and verdict.carriers and verdict.carriers[0].decrypts):
            return tunnel, verdict
    return request, judge(request)
