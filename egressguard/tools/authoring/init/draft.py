"""A policy on its way to being written, with its comments."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from egressguard.core.policy.text import printable
from egressguard.tools.authoring.editing.spelling import Fields, entry_text, value_text


@dataclass(slots=True)
class Entry:
    fields: Fields
    comment: str = ""
    # Written as a comment, for a person to decide.
    held: bool = False

    def __str__(self) -> str:
        comment = f"  # {printable(self.comment)}" if self.comment else ""
        return f"{'# ' if self.held else ''}- {entry_text(self.fields)}{comment}"


@dataclass(slots=True)
class Section:
    """The top level, or a client."""

    allow: list[Entry] = field(default_factory=list)
    deny: list[Entry] = field(default_factory=list)
    mode: str | None = None
    sources: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Remark:
    """Something that the user should know about what was written."""

    kind: str
    # A tool, or a file and line.
    source: str
    message: str

    def __str__(self) -> str:
        return printable(f"{self.kind}: {self.source}: {self.message}")


@dataclass(slots=True)
class Draft:
    title: str
    top: Section = field(default_factory=Section)
    clients: dict[str, Section] = field(default_factory=dict)
    presets: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)

    def remark(self, kind: str, source: object, message: str) -> None:
        self.remarks.append(Remark(kind, str(source), message))

    def text(self, *, is_default: bool = True) -> str:
        # Not its path, which would be wrong once the file is moved or committed.
        flag = "" if is_default else " --policy THIS_FILE"
        lines = [
            *_comment(self.title),
            "# Whatever is not allowed here is refused. A running guard picks up each save.",
            f"# Try it with `egressguard check{flag} URL`.",
            f"# Add to it with `egressguard allow{flag} HOST --for 1h`.",
            "version: 1",
            f"mode: {self.top.mode or 'enforce'}  # `report` logs unlisted public hosts and lets them by",
            "",
            "# Ready-made lists for agents, GitHub and Hugging Face: see `egressguard check --presets`.",
            "# The strict ones, such as anthropic-strict, also limit what may be done at those hosts.",
            f"presets: {value_text(self.presets)}",
            "",
            '# A name means ports 80 and 443. "*.example.org" means every name below example.org.',
            *(_listed("allow", self.top.allow) or ["allow: []"]),
        ]
        if self.top.deny:
            lines += ["", *_listed("deny", self.top.deny)]
        if self.clients:
            lines += ["", "clients:"]
        for name, section in self.clients.items():
            body = list(_client_lines(section))
            lines += [f"  {value_text(name)}:{'' if body else ' {}'}", *(f"    {line}" for line in body)]
        if self.remarks:
            lines += ["", *(line for each in dict.fromkeys(self.remarks) for line in _comment(str(each)))]
        return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        110,
        initial_indent="# ",
        subsequent_indent="#   ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def _client_lines(section: Section) -> Iterator[str]:
    if section.sources:
        yield f"from: {value_text(section.sources)}"
    if section.mode:
        yield f"mode: {section.mode}"
    yield from _listed("allow", section.allow)
    yield from _listed("deny", section.deny)


def _listed(key: str, entries: list[Entry]) -> list[str]:
    unique: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.held):
        unique.setdefault(entry_text(entry.fields), entry)
    lines = [f"  {entry}" for entry in unique.values()]
    if not entries:
        return []
    if all(entry.held for entry in entries):
        return [f"{key}: []  # once an entry below is in use, this line must have no []", *lines]
    return [f"{key}:", *lines]
