"""The public half of the state folder: what a sandbox needs to trust the guard's CA beside the system's."""

import os
import ssl
import tempfile
from pathlib import Path

CA_FILE = "ca.pem"
BUNDLE_FILE = "bundle.pem"
_USUAL_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def public_folder(state: Path) -> Path:
    return state / "public"


def system_roots() -> Path | None:
    """The system's bundle of roots, as OpenSSL would find it."""
    candidates = (ssl.get_default_verify_paths().cafile, *_USUAL_BUNDLES)
    return next((Path(name) for name in candidates if name and os.path.isfile(name)), None)


def publish(state: Path, ca: bytes | None, extra_roots: Path | None) -> None:
    """Most clients replace their roots with the file that they are given, so the bundle holds them all."""
    folder = public_folder(state)
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    roots = [path.read_bytes() for path in (system_roots(), extra_roots) if path]
    _replace(folder / BUNDLE_FILE, _certificates_only(b"\n".join([*roots, ca or b""])))
    if ca:
        _replace(folder / CA_FILE, ca)


def _certificates_only(pem: bytes) -> bytes:
    """A file of roots might hold a private key too, and this one goes into the sandbox."""
    begin, end = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
    blocks = (begin + part.partition(end)[0] + end + b"\n" for part in pem.split(begin)[1:] if end in part)
    return b"".join(dict.fromkeys(blocks))


def _replace(path: Path, content: bytes) -> None:
    if path.is_file() and path.read_bytes() == content:
        return
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(content)
        os.fchmod(file.fileno(), 0o644)
    os.replace(file.name, path)
