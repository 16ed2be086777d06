"""New entries as a unified diff of the policy file, which leaves every other line as it is."""

import codecs
import difflib
import re
from collections.abc import Sequence
from typing import Any

import yaml

from egressguard.review.suggestions import Line

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_DASH = re.compile(r"^ *-(?= |$)")


def with_entries(text: str, client: str | None, entries: Sequence[Line]) -> str:
    """A valid policy with entries added to a client's `allow`. Check the result: aliases can mislead this."""
    section: Any = next(
        node for node in yaml.compose_all(text, _LOADER) if isinstance(node, yaml.MappingNode)
    )
    if client is not None:
        section = _value(_value(section, "clients"), client)
    allow = _value(section, "allow")
    lines = _LINE.findall(text if text.endswith("\n") else f"{text}\n")
    if allow is None and not section.flow_style:
        indent = " " * section.value[0][0].start_mark.column
        lines.insert(_last_line(section) + 1, f"{indent}allow:\n{_block(entries, indent + '  ')}")
    elif allow is None:
        line, indent = section.start_mark.line, _indent(lines, section)
        listed = f"allow: [{_flow(entries, indent)}]{', ' if section.value else ''}"
        _splice(lines, line, lines[line].index("{", section.start_mark.column) + 1, listed)
    elif not allow.flow_style:
        above = lines[allow.start_mark.line : allow.value[0].start_mark.line + 1]
        indent = next((dash[0][:-1] for dash in map(_DASH.match, above) if dash), "")
        lines.insert(_last_line(allow) + 1, _block(entries, indent))
    elif allow.value:
        end = allow.value[-1].end_mark
        _splice(lines, end.line, end.column, f",{_flow(entries, _indent(lines, allow))}")
    else:
        end = allow.end_mark
        _splice(lines, end.line, end.column - 1, _flow(entries, _indent(lines, allow)))
    return "".join(lines)


def _value(mapping: yaml.MappingNode, name: str) -> Any:
    pairs = mapping.value
    exact = (value for key, value in pairs if key.value == name)
    return next(exact, next((value for key, value in pairs if key.value.lower() == name.lower()), None))


def _last_line(node: yaml.Node) -> int:
    """The end mark of a block lies at whatever comes next, beyond the comments that belong to that."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    line: int = node.end_mark.line
    return line if node.end_mark.column else line - 1


def _indent(lines: list[str], node: yaml.Node) -> str:
    line: str = lines[node.start_mark.line]
    return " " * (len(line) - len(line.lstrip(" ")) + 2)


def _block(entries: Sequence[Line], indent: str) -> str:
    return "".join(f"{indent}- {text}  # {comment}\n" for text, comment in entries)


def _flow(entries: Sequence[Line], indent: str) -> str:
    commas = [","] * (len(entries) - 1) + [""]
    pairs = zip(entries, commas, strict=True)
    return (
        "".join(f"\n{indent}{text}{comma}  # {comment}" for (text, comment), comma in pairs) + f"\n{indent}"
    )


def _splice(lines: list[str], line: int, column: int, text: str) -> None:
    lines[line] = lines[line][:column] + text + lines[line][column:]


def edited(source: bytes, sections: dict[str | None, list[Line]]) -> bytes:
    """With the file's own line ends and byte order mark. Raises ValueError or YAMLError."""
    text = source.decode("utf-8-sig").replace("\r\n", "\n")
    for client, entries in sections.items():
        text = with_entries(text, client, entries)
    mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    return mark + (text.replace("\n", "\r\n") if b"\r\n" in source else text).encode()


def unified_diff(name: str, before: bytes, after: bytes) -> bytes:
    label = name.encode(errors="replace")
    lines = difflib.diff_bytes(
        difflib.unified_diff, before.splitlines(True), after.splitlines(True), label, label
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
