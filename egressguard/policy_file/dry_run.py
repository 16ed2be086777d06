"""What the guard would decide for a URL, by the code that decides live. Nothing is looked up or sent."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from egressguard.core.policy.addresses import Machine
from egressguard.core.policy.by_name import covering_rules, entries_for
from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.ecosystems import Package
from egressguard.core.policy.hosts import Address, read_authority, split_authority
from egressguard.core.policy.model import Client, Scope
from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.packages import ANY_AGE, package_rules
from egressguard.core.policy.patterns import SCHEME_PORTS
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.request import Content, Request, opens_git_push
from egressguard.core.policy.rules import DenyRule, Rule
from egressguard.core.policy.text import quoted
from egressguard.core.policy.verdict import Need, Verdict
from egressguard.policy_file.packages import split_version

BEFORE_ANY_EXPIRY = -math.inf
# An operation after the URL, as in "https://git.example.com/acme/app push refs/heads/main".
_OPERATION = re.compile(
    r"(?P<url>.*\S)\s+(?P<action>fetch|query|subscription|remote_url|push|delete|mutation|tool|hosted_tool|package)"
    r"(?:\s+(?P<name>\S+))?"
)
_OTHER_WORDS = re.compile(r"\s[A-Za-z_-]+\s+(?:refs/\S+|[\w@/.=-]+)$|\srefs/")
_NAMED = (Action.PUSH, Action.DELETE, Action.MUTATION, Action.TOOL, Action.HOSTED_TOOL, Action.PACKAGE)
_GIT_SERVICES = {
    Action.FETCH: "git-upload-pack",
    Action.PUSH: "git-receive-pack",
    Action.DELETE: "git-receive-pack",
}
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
    """`[METHOD] URL [OPERATION]`. Without a scheme it is https. A bare `host:port` is a tunnel."""
    if not (match := _OPERATION.fullmatch(text.strip())):
        return _read_url(text, "GET")
    action, name = Action(match["action"]), match["name"] or ""
    if (action in _NAMED) != bool(name):
        needs = "needs a name after it" if action in _NAMED else "takes no name"
        raise BadValue(f"`{action}` {needs}", "Write it like 'URL push refs/heads/main' or 'URL fetch'")
    if action in _GIT_SERVICES and name and not name.startswith("refs/"):
        raise BadValue(f"{quoted(name)} is not the full name of a ref", "Write it like refs/heads/main")
    if action is Action.PACKAGE:
        return _read_package(match["url"], name)
    question = _read_url(match["url"], "POST")
    request, service = question.request, _GIT_SERVICES.get(action)
    request.operations = (Operation(action, name),)
    if service and request.path and not request.path.endswith(service):
        request.path = f"{request.path.rstrip('/')}/{service}"
    return question


def _read_package(url: str, text: str) -> Question:
    name, version = split_version(text)
    if not re.fullmatch(r"(?:@[\w~.-]+/)?[\w~.-]+", name) or not re.fullmatch(
        r"v?[0-9][\w.!+-]*", version or "0"
    ):
        raise BadValue(
            f"{quoted(text)} is not a package",
            "Write it like 'URL package NAME' or 'URL package NAME==1.2.3'",
        )
    question = _read_url(url if "/" in url else f"{url}/", "GET")
    question.request.operations = (Operation(Action.PACKAGE, text, Package(name, version or "")),)
    return question


def _read_url(text: str, usual_method: str) -> Question:
    match = _QUESTION.fullmatch(text.strip())
    scheme = (match["scheme"] or "https").lower() if match else None
    if not match or scheme not in SCHEME_PORTS:
        raise BadValue(
            f"{quoted(text.rpartition('@')[2].partition('?')[0])} is not a URL that can be judged",
            "Write https://host/path, 'POST https://host/path' or host:port",
        )
    # If a misspelt operation were read as part of the path, a `deny` test would pass for the wrong reason.
    if _OTHER_WORDS.search(match["path"] or ""):
        actions = ", ".join(each for each in Action if each is not Action.UNREADABLE)
        raise BadValue(
            "what follows the URL is not an operation", f"Use one of {actions}, or %20 for a space"
        )
    host, port = read_authority(match["authority"])
    request = Request(host, port or SCHEME_PORTS[scheme])
    method = (match["method"] or usual_method).upper()
    bare = port and not (match["scheme"] or match["path"] or match["method"] or usual_method != "GET")
    if not bare and method != "CONNECT":
        request.method = method
        request.path = quote(match["path"] or "/", safe="/%!$&'()*+,;=:@[]\\^|", errors="replace")
        request.opens_git_push = opens_git_push(method, text.strip())
        pushes = request.opens_git_push or request.path.endswith("/git-receive-pack")
        request.operations = (Operation(Action.PUSH),) if pushes else ()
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
    content: Content = Content.UNKNOWN,
    asks: bool = False,
) -> tuple[Request, Verdict]:
    """The request that the guard would see, and its verdict. A name's addresses are judged only if given."""

    known = Known(machine or Machine(), addresses or None, content=content, asks=asks)

    def judge(seen: Request) -> Verdict:
        return decide(scope, seen, now, known, enforce=enforce)

    if request.path is not None and request.operations is None:
        request = replace(request, operations=())
    if request.path is not None and (request.package or not request.operations):
        request = _as_read_at_registry(entries_for(scope, request, now), request, request.path)
    if request.secure:
        tunnel = replace(request, method="CONNECT", path=None, secure=False, upgrade=False)
        verdict = judge(tunnel)
        if not (verdict.passes and verdict.allowing_rule and verdict.allowing_rule.decrypts):
            return tunnel, verdict
    return request, judge(request)


def _as_read_at_registry(rules: list[Rule], request: Request, path: str) -> Request:
    """A package that is given by name becomes its usual path. No index is asked, so any age passes."""
    registries = package_rules(each for rule in rules for each in rule.protocols)
    if (named := request.package) and registries:
        rule = max(registries, key=lambda each: each.nearness(path))
        path = rule.ecosystem.index_path(named.name, rule.path)
        if named.version:
            path = rule.ecosystem.download_path(named.name, named.version, rule.path)
    covering = package_rules(each for _, each in covering_rules(rules, path)) if registries else []
    if not (package := next(filter(None, (each.read(path) for each in covering)), None)):
        return replace(request, path=path) if named else request
    if named:
        # That path is a guess, so `downloads` has no say about it.
        package = Package(package.name, package.version)
    operation = Operation(Action.PACKAGE, str(package), package)
    return replace(request, path=path, operations=(operation,), release_date=ANY_AGE)


def is_held(scope: Scope, request: Request, now: float, addresses: Sequence[Address] = ()) -> bool:
    """Whether an entry's `ask: true` would hold the request, in a guard with --ask."""
    return dry_run(scope, request, now, addresses, enforce=True, asks=True)[1].need is Need.RELEASE


def grant_for(
    client: Client | None, request: Request, now: float, addresses: Sequence[Address] = ()
) -> Rule | DenyRule | None:
    """The entry that allows the request for a token that names its host, if the client has `may_grant`."""
    if not (client and client.widest_scope):
        return None
    _, verdict = dry_run(client.widest_scope, request, now, addresses, enforce=True)
    return verdict.rule if verdict.passes else None
