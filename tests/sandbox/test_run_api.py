"""`egressguard.run`, and the documented CI job."""

import json
import re

import pytest

import egressguard
from tests.lab import programs
from tests.lab.guard import ROOT, clean_environment
from tests.lab.lab import HELLO


@pytest.fixture
def work(lab, tmp_path, monkeypatch):
    programs.need("bwrap")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def test_run_gives_the_status_the_output_and_the_refusals(work, monkeypatch):
    monkeypatch.setenv("EGRESSGUARD_ALLOW", "b.test")
    script = "cat; echo $WORD; curl -s http://a.test/; curl -sf http://b.test/; touch made; exit 2"
    result = egressguard.run(
        ["sh", "-c", script],
        allow=["a.test"],
        cwd=work,
        env={"WORD": "two"},
        input="one ",
        capture_output=True,
    )
    assert (result.returncode, result.stdout) == (2, f"one two\n{HELLO.decode()}"), result.stderr
    assert [each.host for each in result.decisions] == ["a.test", "b.test"]
    assert [(each.host, each.run) for each in result.refusals] == [("b.test", result.name)]
    assert not (work / "made").exists()
    assert programs.egressguard(work.parent, "changes", result.name, "--apply").returncode == 0
    assert (work / "made").exists()


def test_each_call_starts_fresh_and_writes_only_when_it_is_told_to(work):
    assert egressguard.run(["touch", "waiting"], cwd=work).returncode == 0
    assert (
        egressguard.run(["sh", "-ec", "test ! -e waiting; touch applied"], cwd=work, apply=True).returncode
        == 0
    )
    assert egressguard.run(["touch", "direct"], cwd=work, overlay=False).returncode == 0
    assert sorted(path.name for path in work.iterdir()) == ["applied", "direct"]


def test_run_ends_at_the_timeout(work):
    assert egressguard.run(["sleep", "60"], cwd=work, timeout=0.5, no_capture=True).returncode == 124


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"policy": {"alow": []}}, "alow"),
        ({"overlai": True}, "--overlai"),
        ({"overlay": "yes"}, "--overlay takes no value"),
        ({"mount": "missing"}, "--mount: there is nothing at 'missing'"),
        ({"profile": "claud"}, "Did you mean `claude`"),
        ({"upstream_resolves": True}, "the guard did not start: --upstream-resolves needs"),
    ],
)
def test_a_mistake_is_raised_with_its_cause(work, mistake, words):
    with pytest.raises(egressguard.Error, match=words):
        egressguard.run(["touch", "ran"], cwd=work, **mistake)
    assert not (work / "ran").exists()


def test_a_jail_that_cannot_be_built_is_125(work):
    result = egressguard.run(["true"], cwd=work, mount="/proc", capture_output=True)
    assert (result.returncode, "cannot be shared" in result.stderr) == (125, True)


def test_the_documented_ci_job_fails_on_a_refusal_and_its_log_verifies(work):
    programs.need("make")
    job = re.search(r"# ci\.sh\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1]
    (work / "ci").mkdir()
    (work / "ci" / "policy.yaml").write_text("allow: [a.test]")
    for host, status in (("a.test", 0), ("b.test", 1)):
        (work / "Makefile").write_text(f"test:\n\tcurl -s http://{host}/\n")
        done = programs.run("sh", "-c", job, env=clean_environment(work.parent), cwd=work)
        assert done.returncode == status, done.stderr
    assert "b.test" in done.stderr
    checked = programs.egressguard(work.parent, "log", "--verify", "--json", "--log", work / "egress.jsonl")
    report = json.loads(checked.stdout)
    assert (report["problems"], report["writers"], report["without_stop"]) == ([], 4, [])
