"""Requests to Anthropic's, OpenAI's and Gemini's APIs: what would the provider run or fetch?

Tools and URLs can stand in many places: in a batch, a cache, a tool's result, or a message that adds a tool
in mid-conversation. So the whole document is walked, except for the parts that hold the caller's own data.
Keys are compared `folded`. The names come from the request types of the vendors' Python SDKs, and
tests/decrypt/test_sdk_requests.py checks this reader against every field and endpoint that they have.
"""

import re
from collections.abc import Iterator
from typing import Any

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.paths import readings
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Reply
from egressguard.decrypt.checkpoints import checkpoint, with_checkpoints
from egressguard.decrypt.operations.documents import folded, read_json_body
from egressguard.decrypt.operations.reader import LONGEST_NAME, Fields, Reader, Unreadable, json_reply

type Members = dict[str, Any]

_CLIENT_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer|computer_use|computer_use_preview"
    r"|(?:bash|text_editor|memory|computer|computer_toolset|browser_toolset|wait)_[0-9]{8}"
)
# Gemini's tools have no type. Each is a key of the tool object.
_GEMINI_CLIENT_TOOLS = frozenset({"functiondeclarations", "computeruse"})
_GEMINI_HOSTED_TOOL = re.compile(r"urlcontext|codeexecution|googlemaps|.*(?:search|retrieval)")
# Fields that make the provider act, with the name that `hosted_tools` lists them by.
_HOSTED_FIELDS = {
    "mcpservers": "mcp_servers",
    "websearchoptions": "web_search_options",
    "webhookconfig": "webhook_config",
    "pubsubtopic": "pubsub_topic",
    "datasources": "data_sources",
    "assistantid": "assistants",
}
_HOSTED_TOP_FIELDS = {"agent": "agents", "agentconfig": "agents", "environment": "environments"}
# Models that search the web without being given a tool.
_SEARCH_MODEL = re.compile(r"-search-(?:preview|api)|deep-research", re.IGNORECASE)
# Parts of the APIs that run agents or code, call back, or hand out a key or a session that we would not see.
# Vertex AI puts a project before them, and a token can be asked for below another resource.
_HOSTED_SERVICE = re.compile(
    r"(?:/v[0-9][a-z0-9]*/(?:projects/[^/]+/locations/[^/]+/)?|/(?=auth_tokens))"
    r"(agents|assistants|auth_tokens|chatkit|containers|credentials|deployments|dreams|environments|evals"
    r"|fine_tuning|live|organizations?|realtime|sessions|threads|triggers|tuningjobs|tunnels|vaults"
    r"|webhook_endpoints|webhooks)(?![a-z_])"
)
_UPLOAD_PATH = re.compile(
    r"(?:/[a-z0-9]+)*/v1/(?:files|audio/transcriptions|audio/translations|images/edits)"
)
_MOST_FORM_FIELDS = 1000
# In lower case. A name that is encoded, folded or given twice does not match.
_FORM_FIELD = re.compile(
    rb'\ncontent-disposition: ?form-data; ?name=("?)([a-z0-9_.\[\]-]{1,100})\1'
    rb'(?:; ?filename\*?=(?:"[^"\r\n]{0,1000}(?<!\\)"|[^";\r\n]{1,1000})){0,2}\r\n'
    rb"(?:content-(?:type|length|transfer-encoding):[^\r\n]{0,200}\r\n){0,3}\r\n(?=(batch)?)"
)
_OWN_FILE = re.compile(r"(?:https://generativelanguage\.googleapis\.com/v1[a-z]*/)?files/[a-z0-9-]+")
_PARAMETER = re.compile(r"tool|content|message|input|request|batch|method|^ct$|^req$|mcp|search")
# A listing may be filtered by these.
_PARAMETER_OF_WRITE = re.compile(r"ur[il]|webhook|agent|assistant|environment|prompt|model|datasource")

# How the keys that hold tools or URLs end, as in `added_tools` and `file_uri`.
_TOOL_KEYS = ("tools", "definition")
_URL_KEYS = ("url", "uri", "urls", "uris", "uriprefix")
# Most objects in a conversation have only these keys, under which text can do nothing.
_TEXT = frozenset({"type", "role", "text", "content", "id", "name", "tool_use_id", "call_id", "output"})
_TEXT_HOLDERS = frozenset({"messages", "input", "content", "contents", "parts", "output", "system"})
# The caller's own data and schemas, where a key named `url` or `tools` means nothing to the provider.
_DATA = frozenset(
    {
        *("inputschema", "inputexamples", "parameters", "parametersjsonschema", "outputschema", "schema"),
        *("responseschema", "responsejsonschema", "functiondeclarations", "properties", "logitbias"),
        *("args", "arguments", "metadata", "partmetadata", "clientmetadata", "labels", "removedtools"),
        *("citations", "annotations", "headers", "serverurl", "allowedtools", "urlsources"),
    }
)
# The same, by the key or the type of the object that holds it. Most are records of earlier turns.
_DATA_UNDER = {
    "functionresponse": {"response"},
    "toolresponse": {"response"},
    "error": {"content", "details"},
}
_DATA_OF_BLOCK = {
    "tool_use": {"input"},
    "server_tool_use": {"input"},
    "mcp_tool_use": {"input"},
    "input_json": {"data"},
    "web_search_result": {"url"},
    "web_fetch_result": {"url"},
    "browser_state": {"tabs", "statechanges"},
}
_DATA_OF_ITEM = {
    "web_search_call": {"action", "results"},
    "file_search_call": {"results"},
    "code_interpreter_call": {"outputs"},
    "local_shell_call": {"action"},
    "url_context_result": {"result"},
    "google_search_result": {"result"},
    "google_maps_result": {"result"},
    "mcp_server": {"url"},
}
_GEMINI_RESULTS = ("function_result", "mcp_server_tool_result")
_GEMINI_MEDIA = ("image", "audio", "video", "document")


class ModelApiReader(Reader):
    def operations(self) -> Iterator[Operation]:
        head = self.head
        writes = head.method not in ("GET", "HEAD")
        for key, _ in head.parameters():
            # Google's APIs take a request's fields, and its method, from the query too.
            if _PARAMETER.search(folded(key)) or (writes and _PARAMETER_OF_WRITE.search(folded(key))):
                raise Unreadable(f"the URL's query has {quoted(key)}, which belongs in the body")
        if (paths := readings(head.path)) is None:
            raise Unreadable("the path can be read in more than one way")
        if writes:
            for path in sorted(paths):
                yield from (Operation(Action.HOSTED_TOOL, n) for n in _HOSTED_SERVICE.findall(path.lower()))
        if not self.body:
            return
        if _UPLOAD_PATH.fullmatch(head.path) and head.header("content-type").startswith(
            "multipart/form-data;"
        ):
            _check_form(self.body.lower())
            return
        document = read_json_body(head, self.body)
        if not isinstance(document, dict):
            raise Unreadable("the body is not a JSON object")
        yield from _walk(document, "")

    def refusal(self, message: str, fields: Fields) -> Reply:
        """One shape with the fields that each of the three vendors' SDKs looks for."""
        error = {"type": "permission_error", "code": 403, "status": "PERMISSION_DENIED", "message": message}
        return json_reply(fields | {"type": "error", "error": error})


def _check_form(body: bytearray) -> None:
    """Each line that could start a field counts, wherever a server takes the boundaries to be."""
    start, position = b"\ncontent-disposition", 0
    if not body.startswith(b"--") or body.count(start) > _MOST_FORM_FIELDS:
        raise Unreadable(f"an upload must be a form of at most {_MOST_FORM_FIELDS:,} fields")
    while (position := body.find(start, position + 1)) > 0:
        if not (field := _FORM_FIELD.match(body, position)):
            raise Unreadable("a field of the upload has no plain name")
        if re.search(rb"ur[il]s?(?![a-z])", field[2]) or (field[2] == b"purpose" and field[3]):
            raise Unreadable("an upload may not be a batch of requests, or name a URL")


def _members(value: dict[str, Any]) -> Members:
    members = {folded(key): member for key, member in value.items()}
    if len(members) < len(value):
        raise Unreadable("a JSON object has two keys that differ only in letter case or punctuation")
    return members


def _walk(value: Any, under: str) -> Iterator[Operation]:
    """`under` is the key that holds `value`, or the list that `value` is in."""
    checkpoint()
    if isinstance(value, list):
        for item in value:
            yield from _walk(item, under)
    elif isinstance(value, dict) and value.keys() <= _TEXT and under in _TEXT_HOLDERS:
        # A short cut, for speed.
        for key, member in value.items():
            if not isinstance(member, str):
                yield from _walk(member, key)
    elif isinstance(value, dict):
        members = _members(value)
        if under.endswith(_TOOL_KEYS):
            yield from _hosted_tools(value, members)
        data = _data_keys(members, under)
        for key, member in with_checkpoints(members.items()):
            if member is None or (isinstance(member, str) and key in _TEXT):
                continue
            # In Gemini's `predict`, the top `parameters` is no schema. It can say where the output goes.
            if (key not in _DATA and key not in data) or (key == "parameters" and not under):
                yield from _field(key, member, members, under)
    elif isinstance(value, str) and under.endswith(_URL_KEYS):
        if value and not value.startswith("data:") and not _OWN_FILE.fullmatch(value):
            yield Operation(Action.REMOTE_URL)
    elif under == "tools":
        raise Unreadable("a tool is not a JSON object")


def _data_keys(members: Members, under: str) -> set[str]:
    """A type counts only where such an object belongs, so that a request cannot pose as a tool's input."""
    if not isinstance(kind := members.get("type"), str):
        kind = ""
    if under in ("content", "instructions"):
        return _DATA_OF_BLOCK.get(kind, set())
    if under in ("input", "items", "tools", "addedtools"):
        return _DATA_OF_ITEM.get(kind, set())
    return _DATA_UNDER.get(under, set())


def _field(key: str, value: Any, members: Members, under: str) -> Iterator[Operation]:
    if key in _HOSTED_FIELDS:
        if value != []:
            yield Operation(Action.HOSTED_TOOL, _HOSTED_FIELDS[key])
    elif key in _HOSTED_TOP_FIELDS and not under:
        yield Operation(Action.HOSTED_TOOL, _HOSTED_TOP_FIELDS[key])
    elif key == "inputfileid" or (under == "inputconfig" and key != "requests"):
        raise Unreadable("a batch in a file cannot be judged: send its requests in the body")
    elif key == "model" and isinstance(value, str) and len(value) > LONGEST_NAME:
        raise Unreadable("the model's name is too long")
    elif key == "model" and isinstance(value, str) and _SEARCH_MODEL.search(value):
        yield Operation(Action.HOSTED_TOOL, "web_search")
    elif key == "prompt" and isinstance(value, dict) and "id" in (prompt := _members(value)):
        # A stored prompt brings its own tools. Its variables have names of the caller's choice.
        yield Operation(Action.HOSTED_TOOL, "stored_prompt")
        variables = prompt.get("variables")
        yield from _walk(list(variables.values()) if isinstance(variables, dict) else variables, "content")
    elif key == "tools" and isinstance(value, dict) and members.get("type") == "configuration_update":
        yield from _walk(list(_updated_tools(value)), "tools")
    elif key == "result" and isinstance(value, dict) and members.get("type") in _GEMINI_RESULTS:
        yield from _walk(_media_in_result(value), "content")
    elif key == "filedata" and isinstance(value, str):
        if "://" in value[:20]:
            yield Operation(Action.REMOTE_URL)
    else:
        yield from _walk(value, key)


def _updated_tools(update: dict[str, Any]) -> Iterator[Any]:
    """The tools that OpenAI's `configuration_update` switches on, by a definition or by a reference."""
    for change, entries in _members(update).items():
        if change not in ("add", "replace", "remove"):
            raise Unreadable(f"an update of the tools has the unknown key {quoted(change)}")
        if change == "remove" or entries is None:
            continue
        for entry in with_checkpoints(entries if isinstance(entries, list) else [entries]):
            if isinstance(entry, dict) and entry.keys() <= {"definition", "reference"}:
                yield from (tool for tool in entry.values() if tool is not None)
            else:
                yield entry
                # A lenient server would ignore the other keys, which make the entry look like a function.
                if isinstance(entry, dict) and (reference := _members(entry).get("reference")):
                    yield reference


def _media_in_result(result: dict[str, Any]) -> list[Any]:
    """An object that a function returns to Gemini is the caller's own data, unless it looks like media.

    Media belongs in a list. A lenient server could also take it on its own, or from a list named `items`.
    """
    blocks = [result]
    for key, member in result.items():
        if isinstance(member, list) and folded(key) == "items":
            blocks += (item for item in member if isinstance(item, dict))
    return [
        block
        for block in with_checkpoints(blocks)
        if any(member in _GEMINI_MEDIA and folded(key) == "type" for key, member in block.items())
    ]


def _hosted_tools(tool: dict[str, Any], members: Members) -> Iterator[Operation]:
    kind = members.get("type")
    if kind is not None and not isinstance(kind, str):
        raise Unreadable("a tool's type is not a string")
    if kind is not None and not _runs_on_client(kind, members):
        yield Operation(Action.HOSTED_TOOL, kind)
    # Anthropic's custom tool needs no type, but has a name.
    is_gemini = kind is None and "name" not in members
    for written, value in tool.items():
        key = folded(written)
        unknown = is_gemini and key not in _GEMINI_CLIENT_TOOLS and key not in _HOSTED_FIELDS
        if value is not None and (unknown or _GEMINI_HOSTED_TOOL.fullmatch(key)):
            yield Operation(Action.HOSTED_TOOL, written)


def _runs_on_client(kind: str, members: Members) -> bool:
    if kind == "shell":
        environment = members.get("environment")
        return environment is None or (
            isinstance(environment, dict) and _members(environment).get("type") == "local"
        )
    if kind == "tool_search":
        return members.get("execution") == "client"
    return bool(_CLIENT_TOOL.fullmatch(kind))
