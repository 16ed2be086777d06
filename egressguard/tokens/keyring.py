"""The public keys that the policy names, kept up to date with their files.

The parser of keys is slow to load, so it is imported only for a policy that has keys.
tests/sandbox/test_run_start.py holds this.
"""

import logging
import threading
from pathlib import Path
from typing import NamedTuple

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.tokens.key_files import Key, key_file, read_key_file

logger = logging.getLogger(__name__)

# The fingerprints of the keys in each file that a policy names.
type Fingerprints = dict[str, list[str]]


class _File(NamedTuple):
    # Its bytes, or why it cannot be read.
    content: bytes | str
    keys: tuple[Key, ...]


class Keyring:
    """`prepare` and `refresh` read files, so a serving guard calls them in threads."""

    def __init__(self, policy_folder: Path) -> None:
        self._folder = policy_folder
        self._files: dict[str, _File] = {}
        self._last_read: dict[str, bytes | str] = {}
        self._reading = threading.Lock()

    def keys(self, name: str) -> tuple[Key, ...]:
        file = self._files.get(name)
        return file.keys if file else ()

    def fingerprints(self, policy: Policy) -> Fingerprints:
        return {name: sorted(key.fingerprint for key in self.keys(name)) for name in policy.callers.key_files}

    def prepare(self, policy: Policy) -> None:
        """Read the keys of a policy that is about to come into force. Raises PolicyError."""
        if not policy.callers.key_files:
            return
        from egressguard.tokens.keys import key_problems

        if errors := key_problems(policy, self._folder)[0]:
            raise PolicyError(errors)
        self.read(policy)

    def read(self, policy: Policy) -> None:
        """A file that cannot be used has no keys."""
        with self._reading:
            for name in policy.callers.key_files:
                self._use_content(name, self._read(name))

    def refresh(self, policy: Policy) -> bool:
        """Whether some keys changed. A file counts once it reads the same twice: it may be half written."""
        with self._reading:
            before = self._last_read
            now = self._last_read = {name: self._read(name) for name in policy.callers.key_files}
            changed = [
                name for name in now if now[name] == before.get(name) and self._use_content(name, now[name])
            ]
        return bool(changed)

    def _read(self, name: str) -> bytes | str:
        try:
            return read_key_file(key_file(name, self._folder))
        except BadValue as error:
            return error.message

    def _use_content(self, name: str, content: bytes | str) -> bool:
        from egressguard.tokens.keys import public_keys

        if name in self._files and self._files[name].content == content:
            return False
        try:
            if isinstance(content, str):
                raise BadValue(content, "Put it back")
            keys = public_keys(content)
        except BadValue as error:
            logger.error("every token that needs %s is refused: %s", name, error)
            keys = ()
        self._files[name] = _File(content, keys)
        return True
