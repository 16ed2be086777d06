"""Profiles: saved flags of `run`. Never read from the working directory, where an agent could write one."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from egressguard.config.places import default_policy
from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.problems import BadValue, PolicyError, Problem
from egressguard.core.policy.text import quoted
from egressguard.policy_file.document import Node, Pairs, parse
from egressguard.policy_file.entries import read_deny
from egressguard.policy_file.fields import Reader, did_you_mean, one_of, read_boolean
from egressguard.policy_file.loading import read_file, read_preset
from egressguard.policy_file.logins import read_logins

BUILT_IN = Path(__file__).parent.parent / "profiles"
_OWN_KEYS = (
    *("version", "command", "resume", "files", "share", "share_from", "instructions"),
    *("presets", "credentials", "deny", "logins", "sign_in", "unasked"),
)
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


class SignInStep(NamedTuple):
    """What `egressguard login` runs, and what each home gets afterwards."""

    command: list[str]
    # Where the command leaves its stand-ins.
    file: str
    files: dict[str, bytes]


class ApiKey(NamedTuple):
    """An item of `credentials`. It counts only if its variable is set. Otherwise the agent signs in."""

    host: str
    header: str
    from_env: str
    # For the jail's home folder.
    files: dict[str, bytes]
    # The variables that send the agent to a gateway, and the arguments that do if it ignores them.
    url_env: list[str]
    url_args: list[str]
    # The agent's settings files, which can name a gateway under those names or under `url_keys`.
    url_files: list[str]
    url_keys: list[str]


@dataclass(slots=True)
class Profile:
    """Several profiles add up, in the order in which they were read."""

    flags: list[Given] = field(default_factory=list)
    # For the jail's home folder.
    files: dict[str, bytes] = field(default_factory=dict)
    share: list[str] = field(default_factory=list)
    # Folders of the home, each with the variable by which the user can keep it elsewhere.
    share_from: dict[str, str] = field(default_factory=dict)
    # The files in which the agent looks for instructions. It reads the first that exists.
    instructions: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    # The arguments with which `command` takes up its last conversation.
    resume: list[str] = field(default_factory=list)
    # Hosts that the agent calls by itself as it starts, and does not need.
    unasked: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    # Its `logins` and `deny`, as documents for the guard.
    rules: list[str] = field(default_factory=list)
    # The last that was read comes first.
    sign_ins: list[SignInStep] = field(default_factory=list)
    keys: list[ApiKey] = field(default_factory=list)

    def add(self, name: str, flags: Mapping[str, Flag]) -> None:
        """Raises BadValue, or PolicyError for mistakes in the file."""
        self.paths.append(path := self._find(name))
        reader = Reader(str(path))
        fields = reader.mapping(_parse(path), "a profile", (*_OWN_KEYS, *flags))
        reader.value(fields.pop("version", None), one_of("version that this release reads", "1"))
        for node in reader.items(fields.pop("profile", None)):
            reader.value(node, lambda text: self.add(text, flags))
        if command := fields.pop("command", None):
            program, self.command = self.command[:1], _command(reader, command)
            if self.command[:1] != program:
                self.resume = []
        if resume := fields.pop("resume", None):
            self.resume = _command(reader, resume)
        self.unasked += map(str, reader.values(fields.pop("unasked", None), read_host))
        self.rules += _rules(reader, fields.pop("logins", None), fields.pop("deny", None))
        if (sign_in := fields.pop("sign_in", None)) and (step := _sign_in(reader, sign_in)):
            self.sign_ins.insert(0, step)
        self.flags += (("preset", each) for each in reader.values(fields.pop("presets", None), read_preset))
        self.share += reader.values(fields.pop("share", None), _in_home)
        if share_from := fields.pop("share_from", None):
            self.share_from |= _by_name_in_home(reader, share_from, "`share_from`", _word)
        if instructions := fields.pop("instructions", None):
            self.instructions = reader.values(instructions, _in_home)
        for node in reader.items(fields.pop("credentials", None)):
            self.keys += _credential(reader, node)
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


def _command(reader: Reader, node: Node) -> list[str]:
    return (reader.value(node, _words) or []) if isinstance(node.value, str) else reader.values(node, str)


def _rules(reader: Reader, logins: Node | None, deny: Node | None) -> Iterator[str]:
    """The guard reads them as part of the policy. They are read here too, so that an error has its line."""
    if logins:
        read_logins(reader, logins)
        yield json.dumps({"logins": _as_data(logins)})
    if deny:
        for entry in reader.items(deny):
            read_deny(reader, entry)
        yield json.dumps({"deny": _as_data(deny)})


def _as_data(node: Node) -> object:
    if isinstance(node.value, Pairs):
        return {str(key.value): _as_data(value) for key, value in node.value}
    return list(map(_as_data, node.value)) if isinstance(node.value, list) else node.value


def _sign_in(reader: Reader, node: Node) -> SignInStep | None:
    fields = reader.mapping(node, "`sign_in`", ("command", "file", "files"))
    command = _command(reader, fields["command"]) if "command" in fields else []
    if not (command and "file" in fields):
        fix = "Give the command that signs in, and the file in the home folder that it stores its tokens in"
        reader.complain(node, "`sign_in` needs `command` and `file`", fix)
        return None
    files = dict(_files(reader, fields["files"])) if "files" in fields else {}
    return SignInStep(command, reader.value(fields["file"], _in_home) or "", files)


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


def _credential(reader: Reader, node: Node) -> Iterator[ApiKey]:
    fields = reader.mapping(node, "a credential", ApiKey._fields, secret=True)
    host, header, variable = (reader.value(fields.get(key), _word) for key in ("host", "header", "from_env"))
    url_env, url_keys = (reader.values(fields.get(key), _word) for key in ("url_env", "url_keys"))
    url_args, url_files = (reader.values(fields.get(key), str) for key in ("url_args", "url_files"))
    own_files = dict(_files(reader, fields["files"])) if "files" in fields else {}
    if not host or not variable or not variable.isidentifier():
        reader.complain(node, "a credential needs `host`, and a variable's name as `from_env`", "Give both")
    elif (url_args or url_files or url_keys) and not url_env:
        reader.complain(node, "`url_args`, `url_files` and `url_keys` need `url_env`", "Add it")
    else:
        header = header or "Authorization"
        yield ApiKey(host, header, variable, own_files, url_env, url_args, url_files, url_keys)


def _files(reader: Reader, node: Node) -> Iterator[tuple[str, bytes]]:
    for name, text in _by_name_in_home(reader, node, "`files`", str):
        yield name, f"{text}\n".encode()


def _by_name_in_home(
    reader: Reader, node: Node, what: str, read: Callable[[str], str]
) -> Iterator[tuple[str, str]]:
    for written, value in reader.mapping(node, what, None).items():
        name = reader.value(Node(value.line, written), _in_home)
        if name and (text := reader.value(value, read)) is not None:
            yield name, text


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
    if key == "env":
        # A profile passes a variable on if it is set, and otherwise has nothing to complain of.
        values = [each for each in values if each and ("=" in each or each in os.environ)]
    yield from ((key, value) for value in values if value is not None)
