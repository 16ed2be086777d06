"""The guard's certificate authority, kept in the state folder."""

import os
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from egressguard.config.trust import KEY_FILE
from egressguard.core.policy.hosts import Host
from egressguard.decrypt.ca_file import Key, is_root, read_ca_file

_CA_LIFETIME = timedelta(days=3650)
_LEAF_LIFETIME = timedelta(days=7)
# A sandbox's clock may be behind, as after a restored snapshot.
_BACKDATED = timedelta(days=2)
_ABOUT_THE_ISSUER = (x509.AuthorityKeyIdentifier, x509.AuthorityInformationAccess, x509.CRLDistributionPoints)


class Authority:
    """Loads the folder's CA, making one if there is none. Raises PolicyError or OSError."""

    def __init__(self, state: Path) -> None:
        path = state / KEY_FILE
        if not path.exists():
            _create(path)
        self._key, lineage = read_ca_file(path)
        self._certificate = lineage[0]
        self.expires = min(each.not_valid_after_utc for each in lineage).timestamp()
        # What a handshake sends after the leaf. Empty unless the CA is an intermediate.
        # With no root, sandboxes trust a copy of the CA, and GnuTLS rejects a chain that goes past it.
        self.chain: list[x509.Certificate] = lineage[:-1] if is_root(lineage[-1]) else lineage[:1]
        self._key_id = self._certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        # Leaves have a key of their own, so the CA's key is never used in a handshake with a sandbox.
        self.leaf_key = ec.generate_private_key(ec.SECP256R1())
        # What a sandbox must trust.
        trusted = lineage if is_root(lineage[-1]) else [_as_root(self._certificate, self._key)]
        self.pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in trusted)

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


def _as_root(intermediate: x509.Certificate, key: Key) -> x509.Certificate:
    """A self-signed copy of the CA. Node and others trust only a chain that ends in such a certificate."""
    builder = x509.CertificateBuilder(
        issuer_name=intermediate.subject,
        subject_name=intermediate.subject,
        public_key=key.public_key(),
        serial_number=int.from_bytes(intermediate.fingerprint(hashes.SHA256())[:16]),
        not_valid_before=intermediate.not_valid_before_utc,
        not_valid_after=intermediate.not_valid_after_utc,
    )
    for extension in intermediate.extensions:
        if not isinstance(extension.value, _ABOUT_THE_ISSUER):
            builder = builder.add_extension(extension.value, extension.critical)
    # The same bytes at every start, so that guards that share the folder do not rewrite each other's bundles.
    deterministic = True if isinstance(key, ec.EllipticCurvePrivateKey) else None
    return builder.sign(key, hashes.SHA256(), ecdsa_deterministic=deterministic)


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
