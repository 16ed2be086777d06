"""The real Claude Code and Codex sign in, refresh and sign out, and never hold a real token."""

import subprocess

import pytest

from tests.agents.model_server import DONE, ModelServer
from tests.agents.test_profiles import AGENTS, INSTALLED
from tests.lab.sign_in import CODE, REAL, SignInServer
from tests.sandbox.jail_lab import Jail, write

# The commands that sign in, make one turn and sign out.
COMMANDS = {
    "claude": ("claude auth login", "claude -p Hello.", "claude auth logout"),
    "codex": ("codex login --device-auth", "codex exec --skip-git-repo-check Hello.", "codex logout"),
}


class User:
    def __init__(self, lab, folder, agent):
        if not (INSTALLED / "installed").exists():
            pytest.skip("the agents are not installed: run .ci/install-agents")
        self.agent, self.jail = agent, Jail(folder, "user")
        self.jail.environment["PATH"] = f"{INSTALLED / AGENTS[agent][0]}:/usr/local/bin:/usr/bin:/bin"
        self.jail.environment["EGRESSGUARD_UPSTREAM_CA"] = str(
            write(folder / "roots", lab.pki.file.read_text())
        )
        ModelServer(lab.origin, self.jail.work)
        self.server = SignInServer(lab.origin, plan="business")
        self.server.protect_models()

    def egressguard(self, action, *arguments, project="project", typed=""):
        (work := self.jail.home / project).mkdir(exist_ok=True)
        self.jail.give_to_user(self.jail.folder)
        command = self.jail.command(*arguments, action=action)
        options = {"cwd": work, "env": self.jail.environment, "capture_output": True, "text": True}
        done = subprocess.run(command, input=typed, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(self, script, *flags, **options):
        return self.egressguard(
            "run", f"--profile={self.agent}", "--timeout=3m", *flags, "--", "sh", "-ec", script, **options
        )

    def files_with_a_real_token(self):
        return subprocess.run(
            ["grep", "-rl", REAL, self.jail.home], capture_output=True, text=True
        ).stdout.split()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", COMMANDS)
def test_one_sign_in_serves_every_project_and_none_of_them_can_end_it(lab, tmp_path, agent):
    sign_in, turn, sign_out = COMMANDS[agent]
    user = User(lab, tmp_path, agent)
    user.egressguard("login", agent, typed=f"{CODE}\n")
    assert DONE in user.run(turn)
    user.server.expire()
    said = user.run(
        f"{turn}; env; grep -rs {REAL[:-1]}[{REAL[-1]}] ~ /tmp /dev/shm /run || true", project="second"
    )
    assert DONE in said and REAL not in said
    assert [path.split("/")[-3] for path in user.files_with_a_real_token()] == ["logins"]
    assert user.jail.records(decision="deny") == []

    user.run(sign_out)
    # Codex signs out before it signs in.
    user.run(f"echo '{CODE}' | {sign_in}", project="second")
    assert DONE in user.run(turn)
    assert user.server.events == ["sign-in", "refresh", "sign-in"]

    # When the provider ends a sign-in, Claude Code empties its file.
    user.server.sessions[0].ended = True
    assert DONE not in user.run(f"{turn} || true")
    user.egressguard("login", agent, typed=f"{CODE}\n")
    assert DONE in user.run(turn)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", COMMANDS)
def test_a_sign_in_during_a_run_stays_with_that_project(lab, tmp_path, agent):
    sign_in, turn, sign_out = COMMANDS[agent]
    user = User(lab, tmp_path, agent)
    assert DONE in user.run(f"echo '{CODE}' | {sign_in}; {turn}")
    assert f"home {agent}@project-" in user.egressguard("login", "--list")
    user.run(sign_out, project="second")
    assert user.server.events == ["sign-in"]
    user.run(sign_out)
    assert user.server.events == ["sign-in", "sign-out"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", COMMANDS)
def test_real_tokens_in_an_old_home_work_and_the_changelogs_step_ends_them(lab, tmp_path, agent):
    sign_in, turn, sign_out = COMMANDS[agent]
    user = User(lab, tmp_path, agent)
    # Without the profile there is no login, so the home gets the real tokens, as it did in 0.2.
    preset = {"claude": "anthropic-strict", "codex": "openai-strict"}[agent]
    user.egressguard(
        "run", f"--home={agent}", f"--preset={preset}", "--", *sign_in.split(), typed=f"{CODE}\n"
    )
    assert [path for path in user.files_with_a_real_token() if f"/homes/{agent}/" in path]
    assert DONE in user.run(f"{turn}; {sign_out}", f"--home={agent}")
    assert user.server.events == ["sign-in", "sign-out"]
    assert user.files_with_a_real_token() == []
