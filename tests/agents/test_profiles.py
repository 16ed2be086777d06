"""The real agents under their built-in profiles, against a scripted model in the lab."""

import subprocess

import pytest

from tests.agents.model_server import DONE, NOTE, TEXT, ModelServer
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import Jail, git, write

INSTALLED = ROOT / ".cache/agents"
KEY = "sk-kept-outside-the-jail-4f1c"
PROMPT = "Write the note about herons."
# The program's folder, the key's variable and header, a first command, and one that takes up its history.
AGENTS = {
    "claude": (
        "packages/claude_agent_sdk/_bundled",
        ("ANTHROPIC_API_KEY", "x-api-key"),
        ["--dangerously-skip-permissions", "-p", PROMPT],
        ["--continue", "-p", "Go on."],
    ),
    "codex": (
        "packages/codex_cli_bin/bin",
        ("OPENAI_API_KEY", "Authorization"),
        ["exec", PROMPT],
        ["exec", "resume", "--last", "Go on."],
    ),
    "aider": (
        "aider/bin",
        ("OPENAI_API_KEY", "Authorization"),
        ["--model=gpt-4o", "--yes-always", "--auto-test", "--test-cmd=env > ran.txt", "--message", PROMPT],
        None,
    ),
}
URL_VARIABLES = {"claude": "ANTHROPIC_BASE_URL", "codex": "OPENAI_BASE_URL", "aider": "OPENAI_API_BASE"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_edits_runs_and_commits_with_its_key_outside(lab, tmp_path, agent):
    folder, (variable, header), first, again = AGENTS[agent]
    if not (INSTALLED / "installed").exists():
        pytest.skip("the agents are not installed: run .ci/install-agents")
    # The Python that aider is installed on may be in a folder that only root can enter.
    with Jail(tmp_path, "root" if agent == "aider" else "user") as jail:
        write(jail.home / ".gitconfig", "[user]\nname = Ada\nemail = ada@example.com\n")
        git(jail.work, "init", "-q")
        git(jail.work, "commit", "-qm", "first", "--allow-empty")
        model = ModelServer(lab.origin, jail.work)
        jail.environment |= {variable: KEY, "PATH": f"{INSTALLED / folder}:/usr/local/bin:/usr/bin:/bin"}
        flags = (f"--profile={agent}", f"--upstream-ca={write(tmp_path / 'roots', lab.pki.file.read_text())}")

        def run(*command):
            jail.launch(*flags, "--timeout=4m", "--", *command, stdin=subprocess.DEVNULL)
            output = jail.process.communicate()[0]
            assert jail.process.returncode == 0, output + jail.messages
            return output

        assert DONE in run(agent, *first)
        assert jail.records(decision="deny") == [], jail.messages
        assert not (jail.work / NOTE).exists()
        assert jail.changes("--apply").returncode == 0
        assert (jail.work / NOTE).read_text() == f"{TEXT}\n"
        assert git(jail.work, "log", "-1", "--format=%ae %s") == "ada@example.com Add the note\n"

        asked = [seen for seen in lab.origin.requests if seen.method == "POST"]
        assert asked and all(seen.headers[header].endswith(KEY) for seen in asked)
        assert "You are in an egressguard jail" in str(model.bodies)
        assert "HOME=" in (jail.work / "ran.txt").read_text()
        assert subprocess.run(["grep", "-rq", KEY, jail.home]).returncode == 1

        model.bodies.clear()
        lab.origin.requests.clear()
        jail.environment[URL_VARIABLES[agent]] = f"https://gateway.test{'/v1' * (agent != 'claude')}"
        flags += ("--allow=gateway.test",)
        if again:
            run(agent, *again)
            assert any(PROMPT in str(body) for body in model.bodies)
        else:
            run(agent, "--model=gpt-4o", "--yes-always", "--message=Go on.")
        asked = [seen for seen in lab.origin.requests if seen.method == "POST"]
        assert {(seen.headers["Host"], KEY in seen.headers[header]) for seen in asked} == {
            ("gateway.test", True)
        }
