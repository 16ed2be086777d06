import time

import jwt
import pytest

SIGN = ("--client", "evals", "--sandbox", "job-18")


@pytest.fixture
def key(egressguard, tmp_path):
    assert egressguard("token", "--new-key", tmp_path / "evals.key").returncode == 0
    return tmp_path / "evals.key"


def test_a_new_key_signs_a_token_that_its_public_half_verifies(egressguard, key, tmp_path):
    assert key.stat().st_mode & 0o777 == 0o600
    printed = egressguard("token", "--key", key, *SIGN, "--for", "10m", "--allow", "a.tasks.test").stdout
    public = (tmp_path / "evals.key.pub").read_bytes()
    claims = jwt.decode(printed.strip(), public, ["EdDSA"], audience="egressguard:evals")
    assert (claims["sub"], claims["allow"]) == ("job-18", ["a.tasks.test"])
    assert 500 < claims["exp"] - time.time() <= 601

    (tmp_path / "policy.yaml").write_text("clients: {evals: {signed_by: evals.key.pub}}")
    assert egressguard("check", "--policy", tmp_path / "policy.yaml").returncode == 0
    (tmp_path / "policy.yaml").write_text("clients: {evals: {signed_by: evals.key}}")
    assert "holds a private key" in egressguard("check", "--policy", tmp_path / "policy.yaml").stderr


def test_a_mistake_names_its_cause_and_no_key_is_overwritten(egressguard, key):
    before = key.read_bytes()
    for arguments, cause in (
        (("--new-key", key), "File exists"),
        (("--key", f"{key}.pub", *SIGN), "public key"),
        (("--key", key, *SIGN, "--allow", "*"), "every host"),
        (("--key", key, *SIGN, "--for", "0s"), "expired"),
    ):
        result = egressguard("token", *arguments)
        assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr
    assert key.read_bytes() == before
