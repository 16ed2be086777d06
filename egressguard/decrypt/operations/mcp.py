"""The Model Context Protocol's Streamable HTTP transport: JSON-RPC in a POST, JSON or events in return."""

import json
import re
from base64 import b64encode
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from egressguard.core.policy.operations import Action, Operation
from egressguard.core.policy.text import quoted
from egressguard.core.wire.attempt import Reply
from egressguard.decrypt.checkpoints import parsing, with_checkpoints
from egressguard.decrypt.operations.documents import folded, only_keys, parse_json, read_json_body
from egressguard.decrypt.operations.reader import LONGEST_NAME, Fields, Head, Reader, Unreadable, json_reply

_REQUEST_KEYS = ("jsonrpc", "id", "method", "params")
_RESPONSE_KEYS = ("jsonrpc", "id", "result", "error")
# What a client may send, up to revision 2026-07-28. An unknown method might be another way to call a tool.
_METHODS = re.compile(
    r"initialize|ping|server/discover|completion/complete|logging/setLevel|subscriptions/listen"
    r"|tools/(?:list|call)|prompts/(?:list|get)|tasks/(?:get|list|result|cancel|update)"
    r"|resources/(?:list|read|subscribe|unsubscribe|templates/list|directory/read)"
    r"|skills/(?:list|get)|notifications/[a-z_/]+"
)
# In the range that JSON-RPC leaves to applications.
_REFUSED = 403
_LINE = re.compile(rb"[^\r\n]+")
_EVENT_END = re.compile(rb"(?>\r\n|\n|\r){2}")


class McpReader(Reader):
    def __init__(self, head: Head, most: int) -> None:
        super().__init__(head, most)
        # A GET can resume the stream that an earlier `tools/list` was being answered on.
        self.may_list_tools = head.method == "GET"
        self._ids: list[str | int] = []
        self._batch = False

    def operations(self) -> Iterator[Operation]:
        head = self.head
        if any(folded(key.partition("[")[0]) in ("method", "params", "name") for key, _ in head.parameters()):
            raise Unreadable("the URL's query has a part of an MCP message")
        if head.method in ("GET", "DELETE") and not self.body:
            return
        if head.method != "POST":
            raise Unreadable("an MCP request is a POST, or a GET or DELETE without a body")
        document = read_json_body(head, self.body)
        self._batch = isinstance(document, list) and bool(document)
        messages = document if self._batch else [document]
        ids = (message.get("id") for message in messages[:100] if isinstance(message, dict))
        self._ids = [each for each in ids if isinstance(each, str | int) and len(str(each)) < 200]
        for message in with_checkpoints(messages):
            yield from self._read(message)

    def refusal(self, message: str, fields: Fields) -> Reply:
        error = {"code": _REFUSED, "message": message, "data": fields}
        replies = [{"jsonrpc": "2.0", "id": each, "error": error} for each in self._ids or (None,)]
        return json_reply(replies if self._batch else replies[0])

    def _read(self, message: Any) -> Iterator[Operation]:
        is_request = isinstance(message, dict) and "method" in message
        only_keys(message, _REQUEST_KEYS if is_request else _RESPONSE_KEYS, "the MCP message")
        method = message.get("method", "")
        if is_request and not (isinstance(method, str) and _METHODS.fullmatch(method)):
            named = quoted(method) if isinstance(method, str) else "that is not a string"
            raise Unreadable(f"the MCP method {named} is unknown")
        self._check_header("mcp-method", method)
        self.may_list_tools |= method == "tools/list"
        if method == "tools/call":
            params = message.get("params")
            if not isinstance(params, dict) or [key for key in params if folded(key) == "name"] != ["name"]:
                raise Unreadable("the call does not name one tool")
            # A server that trims the name or cuts it short would run another tool than a * matched.
            if not isinstance(name := params["name"], str) or not name.isprintable() or name != name.strip():
                raise Unreadable("the tool's name is not plain text")
            self._check_header("mcp-name", name)
            yield Operation(Action.TOOL, name)

    def _check_header(self, header: str, value: str) -> None:
        """A gateway may route by these copies of the body's fields."""
        if self.head.header(header) not in ("", value, f"=?base64?{b64encode(value.encode()).decode()}?="):
            raise Unreadable(f"the header {header} disagrees with the body")


class ToolListFilter:
    """Takes the tools that may not be called out of a response. Each event passes as soon as it is whole."""

    def __init__(self, permitted: Callable[[str], bool], *, events: bool) -> None:
        self._permitted = permitted
        self._events = events
        self.held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Raises Unreadable."""
        searched = max(0, len(self.held) - 3)
        self.held += chunk
        passed, start = [], 0
        for end in with_checkpoints(_EVENT_END.finditer(self.held, searched) if self._events else ()):
            passed.append(self._event(bytes(self.held[start : end.end()])))
            start = end.end()
        del self.held[:start]
        return b"".join(passed)

    def flush(self) -> bytes:
        """Raises Unreadable."""
        rest, self.held = bytes(self.held), bytearray()
        return self._event(rest) if self._events else self._document(rest)

    def _event(self, event: bytes) -> bytes:
        data, others = bytearray(), bytearray()
        for line in with_checkpoints(_LINE.finditer(event)):
            if line[0].startswith(b"data:"):
                data += line[0][5:] + b"\n"
            else:
                others += line[0] + b"\n"
        document = bytes(data)
        if not document or (filtered := self._document(document)) is document:
            return event
        return bytes(others) + b"data: %b\n\n" % filtered

    def _document(self, data: bytes) -> bytes:
        """`data` itself if nothing is taken out. What is not JSON passes, as a call is judged in any case."""
        with parsing(len(data)), suppress(ValueError, RecursionError):
            document = parse_json(data.removeprefix(BOM_UTF8), dict, float)
            messages = with_checkpoints(document if isinstance(document, list) else [document])
            if sum(map(self._take_out, messages)):
                return "".join(with_checkpoints(json.JSONEncoder().iterencode(document))).encode()
        return data

    def _take_out(self, message: Any) -> int:
        """How many tools the message has lost."""
        match message:
            case {"result": {"tools": list(tools)}}:
                message["result"]["tools"] = kept = list(filter(self._keeps, with_checkpoints(tools)))
                return len(tools) - len(kept)
        return 0

    def _keeps(self, tool: Any) -> bool:
        name = tool.get("name") if isinstance(tool, dict) else None
        return isinstance(name, str) and len(name) <= LONGEST_NAME and self._permitted(name)
