"""The secrets that `credential` entries point to. No message here holds one."""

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
        where = f"the file {quoted(str(path), 200)}"
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                secret = (file.read(_LONGEST + 1) or b"").removesuffix(b"\n").removesuffix(b"\r")
        except (OSError, ValueError) as error:
            raise MissingSecret(f"{where} cannot be read ({getattr(error, 'strerror', error)})") from None
        secret = secret.removeprefix(b"\xef\xbb\xbf")
    else:
        # What is not in capitals may be the secret itself, pasted into the wrong key.
        named = credential.from_env if (credential.from_env or "").isupper() else "that `from_env` names"
        where = f"the variable {named}"
        secret = os.fsencode(os.environ.get(credential.from_env or "", ""))
    if not secret:
        raise MissingSecret(f"{where} is empty or not set")
    if len(secret) >= _LONGEST or not _HEADER_SAFE.fullmatch(secret):
        raise MissingSecret(f"{where} is not one line of ASCII text")
    if credential.username is not None:
        secret = b64encode(credential.username.encode() + b":" + secret)
    return credential.format.encode().replace(b"{secret}", secret)


def missing_secrets(policy: Policy, policy_folder: Path) -> list[Problem]:
    problems = []
    for rule in policy.rules:
        if rule.credential:
            try:
                header_value(rule.credential, policy_folder)
            except MissingSecret as error:
                message = f"the secret for {rule.label} is missing: {error}"
                problems.append(Problem(rule.place, message, "Put it where the guard can read it"))
    return problems
