"""What was asked of one run."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path

from egressguard.config.places import command_line, default_log, default_policy, default_state
from egressguard.config.settings import read_admin, read_store
from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted
from egressguard.guest.relay.names import DEFAULT_RANGE
from egressguard.jail.network import Network
from egressguard.jail.profiles import SignInStep
from egressguard.jail.view import Mount
from egressguard.log.runs import VERIFY_RUN
from egressguard.policy_file.flags import PRESET

RELAY_IMAGE = "python:3.13-slim"
_FOR_AN_OWN_GUARD = (
    *("policy", "preset", "report", "ask", "ask-command", "admin", "forward", "dns", "limit"),
    *("upstream-proxy", "upstream-resolves", "upstream-direct"),
)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def read_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise BadValue(f"{quoted(text)} cannot be a name", "Use up to 64 letters, digits, dots and hyphens")
    if VERIFY_RUN.fullmatch(text):
        raise BadValue("such names are kept for runs of `egressguard verify`", "Choose another")
    return text


def store_file() -> Path | None:
    """The file that EGRESSGUARD_STORE names, if it names one. Raises BadValue."""
    store = (text := os.environ.get("EGRESSGUARD_STORE")) and read_store(text)
    return store if isinstance(store, Path) else None


@dataclass(frozen=True, slots=True)
class Options:
    """Each is the flag of that name, but for the first block. Raises BadValue."""

    command: Sequence[str] = ()
    # The profiles that were read, and the files that they put in the jail's home folder.
    profiles: Sequence[Path] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    # The profiles' keys of these names.
    share: Sequence[str] = ()
    share_from: Mapping[str, str] = field(default_factory=dict)
    instructions: Sequence[str] = ()
    sign_ins: Sequence[SignInStep] = ()
    resume: Sequence[str] = ()
    # The profile's `command`, if this run is of that program.
    agent: Sequence[str] = ()
    # The guard's settings of these names.
    unasked: Sequence[str] = ()
    profile_rules: Sequence[str] = ()
    login_owners: Sequence[str] = ()
    # For `egressguard.Sandbox`: the guard's socket to it. Commands then come over standard input.
    harness: int | None = None
    # Whether the working directory is an empty one that the harness will remove.
    starts_empty: bool = False

    policy: Path | None = None
    allow: Sequence[str] = ()
    preset: Sequence[str] = ()
    report: bool = False
    client: str | None = None
    guard: Path | None = None
    key: Path | None = None
    verify: bool = False
    image: str | None = None
    relay_image: str = RELAY_IMAGE
    memory: int | None = None
    cpus: float | None = None
    mount: Sequence[Mount] = ()
    hide: Sequence[str] = ()
    env: Sequence[tuple[str, str | None]] = ()
    home: str | None = None
    project_home: str | None = None
    no_overlay: bool = False
    include: Sequence[str] = ()
    fresh: bool = False
    apply: bool = False
    expose_home: bool = False
    name: str | None = None
    timeout: float | None = None
    fail_on_refusal: bool = False
    ask: bool = False
    ask_command: str | None = None
    admin: str | None = None
    publish: Sequence[tuple[int, int]] = ()
    forward: Sequence[int] = ()
    no_capture: bool = False
    capture_range: IPv4Network | None = None
    log: Path = field(default_factory=default_log)
    state: Path = field(default_factory=default_state)
    dns: Sequence[str] = ()
    limit: Sequence[str] = ()
    upstream_ca: Path | None = None
    upstream_proxy: str | None = None
    upstream_resolves: bool = False
    upstream_direct: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.no_overlay and (self.apply or self.include):
            raise BadValue(
                "--apply and --include have no meaning with --no-overlay", "It shares the real folder"
            )
        if (self.memory or self.cpus) and not self.image:
            raise BadValue("--memory and --cpus need --image", "The jail cannot enforce them")
        self._check_shared_guard()
        if self.no_capture and self.capture_range:
            raise BadValue("--capture-range has no meaning with --no-capture", "Give only one")
        if self.admin and (page := read_admin(self.admin)) and page[1] in self.forward:
            raise BadValue(f"{page[1]} is the guard's own --admin port", "It cannot be forwarded")
        if both := {port for pair in self.publish for port in pair}.intersection(self.forward):
            raise BadValue(f"port {min(both)} is both published and forwarded", "Choose one direction")

    def _check_shared_guard(self) -> None:
        if not self.guard:
            if self.key:
                raise BadValue("--key signs a token for a shared guard", "Name that guard with --guard")
            return
        given = [f"--{name}" for name in _FOR_AN_OWN_GUARD if getattr(self, name.replace("-", "_"))]
        if self.profile_rules or any(each.startswith((PRESET, "credential:")) for each in self.allow):
            given.append("a profile's presets, credentials and rules")
        if given:
            raise BadValue(f"{given[0]} cannot go with --guard", "That guard's policy and flags decide this")
        if self.harness:
            raise BadValue("a Sandbox has a guard of its own", "Use `egressguard run --guard` instead")
        if self.fail_on_refusal:
            raise BadValue("a shared guard cannot promise to report each refusal", "Read its log instead")
        if (self.key or self.client or self.allow or self.verify) and not (self.key and self.client):
            raise BadValue(
                "with --guard, --allow and --verify need a token, which needs both --key and --client",
                "Give the private key of a client that has `signed_by`",
            )

    @property
    def policy_file(self) -> Path:
        return self.policy or default_policy()

    @property
    def network(self) -> Network:
        stand_ins = None if self.no_capture else self.capture_range or DEFAULT_RANGE
        return Network(stand_ins, self.publish, list(dict.fromkeys(self.forward)))

    def allowed(self) -> list[str]:
        presets = (f"{PRESET}{name}" for name in dict.fromkeys(self.preset))
        return [*presets, *self.allow, *(f"tcp://127.0.0.1:{port}" for port in dict.fromkeys(self.forward))]

    @property
    def only_verifies(self) -> bool:
        """In a fresh jail that name is our own code, unless the home folder can add to Python's path."""
        is_plain = not (self.name or self.image or self.guard or self.home or self.expose_home or self.files)
        return is_plain and list(self.command[:2]) == ["egressguard", "verify"]

    def run_name(self, work: Path) -> str:
        if self.name:
            return self.name
        if self.only_verifies:
            return f"verify-{os.urandom(4).hex()}"
        stem = re.sub(r"[^A-Za-z0-9]+", "-", work.name)[:30].strip("-")
        return f"{stem or 'run'}-{os.urandom(3).hex()}"

    def allow_command(self) -> str:
        return command_line("allow", *(("--client", self.client) if self.client else ()), policy=self.policy)

    def learn_command(self) -> str:
        return command_line("learn", policy=self.policy, log=self.log)
