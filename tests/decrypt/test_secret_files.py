import pytest
from click.testing import CliRunner

from egressguard.cli.check import command
from egressguard.core.policy.secrets import Source
from egressguard.decrypt.secrets.reading import MissingSecret, read_secret

IN_A_FILE = Source(from_file="key")
SECRET = "AKIA7Q2ZP9XW4LM3TBRD"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["a b", "a b\n", "a b  \n", "a b\r\n\r\n", "\n\t a b\xa0\n \n"])
def test_white_space_around_a_secret_is_dropped(tmp_path, text, encoding):
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert read_secret(IN_A_FILE, tmp_path) == b"a b"


def test_a_variable_loses_its_white_space_too(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", " abc\r\n")
    assert read_secret(Source(from_env="KEY"), tmp_path) == b"abc"


@pytest.mark.parametrize("data", [b" \n", b"a\nb", b"caf\xe9", b"a" + b" " * 20_000 + b"b"])
def test_what_is_not_one_line_of_ascii_is_refused(tmp_path, data):
    (tmp_path / "key").write_bytes(data)
    with pytest.raises(MissingSecret, match=r"the file '.*/key' is (empty|not one line)"):
        read_secret(IN_A_FILE, tmp_path)


@pytest.mark.parametrize(
    "credential",
    [
        "{from_file: SECRET}",
        "{from_file: SECRET/more}",
        '{from_file: "SECRET\\0"}',
        "{from_file: !SECRET }",
        "{from_file: *SECRET}",
        "{from_env: SECRET}",
        "{from_env: sk-SECRET}",
        "{SECRET}",
        "{from_env SECRET}",
        "{from_env: KEY, SECRET: a, SECRET: b}",
        "{<<: {SECRET: a}}",
        "SECRET",
    ],
)
def test_a_pasted_secret_is_in_no_error(tmp_path, credential):
    entry = f"{{host: a.test, credential: {credential.replace('SECRET', SECRET)}}}"
    (tmp_path / "policy.yaml").write_text(f"allow: [{entry}]")
    result = CliRunner().invoke(command, ["--policy", str(tmp_path / "policy.yaml")])
    assert result.exit_code == 2 and "policy.yaml:1" in result.output
    assert SECRET.lower() not in result.output.lower()
