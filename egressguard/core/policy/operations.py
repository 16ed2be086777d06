"""What may be done at an allowed host: the `git`, `graphql`, `mcp` and `model_api` keys of an entry.

The readers in `decrypt/operations/` turn a request into `Operation`s, and the rules here judge them.
A rule *covers* every path that a server might route to its protocol, and *owns* only the plain spelling.
A request that is covered and not owned is refused, so another spelling cannot slip under a wider entry.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import ClassVar

from egressguard.core.policy.ecosystems import Package
from egressguard.core.policy.packages import PackageRule
from egressguard.core.policy.paths import (
    PathPattern,
    PathSet,
    RequestPath,
    path_allowed,
    readings,
)
from egressguard.core.policy.text import quoted

_GIT_REQUEST = re.compile(r"(/.+?)(?:\.git)?/(info/refs|git-upload-pack|git-receive-pack)")
_GIT_SERVICE = re.compile(r"/(?:info/refs|git-upload-pack|git-receive-pack|git-upload-archive)(?:[/. ]|$)")
# These request fields turn on what the vendors also offer as a type of tool, so listing the type is enough.
_SAME_TOOL = {"mcp_servers": ("mcp_toolset", "mcp"), "web_search_options": ("web_search",)}


class Action(StrEnum):
    """The values are the words that `check` and a policy's `tests` take."""

    FETCH = "fetch"
    PUSH = "push"
    DELETE = "delete"
    QUERY = "query"
    MUTATION = "mutation"
    SUBSCRIPTION = "subscription"
    TOOL = "tool"
    HOSTED_TOOL = "hosted_tool"
    REMOTE_URL = "remote_url"
    PACKAGE = "package"
    # The name is the cause. No rule permits it.
    UNREADABLE = "unreadable"


@dataclass(frozen=True, slots=True)
class Operation:
    action: Action
    # The ref, mutation, tool or field. A push with no name is the request that opens one.
    name: str = ""
    package: Package | None = None

    def __str__(self) -> str:
        if self.action is Action.UNREADABLE:
            return self.name
        return f"{self.action} {quoted(self.name, 120)}" if self.name else str(self.action)


@dataclass(frozen=True, slots=True)
class GitRule:
    key: ClassVar[str] = "git"
    # None is every repository.
    repos: PathSet | None = None
    push: tuple[str, ...] = ()
    delete: bool = False

    def covers(self, path: str) -> bool:
        return any(map(_GIT_SERVICE.search, _loose(path, "/info/refs")))

    def owns(self, path: str) -> bool:
        matches = [_GIT_REQUEST.fullmatch(form) for form in readings(path) or ()]
        if len({match and match[2] for match in matches}) != 1:
            return False
        return all(match and self._lists(match[1]) for match in matches)

    def permits(self, operation: Operation) -> bool:
        if operation.action is Action.PUSH and not operation.name:
            return bool(self.push)
        if operation.action is Action.PUSH or (operation.action is Action.DELETE and self.delete):
            return any(_ref_matches(pattern, operation.name) for pattern in self.push)
        return operation.action is Action.FETCH

    def within(self, other: object) -> bool:
        """Whether `other` surely permits all that this does."""
        if not isinstance(other, GitRule) or self.delete > other.delete:
            return False
        if other.repos is not None and (self.repos is None or not all(map(other._lists_all, self.repos))):
            return False
        return all(any(_ref_within(ref, wide) for wide in other.push) for ref in self.push)

    def fields(self) -> dict[str, object]:
        """In the policy file's own keys."""
        repos = [each.text[1:] for each in self.repos or ()]
        return {"repos": repos, "push": list(self.push), "delete": self.delete}

    def _lists(self, repository: str) -> bool:
        if self.covers(repository):
            return False
        return self.repos is None or path_allowed(self.repos, RequestPath(repository))

    def _lists_all(self, repositories: PathPattern) -> bool:
        # Without a **, a pattern can be tried as if it were a path: only a * matches its *.
        as_path = "**" not in repositories.text and self._lists(repositories.text)
        return as_path or self.repos is None or self.repos.covers(repositories)


@dataclass(frozen=True, slots=True)
class _Endpoint:
    path: str

    def covers(self, path: str) -> bool:
        # Frameworks also route /graphql/anything and /graphql.json to /graphql.
        own = self.path.lower().rstrip("/")
        if not own:
            return "/" in _loose(path, "/")
        return any(f"{form}/".startswith((f"{own}/", f"{own}.", f"{own} ")) for form in _loose(path, own))

    def owns(self, path: str) -> bool:
        return path.removesuffix("/") == self.path.removesuffix("/")


@dataclass(frozen=True, slots=True)
class GraphqlRule(_Endpoint):
    key: ClassVar[str] = "graphql"
    mutations: tuple[str, ...] = ()

    def permits(self, operation: Operation) -> bool:
        if operation.action is Action.MUTATION:
            return _listed(operation.name, self.mutations)
        return operation.action is Action.QUERY

    def within(self, other: object) -> bool:
        if not isinstance(other, GraphqlRule) or self.path != other.path:
            return False
        return all(_listed(name, other.mutations) for name in self.mutations)

    def fields(self) -> dict[str, object]:
        return {"path": self.path, "mutations": list(self.mutations)}


@dataclass(frozen=True, slots=True)
class McpRule(_Endpoint):
    key: ClassVar[str] = "mcp"
    tools: tuple[str, ...] = ()

    def permits(self, operation: Operation) -> bool:
        return operation.action is Action.TOOL and _listed(operation.name, self.tools)

    def within(self, other: object) -> bool:
        if not isinstance(other, McpRule) or self.path != other.path:
            return False
        return all(_listed(name, other.tools) for name in self.tools)

    def fields(self) -> dict[str, object]:
        return {"path": self.path, "tools": list(self.tools)}


@dataclass(frozen=True, slots=True)
class ModelApiRule:
    key: ClassVar[str] = "model_api"
    hosted_tools: tuple[str, ...] = ()
    remote_urls: bool = False

    def permits(self, operation: Operation) -> bool:
        if operation.action is Action.HOSTED_TOOL:
            return any(map(self._lists, (operation.name, *_SAME_TOOL.get(operation.name, ()))))
        return operation.action is Action.REMOTE_URL and self.remote_urls

    def within(self, other: object) -> bool:
        if not isinstance(other, ModelApiRule):
            return False
        return all(map(other._lists, self.hosted_tools)) and self.remote_urls <= other.remote_urls

    def fields(self) -> dict[str, object]:
        return {"hosted_tools": list(self.hosted_tools), "remote_urls": self.remote_urls}

    def _lists(self, name: str) -> bool:
        """Gemini takes both googleSearch and google_search."""
        return _listed(_plain(name), map(_plain, self.hosted_tools))


# These allow their own requests. `ModelApiRule` only narrows what its entry allows.
type ProtocolRule = GitRule | GraphqlRule | McpRule | PackageRule
type OperationRule = ProtocolRule | ModelApiRule


def repository(path: str) -> str | None:
    """The repository that a request of git's is for."""
    match = _GIT_REQUEST.fullmatch(path)
    return match[1][1:] if match else None


@lru_cache(maxsize=16)
def _loose(path: str, unreadable: str) -> set[str]:
    """Every path that a server might take this for. One that cannot be read might be any: `unreadable`."""
    return {form.lower() for form in readings(path) or (unreadable,)}


def _listed(name: str, patterns: Iterable[str]) -> bool:
    """`fnmatch` builds its expressions as `_joined` does, so this takes linear time too."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _ref_matches(pattern: str, ref: str) -> bool:
    return bool(_ref_expression(pattern).fullmatch(f"/{ref}"))


@lru_cache(maxsize=16_384)
def _ref_expression(pattern: str) -> re.Pattern[str]:
    """Unlike in a path, a final /** needs a name: agent/** must not take in the branch agent."""

    def name(text: str) -> str:
        return f"(?>/{_joined([re.escape(part) for part in text.split('*')], '[^/]*')}(?![^/]))"

    runs = f"/{pattern}{'/*' if pattern.endswith('/**') else ''}".split("/**")
    return re.compile(_joined(["".join(map(name, run.split("/")[1:])) for run in runs], "(?:/[^/]*+)*"))


def _joined(parts: list[str], gap: str) -> str:
    """An expression for `parts` with a `gap` between each two, which matches in linear time.

    Each middle part takes the first place where it fits, and the atomic group never lets it try another.
    """
    if len(parts) == 1:
        return parts[0]
    return parts[0] + "".join(f"(?>{gap}?{part})" for part in parts[1:-1]) + gap + parts[-1]


def _ref_within(narrow: str, wide: str) -> bool:
    if "**" not in narrow:
        return _ref_matches(wide, narrow)
    return narrow == wide or (wide.endswith("/**") and narrow.startswith(wide.removesuffix("**")))
