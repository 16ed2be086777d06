"""The public half of the state folder: what a sandbox needs to trust the guard's CA beside the system's.

Libraries are imported where they are used. Most starts of `run` need none of them, and they are slow to load.
"""

import fcntl
import os
import tempfile
import warnings
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Where a sandbox sees the public folder.
SANDBOX_FOLDER = "/run/egressguard/trust"

# The CA's key and certificate, in one file so that both appear at once. It is not in the public folder.
KEY_FILE = "ca-key.pem"
CA_FILE = "ca.pem"
BUNDLE_FILE = "bundle.pem"
JAVA_FILE = "truststore.p12"

# wget and apt take roots only from a file of settings, which names the bundle by its absolute path.
# So each comes twice: for SANDBOX_FOLDER, and with this prefix for the folder where it lies.
_LOCAL = "local."
_SETTINGS = {
    "WGETRC": ("wgetrc", "ca_certificate = {}\n"),
    "APT_CONFIG": ("apt.conf", 'Acquire::https::CaInfo "{}";\n'),
}
USUAL_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def public_folder(state: Path) -> Path:
    return state / "public"


def system_roots() -> Path | None:
    """The operating system's bundle of roots, unless SSL_CERT_FILE names another."""
    candidates = map(Path, filter(None, _places_of_roots()))
    # After `egressguard env`, SSL_CERT_FILE names our own bundle. Building on that would keep
    # a replaced CA or a dropped --upstream-ca trusted for ever.
    return next((path for path in candidates if os.path.isfile(path) and not _is_published(path)), None)


def _places_of_roots() -> Iterator[str | None]:
    yield os.environ.get("SSL_CERT_FILE")
    yield from USUAL_BUNDLES
    # Python's own bundle comes last, because conda's Python has one that lacks the CAs an administrator
    # added.
    import ssl

    yield ssl.get_default_verify_paths().openssl_cafile


def publish(state: Path, ca: bytes | None, extra_roots: Path | None) -> None:
    write_folder(state, public_folder(state), ca, extra_roots.read_bytes() if extra_roots else b"")


def write_folder(state: Path, folder: Path, ca: bytes | None, extra_roots: bytes) -> None:
    """Writes the bundle of roots and the files that point to it.

    Most programs replace their roots with the file that they are given, so the bundle holds the system's
    roots too.
    """
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o755)
    roots = (system_roots() or _fallback_roots()).read_bytes()
    certificates = certificates_in(b"\n".join([roots, extra_roots, ca or b""]))
    bundle, public = b"".join(certificates), public_folder(state)
    with locked(state):
        # Java's store is slow to make. It is written before the bundle, so if the bundle is current, the
        # store is too and can be copied.
        if _holds(public / BUNDLE_FILE, bundle) and (public / JAVA_FILE).is_file():
            _replace(folder / JAVA_FILE, (public / JAVA_FILE).read_bytes())
        else:
            _replace(folder / JAVA_FILE, _java_store(certificates))
        for prefix, seen_at in (("", SANDBOX_FOLDER), (_LOCAL, os.path.realpath(folder))):
            for name, template in _SETTINGS.values():
                if content := _setting(template, seen_at):
                    _replace(folder / (prefix + name), content)
        _replace(folder / BUNDLE_FILE, bundle)
        if ca:
            _replace(folder / CA_FILE, ca)


def settings_files(folder: str) -> dict[str, str]:
    """wget's and apt's variables for a public folder seen at this path. Empty if no file there fits it."""
    if folder == SANDBOX_FOLDER:
        return {variable: f"{folder}/{name}" for variable, (name, _) in _SETTINGS.items()}
    return {
        variable: str(path)
        for variable, (name, template) in _SETTINGS.items()
        if _holds(path := Path(folder, _LOCAL + name), _setting(template, os.path.realpath(folder)))
    }


def _is_published(bundle: Path) -> bool:
    return bundle.name == BUNDLE_FILE and os.path.isfile(bundle.with_name(JAVA_FILE))


def _fallback_roots() -> Path:
    """Roots for a machine that has none. An empty bundle would leave the sandbox trusting nothing."""
    import certifi

    return Path(certifi.where())


def certificates_in(pem: bytes) -> list[bytes]:
    """Only the certificates in a PEM file.

    The file might also hold a private key, which must not reach the sandbox.
    """
    begin, end = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
    blocks = (begin + part.partition(end)[0] + end + b"\n" for part in pem.split(begin)[1:] if end in part)
    # One block that is cut or garbled would make OpenSSL reject the whole bundle.
    return [block for block in dict.fromkeys(blocks) if _is_whole(block[len(begin) : -len(end) - 1])]


def _is_whole(encoded: bytes) -> bool:
    """Whether this is base64 of a DER sequence as long as it claims. Parsing each root would be slow."""
    try:
        der = b64decode(b"".join(encoded.split()), validate=True)
    except ValueError:
        return False
    start = 2 + der[1] - 0x80 if len(der) > 1 and der[1] > 0x80 else 0
    return bool(start) and len(der) == start + int.from_bytes(der[2:start])


def _java_store(certificates: list[bytes]) -> bytes:
    """PKCS #12 without a password, which Java reads with no further option."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    entries = []
    # Some public roots have the serial number 0, which draws a warning that no user can act on.
    with warnings.catch_warnings(action="ignore"):
        for number, pem in enumerate(certificates):
            with suppress(ValueError, x509.InvalidVersion):
                entries.append(pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(pem), b"%d" % number))
    return pkcs12.serialize_java_truststore(entries, NoEncryption()) if entries else b""


def _setting(template: str, folder: str) -> bytes | None:
    """The content of wget's or apt's settings file.

    It is None if the path has a quote or a line break, which neither format can escape.
    """
    if '"' in folder or not folder.isprintable():
        return None
    return os.fsencode(template.format(f"{folder}/{BUNDLE_FILE}"))


@contextmanager
def locked(state: Path) -> Iterator[None]:
    """Locks the state folder, which several guards may share.

    The lock is not on the public folder, because a sandbox could hold it there.
    """
    descriptor = os.open(state, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _holds(path: Path, content: bytes | None) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _replace(path: Path, content: bytes) -> None:
    if _holds(path, content):
        return
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.write(content)
        os.fchmod(file.fileno(), 0o644)
    os.replace(file.name, path)
