"""The log's key files, held against the cryptography library's own reader and writer."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, x25519

from egressguard.log.keys import KEY_FILE, PUBLIC_FILE, name_of, read_public_key, signing_key


def pem_of(key):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form)


def test_the_files_are_what_the_library_would_write(tmp_path):
    key = signing_key(tmp_path)
    assert (tmp_path / KEY_FILE).read_bytes() == pem_of(key) == pem_of(signing_key(tmp_path))
    assert read_public_key(tmp_path / PUBLIC_FILE) == name_of(key.public_key())


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_key_that_was_made_elsewhere_is_used(tmp_path, line_end):
    theirs = pem_of(ed25519.Ed25519PrivateKey.generate())
    (tmp_path / KEY_FILE).write_bytes(theirs.replace(b"\n", line_end))
    assert pem_of(signing_key(tmp_path)) == theirs


def test_a_key_of_the_same_size_and_another_kind_is_not(tmp_path, caplog):
    (tmp_path / KEY_FILE).write_bytes(pem_of(x25519.X25519PrivateKey.generate()))
    signing_key(tmp_path)
    assert "not an unencrypted Ed25519 key" in caplog.text
