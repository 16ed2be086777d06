"""Reading a list of credentials, `query` and `aws_sigv4`."""

import pytest

from egressguard.decrypt.secrets import reading
from egressguard.tools.authoring.effective import effective_lines

AWS = "{aws_sigv4: {service: s3, region: eu-west-1}}"
HEADER, QUERY = "{header: X-Key, from_env: A}", "{query: key, from_env: B}"


def policy(credential):
    return f"allow: [{{host: a.test, credential: {credential}}}]"


@pytest.mark.parametrize(
    ("credential", "message"),
    [
        ("[]", "`credential` is empty"),
        (f"[{HEADER}, {{header: x_key, from_env: B}}]", "the same header or parameter"),
        (f"[{AWS}, {{from_env: B}}]", "the same header or parameter"),
        ("{query: key, header: X-Key, from_env: A}", "`query` does not go with"),
        ("{query: 'key=hunter2', from_env: A}", "the name of a parameter"),
        ("{aws_sigv4: {service: s3}}", "needs `service` and `region`"),
        ("{aws_sigv4: {service: s3, region: hunter2/x}}", "not the name of a service or a region"),
        ("{aws_sigv4: {service: s3, region: a}, from_env: A}", "`from_env` does not go with `aws_sigv4`"),
    ],
)
def test_a_mistake_is_named(errors, credential, message):
    (error,) = errors(policy(credential))
    assert message in error and "hunter2" not in error


def test_the_hash_follows_each_credential_and_not_their_order(load):
    different = [HEADER, QUERY, QUERY.replace("key", "other"), AWS, AWS.replace("west", "north")]
    different += [f"[{HEADER}, {QUERY}]", f"[{HEADER}, {QUERY.replace('B', 'C')}]", f"[{HEADER}, {AWS}]"]
    loaded = [load(policy(each)) for each in different]
    assert len({each.sha256 for each in loaded}) == len(different)
    assert [load("\n".join(effective_lines(each, None, 0))).sha256 for each in loaded] == [
        each.sha256 for each in loaded
    ]
    assert load(policy(f"[{HEADER}]")).sha256 == loaded[0].sha256
    assert load(policy(f"[{QUERY}, {HEADER}]")).sha256 == loaded[5].sha256


def test_each_missing_secret_and_a_missing_botocore_are_reported(load, monkeypatch, tmp_path):
    monkeypatch.setenv("A", "present")
    monkeypatch.delenv("B", raising=False)
    monkeypatch.setattr(reading, "find_spec", lambda _: None)
    problems = reading.missing_secrets(load(policy(f"[{HEADER}, {QUERY}, {AWS}]")), tmp_path)
    assert [each.message for each in problems] == [
        "`aws_sigv4` needs botocore",
        "the secret for a.test is missing: the variable B is empty or not set",
    ]
    # Under pipx, the `pip` on PATH would fetch whatever an index has by our name, into another environment.
    assert "the extra `aws`" in str(problems[0]) and "pip install" not in str(problems[0])
