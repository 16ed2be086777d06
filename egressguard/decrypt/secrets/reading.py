"""The secrets that `credential` and `secrets` point to. No message here holds one."""

import os
import re
from base64 import b64encode
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import Problem
from egressguard.core.policy.rules import Credential
from egressguard.core.policy.secrets import SHORTEST, Source
from egressguard.core.policy.text import quoted
from egressguard.policy_file.encoding import decode_text

LONGEST = 16 * 1024
_HEADER_SAFE = re.compile(rb"[\x20-\x7e]+")
# Words in capitals. Anything else may be the secret itself, pasted into the wrong key.
_PLAINLY_A_VARIABLE = re.compile(r"(?:[A-Z]{0,12}+(?:[0-9]{1,2}[A-Z]?)?+(?:_|$))++")


class MissingSecret(Exception):
    pass


def secret_file(credential: Credential | Source, policy_folder: Path) -> Path | None:
    """A relative `from_file` starts at the policy's folder."""
    if credential.from_file is None:
        return None
    return policy_folder / os.path.expanduser(credential.from_file)


def read_secret(source: Source, policy_folder: Path, *, for_header: bool = True) -> bytes:
    """From a file or a variable. Raises MissingSecret."""
    if path := secret_file(source, policy_folder):
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                data = file.read(LONGEST) or b""
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a path"
            raise MissingSecret(f"{_file_name(path)} cannot be read ({cause})") from None
        where = f"the file {quoted(str(path), 200)}"
        secret = decode_text(data, "replace").strip().encode()
    else:
        name = source.from_env or ""
        where = f"the variable {name if _PLAINLY_A_VARIABLE.fullmatch(name) else 'that `from_env` names'}"
        data = os.fsencode(os.environ.get(name, ""))
        secret = data.strip()
    if not secret:
        raise MissingSecret(f"{where} is empty or not set")
    if for_header:
        return checked_for_header(secret, len(data), where)
    if len(data) >= LONGEST or len(secret) < SHORTEST:
        raise MissingSecret(f"{where} must hold from {SHORTEST} characters to 16 KiB")
    return secret


def checked_for_header(secret: bytes, size_read: int, where: str) -> bytes:
    if size_read >= LONGEST or not _HEADER_SAFE.fullmatch(secret):
        raise MissingSecret(f"{where} is not one line of ASCII text")
    return secret


def as_sent(credential: Credential, secret: bytes) -> bytes:
    """With a user name, the secret is the password of HTTP Basic."""
    return secret if credential.username is None else b64encode(credential.username.encode() + b":" + secret)


def value_to_send(credential: Credential, secret: bytes) -> bytes:
    return credential.format.encode().replace(b"{secret}", as_sent(credential, secret))


def forms_to_mask(credential: Credential, secret: bytes) -> set[bytes]:
    if credential.query:
        # A redirect that quotes the request's URL encodes it a second time.
        return {secret, quote(secret, safe="").encode()}
    return {secret, as_sent(credential, secret)}


def _file_name(path: Path) -> str:
    """Only what exists is named, because `from_file` may hold the secret itself."""
    if os.path.lexists(path):
        return f"the file {quoted(str(path), 200)}"
    folder = f" in {quoted(str(path.parent), 200)}" if os.path.isdir(path.parent) else ""
    return f"the file that `from_file` names{folder}"


def missing_secrets(policy: Policy, policy_folder: Path) -> list[Problem]:
    """No `from_command` is run, and no AWS key is fetched: only a serving guard does that."""
    problems = []
    present: set[Credential] = set()
    for rule in policy.rules:
        for credential in rule.credentials:
            if credential.aws and not find_spec("botocore"):
                fix = "Install egressguard again with the extra `aws`, as its README shows"
                problems.append(Problem(rule.place, "`aws_sigv4` needs botocore", fix))
            if credential.source.is_slow or credential in present:
                continue
            try:
                read_secret(credential.source, policy_folder)
                present.add(credential)
            except MissingSecret as error:
                message = f"the secret for {rule.label} is missing: {error}"
                problems.append(Problem(rule.place, message, "Put it where the guard can read it"))
    for secret in policy.secrets:
        try:
            if not secret.of_credential:
                read_secret(secret.source, policy_folder, for_header=False)
        except MissingSecret as error:
            message = f"this secret cannot be watched for: {error}"
            problems.append(
                Problem(secret.place, message, "Put it where the guard can read it, or remove it")
            )
    return problems
