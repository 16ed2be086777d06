"""Reading an entry's `git`, `graphql`, `mcp`, `packages` and `model_api` keys."""

import re
from collections.abc import Callable

from egressguard.core.policy.operations import GitRule, GraphqlRule, McpRule, ModelApiRule, ProtocolRule
from egressguard.core.policy.paths import PathPattern, PathSet, read_path_pattern, readings
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node
from egressguard.policy_file.fields import Reader, read_boolean
from egressguard.policy_file.packages import read_packages

OPERATION_KEYS = ("git", "graphql", "mcp", "packages", "model_api")


def read_protocols(reader: Reader, entry: dict[str, Node]) -> tuple[ProtocolRule, ...]:
    rules: list[ProtocolRule] = []
    if "git" in entry:
        rules.append(_read_git(reader, entry["git"]))
    if "graphql" in entry:
        fields = reader.mapping(entry["graphql"], "`graphql`", ("path", "mutations"))
        mutations = reader.values(fields.get("mutations"), _name("mutation", r"[\w*]+", "createPullRequest"))
        rules.append(GraphqlRule(reader.value(fields.get("path"), _read_path) or "/graphql", _set(mutations)))
    if "mcp" in entry:
        fields = reader.mapping(entry["mcp"], "`mcp`", ("path", "tools"))
        tools = reader.values(fields.get("tools"), _name("tool", r"[\w*./:-]+", "search"))
        rules.append(McpRule(reader.value(fields.get("path"), _read_path) or "/mcp", _set(tools)))
    if "packages" in entry and (packages := read_packages(reader, entry["packages"])):
        rules.append(packages)
    # These keys cannot be combined in one entry, because it would be unclear whether they add up or narrow
    # one another.
    for key in ("methods", "paths", "model_api"):
        if rules and key in entry:
            message = f"`{key}` cannot share an entry with `{rules[0].key}`, which allows its own requests"
            reader.complain(entry[key], message, "Give it an entry of its own for this host: the two add up")
    return tuple(rules)


def read_model_api(reader: Reader, node: Node | None) -> ModelApiRule | None:
    if node is None:
        return None
    fields = reader.mapping(node, "`model_api`", ("hosted_tools", "remote_urls"))
    tools = reader.values(fields.get("hosted_tools"), _name("type of tool", r"[\w*.-]+", '"web_search*"'))
    return ModelApiRule(_set(tools), bool(reader.value(fields.get("remote_urls"), read_boolean)))


def _read_git(reader: Reader, node: Node) -> GitRule:
    fields = reader.mapping(node, "`git`", ("repos", "push", "delete"))
    repos = reader.some(fields, "repos", _read_repository)
    push = reader.values(fields.get("push"), _read_ref)
    delete = bool(reader.value(fields.get("delete"), read_boolean))
    if delete and ("push" not in fields or fields["push"].value == []):
        reader.complain(node, "`delete` applies to the refs under `push`, and there are none", "List them")
    return GitRule(None if repos is None else PathSet(repos), _set(push), delete)


def _read_repository(text: str) -> PathPattern:
    name = text.strip("/").removesuffix(".git")
    if not name or ":" in name:
        raise BadValue("a repository is named by its path on the host", 'Write it like acme/app or "acme/*"')
    return read_path_pattern(f"/{name}")


def _read_ref(text: str) -> str:
    if not text.startswith("refs/") or text.endswith("/") or re.search(r"[\s~^:?\[\\]", text):
        raise BadValue(
            f"{quoted(text)} is not the full name of a ref",
            'Write it like refs/heads/main, "refs/heads/agent/**" or "refs/tags/*"',
        )
    if any("**" in part and part != "**" for part in text.split("/")):
        raise BadValue(f"the ref {quoted(text)} has ** inside a name", "Write ** between slashes")
    return text


def _read_path(text: str) -> str:
    if "*" in text or "?" in text or readings(text) != {text}:
        raise BadValue(f"{quoted(text)} is not one plain path", "Write it like /api/v1, with no * or query")
    return text


def _name(what: str, shape: str, example: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(shape, text, re.ASCII):
            fix = f"Write a list like [{example}]. A * stands for any characters"
            raise BadValue(f"{quoted(text)} is not the name of a {what}", fix)
        return text

    return read


def _set(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names)))
