"""What one tool says, and the safe ways of asking it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from egressguard.core.policy.hosts import Host, read_authority
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.policy_file.document import decode
from egressguard.policy_file.loading import read_file
from egressguard.tools.authoring.registries.project import Project

LEARN = "Use the tool once under `egressguard run --report`, then `egressguard learn`."
# The role of a page of links to Python's files, which is no index.
LINKS = "find-links"
_KINDS = {"pip": "pypi", "uv": "pypi", "npm": "npm", "cargo": "cargo"}
# Short words and numbers. A token in a mirror's path is longer, or mixes letters and digits.
_WORD = r"(?:[A-Z]?[a-z]{1,15}|v?[0-9]{1,10})"
_PLAIN_PATH = re.compile(rf"(?:/[+_]?(?:{_WORD}(?:[-_.@]{_WORD}){{0,4}}|-))*")
_PATIENCE = 30
_PORTS = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_URL = re.compile(r"(?:[a-z]+\+)?(?P<scheme>[a-z0-9]+)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.I | re.S)
# What a tool's answer or a settings file raises when it has not the shape that we expect.
FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)


class NoAnswer(Exception):
    """A tool gave no usable answer.

    The message never holds the tool's output, which may have a password in it.
    """


@dataclass(frozen=True, slots=True)
class Registry:
    """A URL's login and query are never kept, so no password or token can reach the policy."""

    tool: str
    host: Host
    port: int
    raw_tcp: bool = False
    role: str = ""
    built_in: bool = False
    # Why a person should look before it is allowed.
    doubt: str = ""
    # A kind of `packages`, or "git". It is empty for a registry that the guard does not understand.
    kind: str = ""
    # The path of the index. None if it may hold a token.
    path: str | None = None
    # For a host that serves only downloads, the host of their index.
    index: Host | None = None


class Survey:
    def __init__(self, tool: str, project: Project) -> None:
        self.tool = tool
        self.project = project
        self.environment = project.environment
        self.registries: list[Registry] = []
        # What could not be found out.
        self.gaps: list[str] = []

    def program(self, *names: str) -> str | None:
        """The first of these that is installed outside the project."""
        usual = next(filter(None, (shutil.which(name, path=self.project.whole_path) for name in names)), None)
        if usual and (self.project.holds(usual) or not os.path.isabs(usual)):
            self.gaps.append(f"{usual} is in this project, where an agent can write, so it was not run.")
        found = (shutil.which(name, path=self.environment["PATH"]) for name in names)
        return next((path for path in found if path and not self.project.holds(path)), None)

    def ask(self, *command: str) -> str:
        """Runs a tool in the root folder, so that it finds no settings that an agent planted."""
        try:
            done = subprocess.run(
                command,
                cwd="/",
                env=self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE,
                check=True,
            )
        except (OSError, subprocess.SubprocessError):
            raise NoAnswer(f"`{' '.join([Path(command[0]).name, *command[1:3]])}` failed") from None
        return done.stdout.decode(errors="replace")

    def read(self, path: Path) -> str | None:
        if not os.path.lexists(path):
            return None
        try:
            return decode(read_file(path), str(path))
        except PolicyError:
            self.unreadable(path)
            return None

    def unreadable(self, path: Path) -> None:
        self.gaps.append(f"{path} cannot be read. {LEARN}")

    def project_files(self, *patterns: str) -> Iterator[Path]:
        for folder in self.project.folders:
            for pattern in patterns:
                yield from sorted(folder.glob(pattern))

    def doubt(self, path: Path, *, in_project: bool = False) -> str:
        if in_project or self.project.holds(path):
            return f"from {path}, which an agent could have written"
        return ""

    def doubt_all_if_linked(self, *paths: Path) -> None:
        """Marks every answer as doubtful if one of the tool's settings files is a link into the project."""
        for doubt in filter(None, map(self.doubt, paths)):
            self.registries = [
                each if each.built_in or each.doubt else replace(each, doubt=doubt)
                for each in self.registries
            ]

    def add(
        self, url: str, role: str = "", *, built_in: bool = False, doubt: str = "", index: Host | None = None
    ) -> Registry | None:
        """Adds the registry at a URL. A local path is not a registry, and is skipped."""
        match = _URL.fullmatch(url.strip())
        scheme = match["scheme"].lower() if match else "file"
        if not match or scheme == "file":
            return None
        try:
            host, port = read_authority(match["authority"].rpartition("@")[2])
        except BadValue:
            host = None
        # With a / or # in a password, a part of it would pass for the host.
        if host is None or scheme not in _PORTS or re.search(r"[^/]@|^/@[^/]*[.:]", match["rest"]):
            where = f" ({doubt})" if doubt else ""
            self.gaps.append(f"no host could be read in one of its addresses{where}. {LEARN}")
            return None
        raw_tcp = not scheme.startswith("http")
        if raw_tcp and not doubt:
            doubt = "this also lets an agent push there"
        kind = "" if role == LINKS else _KINDS.get(self.tool, "")
        # Without the prefix, cargo takes an index for a git repository.
        if kind == "cargo" and not (index or url.strip().startswith("sparse+")):
            kind = "git"
        path = re.split("[?#]", match["rest"])[0].rstrip("/")
        shown, port = path if _PLAIN_PATH.fullmatch(path) else None, port or _PORTS[scheme]
        self.registries.append(
            Registry(self.tool, host, port, raw_tcp, role, built_in, doubt, kind, shown, index)
        )
        return self.registries[-1]

    def folder(self, variable: str, fallback: str) -> Path:
        chosen = Path(self.environment.get(variable, ""))
        return chosen if chosen.is_absolute() else self.project.home / fallback
