"""An operator's own CA, against the strictest clients."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab import authorities

POLICY = "allow: [{host: read.test, methods: [GET]}]"
SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def supply_ca(state, *extensions):
    key = rsa.generate_private_key(65537, 2048)
    name, now = x509.Name.from_rfc4514_string("CN=supplied"), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(9))
    for extension in (x509.BasicConstraints(ca=True, path_length=None), *extensions):
        builder = builder.add_extension(
            extension, critical=not isinstance(extension, x509.SubjectKeyIdentifier)
        )
    pem, file = serialization.Encoding.PEM, state / "ca-key.pem"
    file.touch(0o600)
    file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )


def test_a_key_id_that_is_not_sha1_verifies(start_guard, clients_of, tmp_path):
    supply_ca(tmp_path, SIGNS_CERTIFICATES, x509.SubjectKeyIdentifier(bytes(range(32))))
    guard = start_guard(POLICY, state=tmp_path)
    for client in ("python", "curl", "wget", "java"):
        done = getattr(clients_of(guard), client)("read.test")
        assert done.returncode == 0, done.stderr
    assert len(guard.records(method="GET", decision="allow")) == 4
    published = x509.load_pem_x509_certificate((tmp_path / "public/ca.pem").read_bytes())
    assert published.subject.rfc4514_string() == "CN=supplied"


@pytest.mark.parametrize(
    ("extension", "complaint"),
    [(SIGNS_CERTIFICATES, "no subject key identifier"), (x509.SubjectKeyIdentifier(b"id"), "key usage")],
    ids=["key id", "key usage"],
)
def test_a_ca_that_strict_clients_would_reject_stops_the_start(start_guard, tmp_path, extension, complaint):
    supply_ca(tmp_path, extension)
    guard = start_guard(POLICY, state=tmp_path, start=False).launch()
    assert guard.process.wait(60) == 2
    assert complaint in guard.output and "Traceback" not in guard.output


@pytest.mark.parametrize("in_the_file", [3, 2, 1], ids=["whole chain", "no root", "alone"])
def test_an_intermediate_is_trusted_through_the_bundle(start_guard, clients_of, tmp_path, in_the_file):
    ca = authorities.Ca(authorities.Ca(authorities.Ca()))
    authorities.supply_ca(tmp_path, ca, ca.lineage[:in_the_file])
    clients = clients_of(start_guard(POLICY, state=tmp_path))
    for client in ("node", "python", "curl", "wget", "java"):
        done = getattr(clients, client)("read.test")
        assert done.returncode == 0, (client, done.stderr)
