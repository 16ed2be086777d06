"""Profiles: saved flags of `run`. Never read from the working directory, where an agent could write one."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from egressguard.config.places import default_policy
from egressguard.core.policy.problems import BadValue, PolicyError, Problem
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node, Pairs, parse
from egressguard.policy_file.fields import Reader, did_you_mean, one_of, read_boolean
from egressguard.policy_file.loading import read_file, read_preset

BUILT_IN = Path(__file__).parent.parent / "profiles"
_OWN_KEYS = ("version", "command", "presets", "credentials", "files", "share", "instructions")
_CREDENTIAL_KEYS = ("host", "header", "from_env")
# A relative path counts from the profile, so that the working directory has no say in these.
_GUARD_FILES = ("policy", "log", "state", "upstream-ca")

# A flag's name without its dashes, and its text. A switch has none.
type Given = tuple[str, str | None]


class Flag(NamedTuple):
    meaning: str
    metavar: str = ""
    # None for a switch. Raises BadValue.
    read: Callable[[str], object] | None = None
    repeatable: bool = False


@dataclass(slots=True)
class Profile:
    """Several profiles add up, in the order in which they were read."""

    flags: list[Given] = field(default_factory=list)
    # For the jail's home folder.
    files: dict[str, bytes] = field(default_factory=dict)
    share: list[str] = field(default_factory=list)
    # The files in which the agent looks for instructions. It reads the first that exists.
    instructions: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)

    def add(self, name: str, flags: Mapping[str, Flag]) -> None:
        """Raises BadValue, or PolicyError for mistakes in the file."""
        self.paths.append(path := self._find(name))
        reader = Reader(str(path))
        fields = reader.mapping(_parse(path), "a profile", (*_OWN_KEYS, *flags))
        reader.value(fields.pop("version", None), one_of("version that this release reads", "1"))
        for node in reader.items(fields.pop("profile", None)):
            reader.value(node, lambda text: self.add(text, flags))
        if command := fields.pop("command", None):
            is_line = isinstance(command.value, str)
            self.command = (reader.value(command, _words) or []) if is_line else reader.values(command, str)
        self.flags += (("preset", each) for each in reader.values(fields.pop("presets", None), read_preset))
        self.share += reader.values(fields.pop("share", None), _in_home)
        if instructions := fields.pop("instructions", None):
            self.instructions = reader.values(instructions, _in_home)
        for node in reader.items(fields.pop("credentials", None)):
            self.flags += _credential(reader, node, self.files)
        if files := fields.pop("files", None):
            self.files |= _files(reader, files)
        for key, node in fields.items():
            self.flags += _given(reader, key, node, flags)
        if reader.findings.problems:
            raise PolicyError(reader.findings.problems)

    def _find(self, name: str) -> Path:
        """The user's own comes first, and can build on the built-in one of its name."""
        known = known_profiles()
        found = [path for path in known if path.stem == name]
        if unread := [path for path in found if path not in self.paths]:
            return unread[0]
        if found:
            raise BadValue(f"the profile {quoted(name)} is read twice", "Name it only once")
        fix = did_you_mean(name, list(dict.fromkeys(path.stem for path in known)))
        raise BadValue(f"there is no profile {quoted(name)}, built in or in {_own_folder()}", fix)


def _own_folder() -> Path:
    return default_policy().parent / "profiles"


def known_profiles() -> list[Path]:
    return [path for folder in (_own_folder(), BUILT_IN) for path in sorted(folder.glob("*.y*ml"))]


def _parse(path: Path) -> Node:
    """With the policy's reader, whose messages speak of a policy."""
    try:
        return parse(read_file(path), str(path))
    except PolicyError as error:
        problems = []
        for each in error.problems:
            fix = "Check the file, or remove it" if "the policy" in each.message else each.fix
            problems.append(Problem(each.place, each.message.replace("the policy", "the profile"), fix))
        raise PolicyError(problems) from None


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise BadValue("the command has an open quotation mark", "Close it, or write a list") from None


def _in_home(text: str) -> str:
    name = PurePosixPath(text.removeprefix("~/"))
    if name.is_absolute() or ".." in name.parts or name.parts in ((), ("~",)):
        raise BadValue(f"{quoted(text)} is not in the home folder", "Write it like .config/tool.toml")
    return str(name)


def _word(text: str) -> str:
    """No message repeats the text: it may be a secret, pasted in place of its variable's name."""
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise BadValue("this is not one plain name", "Use letters, digits, dots, hyphens and underscores")
    return text


def _credential(reader: Reader, node: Node, files: dict[str, bytes]) -> Iterator[Given]:
    """Only if the variable is set. Otherwise the agent signs in by itself."""
    fields = reader.mapping(node, "a credential", (*_CREDENTIAL_KEYS, "files"), secret=True)
    host, header, variable = (reader.value(fields.get(key), _word) for key in _CREDENTIAL_KEYS)
    own_files = dict(_files(reader, fields["files"])) if "files" in fields else {}
    if not host or not variable or not variable.isidentifier():
        reader.complain(node, "a credential needs `host`, and a variable's name as `from_env`", "Give both")
    elif os.environ.get(variable, "").strip():
        files |= own_files
        yield "allow", f"credential:{host}:{header or 'Authorization'}:{variable}"


def _files(reader: Reader, node: Node) -> Iterator[tuple[str, bytes]]:
    for written, content in reader.mapping(node, "`files`", None).items():
        name = reader.value(Node(content.line, written), _in_home)
        if name and (text := reader.value(content, str)) is not None:
            yield name, f"{text}\n".encode()


def _given(reader: Reader, key: str, node: Node, flags: Mapping[str, Flag]) -> Iterator[Given]:
    flag = flags[key]
    if not (read := flag.read):
        wanted = reader.value(node, read_boolean)
        if wanted or f"no-{key}" in flags:
            yield key if wanted else f"no-{key}", None
        return

    def checked(text: str) -> str:
        if key in _GUARD_FILES and text != "-":
            text = str(Path(reader.file).parent / os.path.expanduser(text))
        read(text)
        return text

    if key == "env" and isinstance(node.value, Pairs):
        given = reader.mapping(node, "`env`", None).items()
        node = Node(node.line, [Node(each.line, f"{name}={reader.value(each, str)}") for name, each in given])
    values = reader.values(node, checked) if flag.repeatable else [reader.value(node, checked)]
    yield from ((key, value) for value in values if value is not None)
