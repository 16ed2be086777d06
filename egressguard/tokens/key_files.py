"""Where the keys of tokens lie. `keys` parses them, with libraries that most policies do not need."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from egressguard.core.policy.problems import BadValue
from egressguard.core.policy.text import quoted

_LARGEST_FILE = 1024 * 1024


@dataclass(frozen=True, slots=True, eq=False)
class Key:
    material: Any
    algorithm: str
    # Its `kid`. Only the keys of a JWKS have one.
    id: str | None = None
    # The SHA-256 of a public key in DER, by which the log names it.
    fingerprint: str = ""


def key_file(name: str, policy_folder: Path) -> Path:
    """A relative `signed_by` starts at the policy's folder."""
    return policy_folder / os.path.expanduser(name)


def read_key_file(path: Path) -> bytes:
    """Raises BadValue."""
    try:
        # A named pipe in the key's place must not block us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            return file.read(_LARGEST_FILE) or b""
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a path"
        # The key itself may have been pasted in place of its file's name.
        name = "the key file" if "-----" in str(path) else f"the key file {quoted(str(path), 200)}"
        raise BadValue(f"{name} cannot be read ({cause})", "Check the path") from None
