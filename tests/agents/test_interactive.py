"""A day with the real Claude Code and Codex, in a terminal, against the lab's model and sign-in servers."""

import re
import subprocess
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path

import pytest

from tests.agents.model_server import DONE, NOTE, TEXT, ModelServer
from tests.agents.test_profiles import AGENTS, INSTALLED
from tests.lab.lab import HELLO
from tests.lab.sign_in import CODE, REAL, SignInServer
from tests.sandbox.jail_lab import Jail, descendants, git, write
from tests.sandbox.terminal_lab import CTRL_BRACKET, Window

COMMAND = "git add . && git commit -qm 'Add the note' && curl -fs http://docs.example.com/"
ARGUMENTS = {"claude": ["--permission-mode=acceptEdits", "--allowedTools=Bash"], "codex": []}
INSTRUCTIONS = {"claude": ".claude/CLAUDE.md", "codex": ".codex/AGENTS.md"}
SKILLS = {"claude": ".claude/skills", "codex": ".agents/skills"}
DOWN = "\x1b[B"
# The screens of a first start, each with the keys that lead to the next.
FIRST_START = {
    "claude": [
        ("Choose the text style", "\r"),
        ("Select login method", "\r"),
        ("Paste code here", CODE),
        (r"\*-state", "\r"),
        ("Login successful", "\r"),
        ("Security notes", "\r"),
        ("\u276f No, exit", DOWN),
        ("\u276f Yes, I trust", "\r"),
        ("accept edits on", ""),
    ],
    "codex": [
        ("Sign in with Device Code", "2"),
        ("Signed in with your ChatGPT account", "\r"),
        ("Trust and continue", "\r"),
        (r"(?s)Ask Codex to do anything.* default \u00b7 ~/project", ""),
    ],
}


def prepare(lab, folder, agent):
    """A user who has the agent, instructions, a skill and a project, and has never used egressguard."""
    if not (INSTALLED / "installed").exists():
        pytest.skip("the agents are not installed: run .ci/install-agents")
    jail = Jail(folder, "user")
    jail.environment["PATH"] = f"{INSTALLED / AGENTS[agent][0]}:/usr/local/bin:/usr/bin:/bin"
    jail.environment["EGRESSGUARD_UPSTREAM_CA"] = str(write(folder / "roots", lab.pki.file.read_text()))
    write(jail.home / ".gitconfig", "[user]\nname = Ada\nemail = ada@example.com\n")
    write(jail.home / INSTRUCTIONS[agent], "Always mention herons.")
    skill = "---\nname: wading\ndescription: How to wade in reeds.\n---\nSlowly.\n"
    write(jail.home / SKILLS[agent] / "wading/SKILL.md", skill)
    git(jail.work, "init", "-q")
    git(jail.work, "commit", "-qm", "first", "--allow-empty")
    model, server = ModelServer(lab.origin, jail.work, COMMAND), SignInServer(lab.origin)
    server.protect_models()
    return jail, model, server


def sign_in(window, agent):
    steps = FIRST_START[agent]
    for (screen, keys), (following, _) in pairwise(steps):
        window.expect(screen)
        window.press_until(keys, lambda: re.search(following, window.text))  # noqa: B023


def say(window, words, is_taken):
    window.type(words)
    window.expect(f"[\u276f\u203a]\\s{words}")
    window.press_until("\r", is_taken)


def holders_of(text, window):
    """The jail's variables, and its files on disk and in memory, that hold the text."""
    ours = Path("/proc/self/ns/net").readlink()
    found, root = [], None
    for process in (Path(f"/proc/{pid}") for pid in descendants(window.process.pid)):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if (process / "ns/net").readlink() != ours:
                found += [process] * (text.encode() in (process / "environ").read_bytes())
                root = root or process / "root"
    # The home folder and the project lie under /tmp. What else is there is the read-only system.
    folders = [root / name for name in ("tmp", "var/tmp", "run", "dev/shm", "etc")]
    search = subprocess.run(["grep", "-rlsF", "-D", "skip", text, *folders], capture_output=True, text=True)
    return found + search.stdout.split()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", FIRST_START)
def test_an_agents_day(lab, tmp_path, agent):
    jail, model, server = prepare(lab, tmp_path, agent)
    with Window(jail, agent, *ARGUMENTS[agent]) as window:
        sign_in(window, agent)
        assert server.events == ["sign-in"]
        assert jail.records(event="question") == []

        say(window, "Write the note.", lambda: model.bodies)
        window.wait_until(lambda: b"docs.example.com:80 is waiting: press Ctrl-]" in window.printed)
        window.type(CTRL_BRACKET)
        window.expect(rf"(?s)commit +\w+ Add the note.*added +{NOTE}.*Question\n +docs.example.com:80")
        window.type("y\r")
        window.expect("Approved docs.example.com:80")
        window.type("\r")
        window.wait_until(lambda: HELLO.decode().strip() in str(model.bodies))
        # The agent has drawn all of its screen again.
        window.expect(f"(?s)Write the note.*{DONE}")
        told = str(model.bodies)
        assert all(each in told for each in ("mention herons", "wade in reeds", "`egressguard why`"))
        say(window, "/exit", lambda: "[k]eep it" in window.text)
        window.type("k\r")
        assert window.finish() == 0

    advised = re.search(rb"inside the jail, run `egressguard (.*?)`", window.printed)[1]
    with Window(jail, *advised.decode().split()) as window:
        window.expect(f"(?s)Write the note.*{DONE}")
        server.expire()
        say(window, "Go on.", lambda: "refresh" in server.events)
        window.expect(f"(?s)Go on.*{DONE}")
        # The same search does find the stand-ins, and the text of a variable.
        assert any(".json" in str(path) for path in holders_of("-refresh_token", window))
        assert any(isinstance(path, Path) for path in holders_of("xterm-256color", window))
        assert holders_of(REAL, window) == [] and REAL.encode() not in window.printed

        say(window, "/logout", lambda: "sign-out" in server.events)
        window.expect(r"\[k\]eep it")
        window.type("a\r")
        assert window.finish() == 0

    # Two requests that meet the expired token at once may each refresh it.
    assert [event for event, _ in groupby(server.events)] == ["sign-in", "refresh", "sign-out"]
    assert (jail.work / NOTE).read_text() == f"{TEXT}\n"
    assert git(jail.work, "log", "-1", "--format=%ae %s") == "ada@example.com Add the note\n"
    # Codex looks for announcements there at each start, and has no setting to stop that.
    assert {each["host"] for each in jail.records(decision="deny")} <= {"raw.githubusercontent.com"}
    assert len(jail.records(event="question")) == 1
