"""The stored sign-ins. Each owner has a folder under STATE/logins, with one file for each sign-in.

An owner is a client, a sandbox, a jail's home or a profile. A stand-in is looked up only in the folders of
its caller, so it is worthless to anyone else. Every guard and worker reads the files afresh for each request.
"""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from egressguard.core.policy.identity import Identity

VERSION = 1
ACCESS, REFRESH, IDENTITY = "access_token", "refresh_token", "id_token"
STAND_IN = re.compile(rf"egressguard-([0-9a-f]{{32}})-({ACCESS}|{REFRESH}|{IDENTITY})")
# Each one's tokens are masked in every response, so a sandbox must not be able to pile them up.
MOST_SIGN_INS = 100
# A file is written under this name and then renamed.
_UNFINISHED = "unfinished"
# Enough for three tokens of the greatest length, and the three before them.
_RESERVED_BYTES = 128 * 1024


class UnreadableSignIn(Exception):
    pass


@dataclass(slots=True)
class SignIn:
    owner: str
    # The login's name and token URL. Only the URL decides which login the sign-in belongs to.
    login: str
    token_url: str
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    created: float = field(default_factory=time.time)
    # By their fields' names in a token answer.
    tokens: dict[str, str] = field(default_factory=dict, repr=False)
    # What each token was before the last refresh. It may still be valid, so it is masked too.
    previous: dict[str, str] = field(default_factory=dict, repr=False)
    # When the access token expires, if the server said so.
    expires: float | None = None
    # The fields of the sign-in's request that name its client and audience.
    terms: dict[str, str] = field(default_factory=dict)

    @property
    def short_id(self) -> str:
        """What users see and type. The whole ID is as good as a stand-in."""
        return self.id[:8]

    def stand_in(self, kind: str) -> str:
        return f"egressguard-{self.id}-{kind}"

    def renew(self, tokens: dict[str, str], lifetime: float | None) -> None:
        """A token that the server did not send again stays as it is."""
        self.previous |= {kind: old for kind, old in self.tokens.items() if tokens.get(kind, old) != old}
        self.tokens |= tokens
        self.expires = None if lifetime is None else time.time() + lifetime

    @property
    def is_spent(self) -> bool:
        return REFRESH not in self.tokens and self.expires is not None and self.expires < time.time()


class SignIns:
    """One owner's sign-ins. The methods raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, sign_in_id: str) -> SignIn | None:
        """Raises UnreadableSignIn."""
        return self.read(f"{sign_in_id}.json", SignIn)

    def read[T](self, name: str, kind: Callable[..., T]) -> T | None:
        """Raises UnreadableSignIn."""
        path = self.folder / name
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("version") != VERSION:
                raise UnreadableSignIn(f"{path} was written by a later release")
            return kind(**fields)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UnreadableSignIn(f"{path} is damaged") from None

    def __iter__(self) -> Iterator[SignIn]:
        """Those that can be read. No token of another is ever sent."""
        for path in self.folder.glob("*.json"):
            with suppress(UnreadableSignIn):
                if sign_in := self.find(path.stem):
                    yield sign_in

    def save(self, sign_in: SignIn) -> None:
        self.write(f"{sign_in.id}.json", asdict(sign_in))

    def write(self, name: str, fields: dict[str, Any]) -> None:
        """Call it under the lock. It waits for the disk, since a rotated token exists nowhere else."""
        self._write_unfinished(json.dumps({"version": VERSION, **fields}).encode())
        (self.folder / _UNFINISHED).replace(self.folder / name)
        handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)

    def reserve(self) -> None:
        """Takes the space for the next `write`, so that a full disk shows before a token is spent."""
        self._write_unfinished(bytes(_RESERVED_BYTES))

    def _write_unfinished(self, data: bytes) -> None:
        # Truncating the file first would give the reserved space away.
        with open(os.open(self.folder / _UNFINISHED, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())

    def remove(self, sign_in: SignIn) -> None:
        (self.folder / f"{sign_in.id}.json").unlink(missing_ok=True)

    def has_room(self) -> bool:
        """Also drops the sign-ins that have expired and cannot be refreshed."""
        stored = list(self)
        for sign_in in stored:
            if sign_in.is_spent:
                self.remove(sign_in)
        return sum(not each.is_spent for each in stored) < MOST_SIGN_INS

    def lock(self, *, wait: bool) -> int:
        """Keeps every other request and process from changing these sign-ins, until the result is closed."""
        for each in (self.folder.parent, self.folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            os.close(handle)
            raise
        return handle

    @contextmanager
    def locked(self) -> Iterator[None]:
        handle = self.lock(wait=True)
        try:
            yield
        finally:
            os.close(handle)


class LoginStore:
    """`run_owners` are set under `run`: the jail's home, and then the profiles whose sign-ins it may use."""

    def __init__(self, state: Path, run_owners: Sequence[str] = ()) -> None:
        self.state = state
        self.folder = state / "logins"
        self._run_owners = run_owners
        # A guard that is stopping begins no refresh, and waits for those that are under way.
        self.stopping = False
        self.refreshes = 0

    def owners_for(self, caller: Identity) -> Sequence[str]:
        """Those whose sign-ins the caller may use. A new sign-in belongs to the first."""
        return self._run_owners or [f"{'sandbox' if caller.sandbox else 'client'} {caller.account}"]

    def of(self, owner: str) -> SignIns:
        return SignIns(self.folder / hashlib.sha256(os.fsencode(owner)).hexdigest()[:32])

    def __iter__(self) -> Iterator[SignIn]:
        for folder in self.folder.glob("*/"):
            yield from SignIns(folder)
