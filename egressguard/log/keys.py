"""The Ed25519 key that signs the decision log. Records name it by its public half, in hex."""

import logging
import os
import tempfile
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from egressguard.config.places import command_line

logger = logging.getLogger(__name__)

KEY_FILE = "log.key"
PUBLIC_FILE = "log.key.pub"
_NO_KEY = "it is not an unencrypted Ed25519 key in PEM"
# In DER, an Ed25519 key is one of these prefixes and then its own 32 bytes (RFC 8410). The library's general
# reader is slow to import, which would delay every `run`, so it is used only for a file in another form.
_BEFORE = {
    b"PRIVATE": bytes.fromhex("302e020100300506032b657004220420"),
    b"PUBLIC": bytes.fromhex("302a300506032b6570032100"),
}


def signing_key(state: Path | None, log: Path | None = None) -> Ed25519PrivateKey:
    """The key in the state folder, which is created if it is missing.

    If it cannot be used, a temporary key is returned, and a warning says how to check `log` with it.
    """
    fresh = Ed25519PrivateKey.generate()
    if state is None:
        return fresh
    try:
        return _kept_key(state, fresh)
    except OSError as error:
        cause = error.strerror
    except (ValueError, TypeError, UnsupportedAlgorithm):
        cause = _NO_KEY
    logger.warning(
        "cannot use %s (%s), so the log is signed with a temporary key. Check it with: %s",
        state / KEY_FILE,
        cause,
        command_line("log", "--verify", "--key", name_of(fresh.public_key()), log=log),
    )
    return fresh


def _kept_key(state: Path, fresh: Ed25519PrivateKey) -> Ed25519PrivateKey:
    path = state / KEY_FILE
    if not path.exists():
        state.mkdir(parents=True, exist_ok=True)
        _create(path, _pem(b"PRIVATE", fresh.private_bytes_raw()), 0o600)
    key = _read_private_key(path.read_bytes())
    # The public half cannot be written to a read-only folder, but the key can still sign.
    with suppress(OSError):
        public = state / PUBLIC_FILE
        pem = public_pem(name_of(key.public_key()))
        if not public.exists() or public.read_bytes() != pem:
            public.unlink(missing_ok=True)
            _create(public, pem, 0o644)
    return key


def read_signing_key(state: Path) -> Ed25519PrivateKey:
    """The key that a guard has kept there. Raises OSError or ValueError."""
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        return _read_private_key((state / KEY_FILE).read_bytes())
    raise ValueError(_NO_KEY)


def public_pem(name: str) -> bytes:
    return _pem(b"PUBLIC", bytes.fromhex(name))


def _pem(kind: bytes, raw: bytes) -> bytes:
    return b"-----BEGIN %b KEY-----\n%b\n-----END %b KEY-----\n" % (
        kind,
        b64encode(_BEFORE[kind] + raw),
        kind,
    )


def _read_private_key(pem: bytes) -> Ed25519PrivateKey:
    with suppress(ValueError, IndexError):
        if pem == _pem(b"PRIVATE", raw := b64decode(pem.split(b"\n")[1])[-32:]):
            return Ed25519PrivateKey.from_private_bytes(raw)
    from cryptography.hazmat.primitives import serialization

    if not isinstance(key := serialization.load_pem_private_key(pem, None), Ed25519PrivateKey):
        raise ValueError("another kind of key")
    return key


def _create(path: Path, content: bytes, mode: int) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
        # A link fails if the name is taken, so guards that start together end up with one key.
        with suppress(FileExistsError):
            os.link(file.name, path)


def name_of(key: Ed25519PublicKey) -> str:
    return key.public_bytes_raw().hex()


def read_public_key(path: Path) -> str:
    """The name of the key in a PEM file. Raises OSError or ValueError."""
    # Imported here to keep the start of `run` short.
    from cryptography.hazmat.primitives import serialization

    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(path.read_bytes())
        if isinstance(key, Ed25519PublicKey):
            return name_of(key)
    raise ValueError("it is not an Ed25519 public key in PEM")


def has_signed(name: str, data: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(name)).verify(signature, data)
    except (InvalidSignature, ValueError):
        return False
    return True
