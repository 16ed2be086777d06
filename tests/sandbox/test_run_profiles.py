"""`egressguard PROFILE`: its command, the project's own home, and the user's files that are shared."""

import subprocess
import tarfile

import pytest

from tests.lab import wire
from tests.lab.guard import ROOT
from tests.sandbox.jail_lab import Jail, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        # In each agent's place is a shell, which takes a script as the agent takes a prompt.
        for agent in ("claude", "codex"):
            write(jail.home / "tools/bin" / agent, '#!/bin/sh\nexec sh -ec "$@"').chmod(0o755)
        jail.environment["PATH"] = f"{jail.home}/tools/bin:{jail.environment['PATH']}"
        yield jail


def start(jail, profile, *arguments):
    jail.give_to_user(jail.folder)
    command = jail.command(*arguments, action=profile)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, cwd=jail.work, env=jail.environment, **options)


def output(jail, profile, *arguments):
    done = start(jail, profile, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_agent_starts_with_no_policy_and_has_a_home_for_each_project(jail):
    write(jail.home / ".claude/CLAUDE.md", "Be brief.")
    write(jail.home / ".claude/.credentials.json", "classified")
    write(jail.home / ".claude/settings.json", "classified")
    script = 'echo "$0" "$@"; cat ~/.claude/CLAUDE.md; ls -A ~/.claude; echo talk > ~/transcript'
    said = output(jail, "claude", script, "--help", "--", "--policy")
    assert said.startswith("--help -- --policy\nBe brief.\n\n# You are in an egressguard jail")
    assert "`egressguard why`" in said and said.endswith("\nCLAUDE.md\n")

    write(jail.home / ".claude/CLAUDE.md", "Be thorough.")
    assert output(jail, "claude", "cat ~/transcript; head -1 ~/.claude/CLAUDE.md") == "talk\nBe thorough.\n"
    jail.work = write(jail.home / "elsewhere/project/file").parent
    output(jail, "claude", "test ! -e ~/transcript")
    assert (jail.home / ".claude/CLAUDE.md").read_text() == "Be thorough."


@pytest.mark.parametrize(
    ("agent", "variable", "file"),
    [("claude", "CLAUDE_CONFIG_DIR", "CLAUDE.md"), ("codex", "CODEX_HOME", "AGENTS.md")],
)
def test_instructions_come_from_the_folder_that_the_agents_variable_names(jail, agent, variable, file):
    write(jail.home / f".{agent}" / file, "Unused.")
    for name, text in ((file, "Be brief."), ("auth.json", "classified"), (".credentials.json", "classified")):
        write(jail.home / "moved" / name, text)
    jail.environment[variable] = str(jail.home / "moved")
    script = f"head -1 ~/.{agent}/{file}; echo ${{{variable}-unset}}; ! grep -rl classified ~/"
    assert output(jail, agent, script) == "Be brief.\nunset\n"


def test_a_variable_that_names_a_folder_of_the_project_shares_nothing(jail):
    (write(jail.work / "settings/other").parent / "CLAUDE.md").symlink_to(
        write(jail.home / "key", "classified")
    )
    jail.environment["CLAUDE_CONFIG_DIR"] = "settings"
    done = start(jail, "claude", "cat ~/.claude/CLAUDE.md")
    assert done.stdout.startswith("# You are in") and "CLAUDE.md is not shared" in done.stderr


def test_only_the_first_request_to_an_unasked_host_is_refused_without_a_question(jail):
    fetch = "curl -s -o /dev/null -w '%{http_code} ' http://raw.githubusercontent.com/"
    flags = ("--profile=codex", "--ask-command=true")
    assert jail.open(*flags).output(f"{fetch}; {fetch}") == "403 200"
    assert jail.finish() == 0
    assert jail.open(*flags, "--allow=raw.githubusercontent.com").output(fetch) == "200"
    assert len(jail.records(event="question")) == 1


def test_the_note_goes_in_the_file_that_the_agent_reads(jail):
    write(jail.home / ".codex/AGENTS.override.md", "Mine.")
    assert output(jail, "codex", "cd ~/.codex; grep -l jail *.md") == "AGENTS.override.md\n"


@pytest.mark.parametrize("home", ["", "project-home: mine"])
def test_shared_folders_are_copied_without_secrets_or_a_strangers_links(jail, home):
    profile = f"command: sh -ec\nshare: [~/skills, absent]\nhide: ~/skills/hidden\n{home}"
    write(jail.home / ".config/egressguard/profiles/mine.yaml", profile)
    skills = write(jail.home / "skills/own/run", "#!/bin/sh\necho ran").parent.parent
    for name in ("own/.env", "hidden", "cloned/.git/config", "../.ssh/key", "../project/.env"):
        write(skills / name, "classified")
    (skills / "linked").symlink_to(write(jail.home / "dotfiles/skill/SKILL.md", "linked\n").parent)
    (skills / "cloned/key").symlink_to(jail.home / ".ssh/key")
    # This one came in an archive, and so has no repository.
    (skills / "own/key").symlink_to(jail.home / ".ssh/key")
    (skills / "cloned/settings").symlink_to(".git/config")
    (skills / "own/notes").symlink_to(".env")
    # As GNU Stow links each file.
    (skills / "own/stowed").symlink_to(write(jail.home / "dotfiles/skills/own/stowed"))
    (skills / "own/loop").symlink_to(skills)
    (skills / "from-project").symlink_to(jail.work / ".env")
    script = "cd ~/skills; own/run; cat linked/SKILL.md; find . -type f | sort; echo changed > own/run"
    done = start(jail, "mine", script)
    shared = ["./linked/SKILL.md", "./own/run", "./own/stowed"]
    assert done.stdout.split() == ["ran", "linked", *shared], done.stderr
    assert "cloned/key leads out of" in done.stderr
    assert "echo ran" in (skills / "own/run").read_text()


def test_a_profile_and_a_home_of_the_last_release_still_open_and_home_wins(jail):
    with tarfile.open(ROOT / "tests/released/4c46bfa/home.tar.gz") as archive:
        wanted = [each for each in archive if "/homes" in each.name or "/profiles" in each.name]
        archive.extractall(jail.home, wanted, filter="data")
    assert jail.run("test $WORD = saved; grep kept ~/note", "--profile=mine", "--profile=claude") == 0


def test_a_preset_is_a_flag(jail):
    script = "curl -fs http://api.test/ && exit 1; curl -fs https://huggingface.co/ || true"
    assert jail.run(script, "--preset=huggingface") == 0
    assert [each["host"] for each in jail.records(reason="host_not_allowed")] == ["api.test"]
    assert jail.records(host="huggingface.co")


def test_serve_takes_a_preset_too(start_guard):
    guard = start_guard("allow: []", preset="huggingface")
    guard.tunnel("huggingface.co:443").close()
    assert wire.wait_for(lambda: guard.records(host="huggingface.co", decision="allow"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bare"], "bare.yaml has no `command`"),
        (["broken"], "broken.yaml:1: '../x' is not in the home folder"),
        (["claud"], "No such command"),
        (["run"], "there is no command to run"),
        (["run", "--preset=antropic", "--", "true"], "Did you mean `anthropic`?"),
        (["serve", "--preset=antropic"], "Did you mean `anthropic`?"),
    ],
)
def test_a_mistake_is_named(egressguard, tmp_path, arguments, words):
    for name, text in {"bare": "timeout: 1h", "broken": "share: ../x", "run": "command: true"}.items():
        write(tmp_path / f".config/egressguard/profiles/{name}.yaml", text)
    done = egressguard(*arguments)
    assert done.returncode == 2 and words in done.stderr
