"""The secrets that `credential` entries point to. No message here holds one."""

import json
import os
import re
from base64 import b64encode
from pathlib import Path

from egressguard.policy.model import Policy
from egressguard.policy.problems import Problem
from egressguard.policy.rules import Credential
from egressguard.policy.text import quoted

_LONGEST = 16 * 1024
_HEADER_SAFE = re.compile(rb"[\x20-\x7e]+")
# Words in capitals. Anything else may be the secret itself, pasted into the wrong key.
_PLAINLY_A_VARIABLE = re.compile(r"(?:[A-Z]{0,12}+(?:[0-9]{1,2}[A-Z]?)?+(?:_|$))++")


class MissingSecret(Exception):
    pass


def secret_file(credential: Credential, policy_folder: Path) -> Path | None:
    """A relative `from_file` starts at the policy's folder."""
    if credential.from_file is None:
        return None
    return policy_folder / os.path.expanduser(credential.from_file)


def header_value(credential: Credential, policy_folder: Path) -> bytes:
    """Reads the secret anew each time, so that a rotated file applies to the next request."""
    if path := secret_file(credential, policy_folder):
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                data = file.read(_LONGEST) or b""
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a path"
            raise MissingSecret(f"{_file_name(path)} cannot be read ({cause})") from None
        where = f"the file {quoted(str(path), 200)}"
        secret = data.decode(json.detect_encoding(data), "replace").strip().encode()
    else:
        name = credential.from_env or ""
        where = f"the variable {name if _PLAINLY_A_VARIABLE.fullmatch(name) else 'that `from_env` names'}"
        data = os.fsencode(os.environ.get(name, ""))
        secret = data.strip()
    if not secret:
        raise MissingSecret(f"{where} is empty or not set")
    if len(data) >= _LONGEST or not _HEADER_SAFE.fullmatch(secret):
        raise MissingSecret(f"{where} is not one line of ASCII text")
    if credential.username is not None:
        secret = b64encode(credential.username.encode() + b":" + secret)
    return credential.format.encode().replace(b"{secret}", secret)


def _file_name(path: Path) -> str:
    """Only what exists is named, because `from_file` may hold the secret itself."""
    if os.path.lexists(path):
        return f"the file {quoted(str(path), 200)}"
    folder = f" in {quoted(str(path.parent), 200)}" if os.path.isdir(path.parent) else ""
    return f"the file that `from_file` names{folder}"


def missing_secrets(policy: Policy, policy_folder: Path) -> list[Problem]:
    problems = []
    present: set[Credential] = set()
    for rule in policy.rules:
        if rule.credential and rule.credential not in present:
            try:
                header_value(rule.credential, policy_folder)
                present.add(rule.credential)
            except MissingSecret as error:
                message = f"the secret for {rule.label} is missing: {error}"
                problems.append(Problem(rule.place, message, "Put it where the guard can read it"))
    return problems
