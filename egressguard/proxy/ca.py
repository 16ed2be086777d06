"""The guard's certificate authority, kept in the state folder."""

import os
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from egressguard.policy.hosts import Host
from egressguard.policy.problems import Place, PolicyError, Problem

# Holds the key and the certificate, so that both appear at once or not at all.
KEY_FILE = "ca-key.pem"
_CA_LIFETIME = timedelta(days=3650)
_LEAF_LIFETIME = timedelta(days=7)
# A sandbox's clock may be behind, as after a restored snapshot.
_BACKDATED = timedelta(days=2)


class Authority:
    """Loads the folder's CA, making one if there is none. Raises PolicyError or OSError."""

    def __init__(self, state: Path) -> None:
        path = state / KEY_FILE
        if not path.exists():
            _create(path)
        self._key, self._certificate = _load(path)
        self._key_id = self._certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        # Leaves have a key of their own, so the CA's key is never used in a handshake with a sandbox.
        self.leaf_key = ec.generate_private_key(ec.SECP256R1())
        self.pem = self._certificate.public_bytes(serialization.Encoding.PEM)

    def issue(self, host: Host) -> x509.Certificate:
        now = datetime.now(UTC)
        name = x509.DNSName(str(host)) if isinstance(host, str) else x509.IPAddress(host)
        subject = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, "egressguard")]
        if len(str(host)) < 64:
            subject.append(x509.NameAttribute(NameOID.COMMON_NAME, str(host)))
        return (
            _builder(x509.Name(subject), self.leaf_key, now + _LEAF_LIFETIME)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._key_id), False
            )
            .sign(self._key, hashes.SHA256())
        )


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey, until: datetime) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _BACKDATED)
        .not_valid_after(until)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _create(path: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"egressguard CA {os.urandom(4).hex()}")])
    certificate = (
        _builder(name, key, datetime.now(UTC) + _CA_LIFETIME)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.write(certificate.public_bytes(pem))
        file.flush()
        os.fsync(file.fileno())
        # A link fails if the name is taken, so guards that start together end up with one CA.
        with suppress(FileExistsError):
            os.link(file.name, path)


def _load(path: Path) -> tuple[ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey, x509.Certificate]:
    def unfit(why: str, mend: str = "Replace it, or remove it to have a new CA made") -> PolicyError:
        return PolicyError([Problem(Place(str(path)), f"this CA cannot be used: {why}", mend)])

    if path.stat().st_mode & 0o027:
        raise unfit("others can read or change its key", "Run chmod 600 on it")
    pem = path.read_bytes()
    try:
        key = serialization.load_pem_private_key(pem, None)
        certificate = x509.load_pem_x509_certificate(pem)
        extensions = {type(extension.value): extension for extension in certificate.extensions}
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise unfit("the file must hold an unencrypted PEM key and its certificate") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise unfit("its key is neither EC nor RSA")
    if key.public_key() != certificate.public_key():
        raise unfit("the key does not belong to the certificate")
    # Python 3.13 and other strict clients insist on all of these.
    constraints, usage = extensions.get(x509.BasicConstraints), extensions.get(x509.KeyUsage)
    if not (constraints and constraints.critical and constraints.value.ca):
        raise unfit("it lacks critical basic constraints that say CA")
    if not (usage and usage.value.key_cert_sign):
        raise unfit("its key usage does not include signing certificates")
    if x509.SubjectKeyIdentifier not in extensions:
        raise unfit("it has no subject key identifier")
    if not certificate.not_valid_before_utc <= datetime.now(UTC) < certificate.not_valid_after_utc:
        raise unfit("it has expired, or is not yet valid")
    return key, certificate
