"""Reading a policy from disk, with its presets."""

import os
import shlex
import stat
from functools import cache
from pathlib import Path

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.policy_file.document import LARGEST_FILE
from egressguard.policy_file.schema import Flags, read_policy, read_preset_name

REFUSE_EVERYTHING = b"allow: []\n"
PRESET_FOLDER = Path(__file__).parent.parent / "presets"
# For editors only. The readers decide what is valid, and a test holds the schema equal to them.
SCHEMA_FILE = Path(__file__).with_name("policy.schema.json")


@cache
def presets() -> dict[str, bytes]:
    return {path.stem: path.read_bytes() for path in sorted(PRESET_FOLDER.glob("*.yaml"))}


def read_preset(text: str) -> str:
    return read_preset_name(presets(), text)


def read_file(path: Path) -> bytes:
    """The policy's bytes, up to one more than a policy may have. Raises PolicyError."""
    fix = f"Check the path, or write a first policy with `egressguard init --policy {shlex.quote(str(path))}`"
    try:
        # A named pipe in the policy's place must not block us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return file.read(LARGEST_FILE + 1)
        cause = "it is not a regular file"
    except OSError as error:
        cause = error.strerror or str(error)
        if isinstance(error, PermissionError):
            fix = f"Let user {os.geteuid()} read it and enter its folder"
    raise PolicyError([Problem(Place(str(path)), f"the policy cannot be read ({cause})", fix)])


def policy_from(data: bytes, name: str, flags: Flags | None = None) -> Policy:
    """Raises PolicyError. Secrets are not looked at: see `secrets.missing_secrets`."""
    return read_policy(data, name, presets(), flags)


def load_policy(path: Path, flags: Flags | None = None) -> Policy:
    return policy_from(read_file(path), str(path), flags)
