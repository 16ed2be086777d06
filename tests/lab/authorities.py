"""Certificate authorities such as an operator might supply."""

import os
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


class Ca:
    """A root, or an intermediate under `issuer`. `more` are further extensions, marked critical."""

    def __init__(self, issuer=None, *, key=None, more=(), days=9, path_length=None, names_issuers_key=True):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN=supplied {os.urandom(4).hex()}")
        signer, public, now = issuer or self, self.key.public_key(), datetime.now(UTC)
        builder = x509.CertificateBuilder(
            signer.name, self.name, public, 1, now - timedelta(2), now + timedelta(days)
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
        if issuer and names_issuers_key:
            key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key())
            builder = builder.add_extension(key_id, False)
        for extension in (x509.BasicConstraints(True, path_length), SIGNS_CERTIFICATES, *more):
            builder = builder.add_extension(extension, True)
        self.certificate = builder.sign(signer.key, hashes.SHA256())
        # From this certificate up to the root.
        self.lineage = [self.certificate, *(issuer.lineage if issuer else [])]


def supply_ca(state, ca, certificates):
    pem, file = serialization.Encoding.PEM, state / "ca-key.pem"
    file.touch(0o600)
    key = ca.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(key + b"".join(each.public_bytes(pem) for each in certificates))
