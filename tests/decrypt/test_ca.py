import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from egressguard.config.trust import KEY_FILE
from egressguard.core.policy.problems import PolicyError
from egressguard.decrypt.ca import Authority
from tests.lab import network, wire
from tests.lab.authorities import Ca, supply_ca
from tests.lab.lab import HELLO

LONG_NAME = "a" * 60 + ".long.test"


def test_the_ca_is_made_when_a_reload_first_needs_it_and_is_kept(start_guard):
    guard = start_guard("allow: [a.test]")
    state = guard.folder / "state"
    assert {path.name for path in state.iterdir()} == {"log.key", "log.key.pub"}
    guard.set_policy("allow: [{host: a.test, inspect: true}]")
    assert guard.fetch("https://a.test/").body == HELLO
    assert (state / KEY_FILE).stat().st_mode & 0o777 == 0o600
    assert not any(
        b"PRIVATE KEY" in path.read_bytes() for path in (state / "public").iterdir() if path.is_file()
    )
    ca = (state / "public" / "ca.pem").read_bytes()
    guard.stop()
    assert guard.start().fetch("https://a.test/").body == HELLO
    assert (state / "public" / "ca.pem").read_bytes() == ca


def test_guards_that_start_together_share_one_ca(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len({authority.pem for authority in pool.map(Authority, [tmp_path] * 8)}) == 1


def supply(state, pem, mode=0o600):
    state.mkdir(exist_ok=True)
    (state / KEY_FILE).write_bytes(pem)
    (state / KEY_FILE).chmod(mode)


def test_a_strict_client_accepts_leaves_of_a_supplied_ca_with_any_key_id(start_guard, tmp_path):
    model = trustme.CA(key_type=trustme.KeyType.RSA)
    key = serialization.load_pem_private_key(model.private_key_pem.bytes(), None)
    old = x509.load_pem_x509_certificate(model.cert_pem.bytes())
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, key.public_key(), 1, old.not_valid_before_utc, old.not_valid_after_utc
    )
    for extension in old.extensions:
        ours = isinstance(extension.value, x509.SubjectKeyIdentifier)
        builder = builder.add_extension(
            x509.SubjectKeyIdentifier(b"k" * 20) if ours else extension.value, extension.critical
        )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    supply(tmp_path, model.private_key_pem.bytes() + certificate)

    hosts = ["a.test", LONG_NAME, network.PUBLIC]
    guard = start_guard(
        f"allow: [{', '.join(f'{{host: {host}, inspect: true}}' for host in hosts)}]", state=tmp_path
    )
    context = ssl.create_default_context(cadata=certificate.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    for host in hosts:
        with context.wrap_socket(guard.tunnel(f"{host}:443"), server_hostname=host) as sock:
            assert wire.ask(sock, "GET", "/", host).body == HELLO


def test_an_unfit_ca_is_reported_with_the_cause(tmp_path):
    ca, other = trustme.CA(), trustme.CA()
    unfit = [
        (b"nonsense", 0o600, "PEM key"),
        (ca.private_key_pem.bytes() + other.cert_pem.bytes(), 0o600, "does not belong"),
        (ca.issue_cert("a.test").private_key_and_cert_chain_pem.bytes(), 0o600, "basic constraints"),
        (ca.private_key_pem.bytes() + ca.cert_pem.bytes(), 0o644, "chmod 600"),
    ]
    for pem, mode, cause in unfit:
        supply(tmp_path, pem, mode)
        with pytest.raises(PolicyError, match=cause):
            Authority(tmp_path)


FOR_CLIENTS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
STRANGE = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.9999.1"), b"\x05\x00")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Ca(key=rsa.generate_private_key(65537, 1024)), "1024 bits"),
        (lambda: Ca(key=ec.generate_private_key(ec.SECP256K1())), "secp256k1"),
        (lambda: Ca(more=[FOR_CLIENTS]), "serverAuth"),
        (lambda: Ca(more=[STRANGE]), "1.3.9999.1 is marked critical"),
        (lambda: Ca(days=-1), "expired"),
        (lambda: Ca(Ca(), names_issuers_key=False), "authority key identifier"),
        (lambda: Ca(Ca(days=-1)), "issuer .* expired"),
        (lambda: Ca(Ca(more=[FOR_CLIENTS])), "issuer .* serverAuth"),
        (lambda: Ca(Ca(key=rsa.generate_private_key(65537, 1024))), "issuer .* 1024 bits"),
        (lambda: Ca(Ca(Ca(path_length=1))), "issuer .* path length"),
    ],
)
def test_a_ca_that_clients_would_reject_is_refused(tmp_path, make, cause):
    ca = make()
    supply_ca(tmp_path, ca, ca.lineage)
    with pytest.raises(PolicyError, match=cause):
        Authority(tmp_path)


def test_the_chain_is_found_in_any_order_and_leaves_out_the_root_and_strangers(tmp_path):
    ca = Ca(Ca(Ca()))
    supply_ca(tmp_path, ca, [Ca().certificate, *reversed(ca.lineage)])
    authority = Authority(tmp_path)
    assert authority.chain == ca.lineage[:2]
    assert x509.load_pem_x509_certificates(authority.pem) == ca.lineage
    assert Authority(tmp_path / "made").chain == []


def test_an_intermediate_without_its_root_is_published_as_one_with_its_constraints(tmp_path):
    names = x509.NameConstraints([x509.DNSName("a.test")], None)
    ca = Ca(Ca(), more=[names])
    supply_ca(tmp_path, ca, [ca.certificate])
    (published,) = x509.load_pem_x509_certificates(Authority(tmp_path).pem)
    published.verify_directly_issued_by(published)
    assert published.extensions.get_extension_for_class(x509.NameConstraints).value == names
    assert Authority(tmp_path).pem == Authority(tmp_path).pem
