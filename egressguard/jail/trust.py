"""One jail's own trust folder. The state folder's public one changes with each guard that starts."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

from egressguard.config import trust
from egressguard.jail import nss, stores
from egressguard.jail.layout import Layout
from egressguard.jail.operations import Operation

# Abandoned folders are removed, so no name that a person chooses must match.
_PREFIX, _DIGITS = "jail-trust-", 16


def is_settled(state: Path, decrypts: bool) -> bool:
    """Whether a guard that starts has no new CA to publish, nor a first bundle to make."""
    public, authority = trust.public_folder(state), state / trust.KEY_FILE
    with suppress(OSError):
        if (public / trust.BUNDLE_FILE).exists():
            if not authority.exists():
                return not decrypts
            return trust.certificates_in(authority.read_bytes())[-1:] == [
                (public / trust.CA_FILE).read_bytes()
            ]
    return False


class Trust:
    """It lies in the state folder, which no jail can write to. Raises OSError."""

    def __init__(self, state: Path, upstream_ca: Path | None) -> None:
        self._state = state
        self._extra = upstream_ca.read_bytes() if upstream_ca else b""
        with trust.locked(state):
            _remove_abandoned(state)
            self.folder = state.absolute() / f"{_PREFIX}{os.urandom(_DIGITS // 2).hex()}"
            self.folder.mkdir(mode=0o700)
            self._lock = os.open(self.folder, os.O_RDONLY)
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._ca = self._read_ca()

    def _read_ca(self) -> bytes:
        with suppress(FileNotFoundError):
            return (trust.public_folder(self._state) / trust.CA_FILE).read_bytes()
        return b""

    def write(self) -> None:
        """Fills the folder. A sandbox can be built round it while it is still empty."""
        trust.write_folder(self._state, self.folder, self._ca, self._extra)
        stores.write_bundles(self.folder)

    def catch_up(self) -> None:
        """The guard makes its CA only when a policy first needs one, which may be at a reload."""
        with suppress(OSError):
            if not self._ca and (ca := self._read_ca()):
                self._ca = ca
                self.write()

    def _added(self) -> list[bytes]:
        return trust.certificates_in(self._ca + b"\n" + self._extra)

    def fill_stores(self, view: Layout) -> list[Operation]:
        return stores.fill_stores(view, self.folder, self._added())

    def home_files(self) -> dict[str, bytes]:
        files = nss.database(self._added())
        return {f"{nss.FOLDER}/{name}": content for name, content in files.items()}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)


def _remove_abandoned(state: Path) -> None:
    """Those of runs that were killed."""
    for folder in state.glob(_PREFIX + "[0-9a-f]" * _DIGITS):
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(handle)
