import json

import pytest
from click.testing import CliRunner

from egressguard.cli.init import command
from egressguard.policy_file.loading import load_policy


@pytest.fixture
def init(tmp_path, monkeypatch):
    """On a machine with no package tools."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    environment = {"HOME": str(tmp_path), "PATH": "", "XDG_CONFIG_HOME": None, "EGRESSGUARD_POLICY": None}
    return lambda *arguments: CliRunner().invoke(
        command, list(map(str, arguments)), env=environment, catch_exceptions=False
    )


def test_it_writes_a_short_valid_policy_to_the_config_folder(init, tmp_path):
    result = init("--preset", "OpenAI,github-readonly", "--preset", "openai")
    path = tmp_path / ".config/egressguard/policy.yaml"
    assert result.exit_code == 0 and f"Wrote {path}" in result.stdout
    assert load_policy(path).mode == "enforce"
    assert "presets: [openai, github-readonly]" in path.read_text().splitlines()
    assert len(path.read_text().splitlines()) < 20


def test_it_never_overwrites_a_file_or_follows_a_link(init, tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    (tmp_path / "link.yaml").symlink_to("elsewhere")
    for name in ("mine.yaml", "link.yaml", "project"):
        result = init("--policy", tmp_path / name)
        assert result.exit_code == 2 and "exists, and is left as it is" in result.stderr
    assert (tmp_path / "mine.yaml").read_text() == "mine" and not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "githb"], "Did you mean `github`?"),
        (["--preset", "github,github-readonly"], "would loosen"),
        (["--min-age", "week"], "is not a duration"),
        (["--min-age", "7d", "--from", "hosts"], "with --from it looks for none"),
        (["--from", "missing.txt"], "the file cannot be read"),
        (["--policy", "/dev/null/policy.yaml"], "cannot be written"),
    ],
)
def test_after_an_error_nothing_is_written(init, tmp_path, arguments, message):
    result = init(*arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / ".config").exists()


def test_a_policy_inside_the_project_draws_a_warning(init):
    assert "an agent that works in this folder could edit it" in init("--policy", "policy.yaml").stdout


def test_a_conversion_reports_its_changes_and_the_lint(init, tmp_path):
    (tmp_path / "hosts").write_text("a.test:443\nhttps://b.test/x\n")
    (tmp_path / "risky").write_text("pastebin.com\n")
    report = json.loads(init("--from", tmp_path / "hosts", "--json").stdout)
    assert report["entries"] == 1
    assert [each["source"] for each in report["remarks"] if each["kind"] == "dropped"] == [
        f"{tmp_path}/hosts:2"
    ]
    assert "dropped: " in (tmp_path / ".config/egressguard/policy.yaml").read_text()
    assert (
        "a paste or file-drop" in init("--from", tmp_path / "risky", "--policy", tmp_path / "new.yaml").stdout
    )
