import ssl
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

from egressguard.config import trust

SYSTEM, OURS, EXTRA = (trustme.CA() for _ in range(3))


def pem(*authorities):
    return b"".join(ca.cert_pem.bytes() for ca in authorities)


@pytest.fixture
def state(tmp_path, monkeypatch):
    (tmp_path / "roots.pem").write_bytes(pem(SYSTEM))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    return tmp_path / "state"


def test_the_roots_are_the_operating_systems_and_not_pythons_own(tmp_path, monkeypatch):
    usual, pythons = tmp_path / "os.pem", tmp_path / "conda.pem"
    usual.touch()
    pythons.touch()
    paths = ssl.get_default_verify_paths()._replace(cafile=str(pythons), openssl_cafile=str(pythons))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setattr(trust, "USUAL_BUNDLES", [str(usual)])
    assert trust.system_roots() == usual
    usual.unlink()
    assert trust.system_roots() == pythons


def forms(state):
    """The certificates of the bundle, and those of Java's store."""
    store = pkcs12.load_pkcs12((state / "public/truststore.p12").read_bytes(), None)
    in_store = b"".join(entry.certificate.public_bytes(Encoding.PEM) for entry in store.additional_certs)
    return (state / "public/bundle.pem").read_bytes(), in_store


def test_both_forms_hold_each_root_once_and_no_key(state, tmp_path):
    extra = tmp_path / "extra.pem"
    extra.write_bytes(b"# ours\n" + EXTRA.private_key_pem.bytes() + pem(EXTRA, SYSTEM))
    trust.publish(state, pem(OURS), extra)
    assert forms(state) == (pem(SYSTEM, EXTRA, OURS),) * 2
    assert (state / "public/ca.pem").read_bytes() == pem(OURS)


def test_any_user_can_read_the_folder(state):
    trust.publish(state, pem(OURS), None)
    assert stat.S_IMODE((state / "public").stat().st_mode) == 0o755
    assert {stat.S_IMODE(file.stat().st_mode) for file in (state / "public").iterdir()} == {0o644}


def test_a_ca_that_comes_later_reaches_every_form(state):
    trust.publish(state, None, None)
    assert forms(state) == (pem(SYSTEM),) * 2
    assert not (state / "public/ca.pem").exists()
    trust.publish(state, pem(OURS), None)
    assert forms(state) == (pem(SYSTEM, OURS),) * 2


def test_nothing_is_built_or_written_when_nothing_changed(state, monkeypatch):
    def files():
        return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in (state / "public").iterdir()}

    trust.publish(state, pem(OURS), None)
    before = files()
    monkeypatch.delattr(pkcs12, "serialize_java_truststore")
    trust.publish(state, pem(OURS), None)
    assert files() == before


def test_a_removed_file_comes_back(state):
    trust.publish(state, pem(OURS), None)
    for file in list((state / "public").iterdir()):
        file.unlink()
        trust.publish(state, pem(OURS), None)
        assert file.stat().st_size


def test_guards_that_publish_together_leave_forms_that_agree(state):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ca: trust.publish(state, ca, None), [pem(OURS), None, pem(EXTRA)] * 5))
    bundle, store = forms(state)
    assert bundle == store


def test_our_own_bundle_is_not_taken_for_the_systems(state, tmp_path, monkeypatch):
    monkeypatch.setattr(trust, "USUAL_BUNDLES", [tmp_path / "roots.pem"])
    trust.publish(state, pem(EXTRA), None)
    monkeypatch.setenv("SSL_CERT_FILE", str(state / "public/bundle.pem"))
    trust.publish(state, pem(OURS), None)
    assert forms(state) == (pem(SYSTEM, OURS),) * 2


@pytest.mark.filterwarnings("error")
def test_a_machine_without_roots_still_hands_out_the_usual_ones(state, monkeypatch):
    monkeypatch.setattr(trust, "system_roots", lambda: None)
    trust.publish(state, None, None)
    assert len(ssl.create_default_context(cafile=state / "public/bundle.pem").get_ca_certs()) > 50


def test_a_damaged_root_does_not_spoil_the_others(state, tmp_path):
    extra = tmp_path / "extra.pem"
    cut, scrambled = pem(EXTRA)[:200], pem(EXTRA).replace(b"\n", b"\n!", 1)
    extra.write_bytes(scrambled + pem(EXTRA)[:93] + b"-----END CERTIFICATE-----\n" + cut)
    trust.publish(state, pem(OURS), extra)
    assert forms(state) == (pem(SYSTEM, OURS),) * 2


def test_settings_files_name_the_bundle_where_it_is_seen(state, tmp_path):
    trust.publish(state, pem(OURS), None)
    public = state / "public"
    (tmp_path / "link").symlink_to(public)
    for seen_at, named in ((trust.SANDBOX_FOLDER,) * 2, (public, public), (tmp_path / "link", public)):
        files = trust.settings_files(str(seen_at))
        assert set(files) == {"WGETRC", "APT_CONFIG"}
        for path in files.values():
            assert f"{named}/bundle.pem" in (public / path.removeprefix(f"{seen_at}/")).read_text()


def test_a_copy_elsewhere_has_no_settings_files(state, tmp_path):
    trust.publish(state, pem(OURS), None)
    assert trust.settings_files(str((state / "public").rename(tmp_path / "moved"))) == {}


@pytest.mark.parametrize("name", ['a";Dir "b', "a\ncheck_certificate = off"])
def test_a_path_cannot_add_settings(state, name):
    trust.publish(state / name, pem(OURS), None)
    assert trust.settings_files(str(state / name / "public")) == {}
    assert not list((state / name / "public").glob("local.*"))
