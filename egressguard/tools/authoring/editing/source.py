"""Small changes to a policy's text.

A round trip through a YAML library would requote, reindent and reflow the whole file. Here the parser only
says where things are, and every other byte stays.
"""

import codecs
import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from egressguard.policy_file.encoding import encoding_of
from egressguard.tools.authoring.editing.spelling import value_text

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LINE_END = re.compile(r"\r\n?|\n")
_DASH = re.compile(r"(?<=[\r\n])( *-)( +|(?=[\r\n]))")
# The colon of the last key, with only blanks and comments after it.
_KEY_END = re.compile(r":(?:\s|(?<=\s)#[^\r\n]*+)*+\Z")
_COMMENT = re.compile(r"#[^\r\n]*")


class Uneditable(Exception):
    """The layout is valid, but not one that can be changed with certainty."""


@dataclass(slots=True)
class Span:
    """Where a value stands in the text. A mapping's children are its keys and values in turn."""

    kind: str
    line: int
    start: int
    end: int
    text: str = ""
    flow: bool = False
    children: list["Span"] = field(default_factory=list)

    def position(self, key: str, *, any_case: bool = True) -> int | None:
        if self.kind != "mapping":
            raise Uneditable
        for position in range(0, len(self.children), 2):
            written = self.children[position].text.strip()
            if (written.lower() if any_case else written) == key:
                return position
        return None

    def get(self, key: str, *, any_case: bool = True) -> "Span | None":
        position = self.position(key, any_case=any_case)
        return None if position is None else self.children[position + 1]


class Source:
    """The text of a valid policy. Changes are collected, and applied together by `changed`."""

    def __init__(self, data: bytes) -> None:
        self._mark, self._encoding = b"", encoding_of(data)
        if data.startswith(codecs.BOM_UTF16_BE):
            # Python's "utf-16" would write the file back in this machine's byte order.
            self._mark, self._encoding = codecs.BOM_UTF16_BE, "utf-16-be"
        self._text = data[len(self._mark) :].decode(self._encoding)
        ends = list(_LINE_END.finditer(self._text))
        self._newline = ends[0][0] if ends else "\n"
        self._line_starts = [0, *(end.end() for end in ends), len(self._text)]
        self._changes: list[tuple[int, int, str]] = []
        self.root = self._outline()
        self._is_json = self.root.flow and _is_json(self._text)

    def changed(self) -> bytes:
        text, done = "", 0
        for start, end, new in sorted(self._changes, key=lambda change: change[0]):
            text, done = text + self._text[done:start] + new, end
        return self._mark + (text + self._text[done:]).encode(self._encoding)

    def append(self, section: Span, key: str, item: object) -> None:
        """Add to the list under `key`, which may be missing, or be one value that stands for a list."""
        listed, text = section.get(key), self._spell(item)
        if listed is None and section.flow:
            self.put(section, key, [item])
        elif listed is None:
            indent = self._indent(section.children[0])
            self._add_line(section.end, f"{indent}{key}:{self._newline}{indent}  - {text}")
        elif listed.kind == "mapping" and not listed.flow:
            raise Uneditable
        elif listed.kind != "list":
            self._changes += [(listed.start, listed.start, "["), (listed.end, listed.end, f", {text}]")]
        elif not listed.flow:
            if not (dash := _DASH.search(self._text, self._line_starts[listed.line - 1])):
                raise Uneditable
            self._add_line(listed.end, f"{dash[1]}{dash[2] or ' '}{text}")
        elif not section.flow and self._text[listed.start - 1 : listed.end] == " []":
            self._changes.append((listed.start - 1, listed.end, ""))
            self._add_line(listed.end, f"{self._indent(section.children[0])}  - {text}")
        else:
            self._add_to_flow(listed, text)

    def put(self, mapping: Span, key: str, value: object) -> None:
        text = self._spell(value)
        if old := mapping.get(key):
            # A block scalar's span takes in its line ends.
            end = old.start + len(self._text[old.start : old.end].rstrip())
            self._changes.append((old.start, end, text))
        elif mapping.flow:
            self._add_to_flow(mapping, f"{self._spell(key)}: {text}")
        else:
            self._add_line(mapping.end, f"{self._indent(mapping.children[0])}{key}: {text}")

    def remove(self, mapping: Span, key: str) -> None:
        """Removes a key, which must not be the mapping's only one."""
        if (position := mapping.position(key)) is None:
            raise Uneditable
        start, end = mapping.children[position].start, mapping.children[position + 1].end
        before = mapping.children[position - 1].end if position else start
        after = end if position else mapping.children[2].start
        if "#" not in self._text[before:after]:
            start, end = before, after
        elif mapping.flow and (comma := re.match(r" *,", self._text[end:])):
            end += comma.end()
        self._changes.append((start, end, ""))

    def remove_item(self, listed: Span, position: int) -> None:
        """Removes an item. In a block list, its line and the comment on that line go too."""
        items = listed.children
        item = items[position]
        if listed.flow:
            if len(items) == 1:
                start, end = listed.start + 1, listed.end - 1
            elif position:
                start, end = items[position - 1].end, item.end
            else:
                start, end = item.start, items[1].start
            if "#" in self._text[start : item.start] + self._text[item.end : end]:
                raise Uneditable
            self._changes.append((start, end, ""))
            return
        line_end = _LINE_END.search(self._text, item.end - 1)
        self._changes.append(
            (self._line_starts[item.line - 1], line_end.end() if line_end else len(self._text), "")
        )
        if len(items) == 1:
            if not (key := _KEY_END.search(self._text, 0, listed.start)):
                raise Uneditable
            self._changes.append((key.start() + 1, key.start() + 1, " []"))

    def _spell(self, value: object) -> str:
        return json.dumps(value, ensure_ascii=False) if self._is_json else value_text(value)

    def _before(self, line: int, offset: int) -> str:
        return self._text[self._line_starts[line - 1] : offset]

    def _indent(self, span: Span) -> str:
        return re.sub(r"\S", " ", self._before(span.line, span.start))

    def _add_line(self, after: int, line: str) -> None:
        """Adds a line below the one that holds `after`, so that a comment there stays with its entry."""
        if self._text[after - 1] in "\r\n":
            self._changes.append((after, after, line + self._newline))
            return
        end = _LINE_END.search(self._text, after)
        at = end.start() if end else len(self._text)
        self._changes.append((at, at, self._newline + line))

    def _add_to_flow(self, collection: Span, text: str) -> None:
        closing = collection.end - 1
        if not collection.children:
            self._changes.append((closing, closing, text))
            return
        last = collection.children[-1]
        gap = self._text[last.end : closing]
        if not _LINE_END.search(gap):
            self._changes.append((last.end, last.end, f", {text}"))
            return
        has_comma = "," in _COMMENT.sub("", gap)
        if not has_comma:
            self._changes.append((last.end, last.end, ","))
        leader = collection.children[-2] if collection.kind == "mapping" else last
        self._add_line(last.end, f"{self._indent(leader)}{text}{',' if has_comma else ''}")

    def _outline(self) -> Span:
        documents = Span("list", 1, 0, 0)
        inside = [documents]
        for event in yaml.parse(self._text, Loader=_LOADER):
            if isinstance(event, yaml.CollectionEndEvent):
                span = inside.pop()
                # A block's own end mark lies beyond the comments that follow it.
                span.end = self._offset(event.end_mark) if span.flow else span.children[-1].end
            elif isinstance(event, yaml.NodeEvent):
                inside[-1].children.append(span := self._span(event))
                if isinstance(event, yaml.CollectionStartEvent):
                    inside.append(span)
        return next(span for span in documents.children if span.kind == "mapping")

    def _span(self, event: Any) -> Span:
        kinds = {yaml.MappingStartEvent: "mapping", yaml.SequenceStartEvent: "list"}
        return Span(
            kinds.get(type(event), "value"),
            event.start_mark.line + 1,
            self._offset(event.start_mark),
            self._offset(event.end_mark),
            getattr(event, "value", ""),
            bool(getattr(event, "flow_style", False)),
        )

    def _offset(self, mark: Any) -> int:
        return int(self._line_starts[mark.line] + mark.column)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
