"""Each command that we print as advice is run as it was printed. It must work, and open no more than it says.

More are in test_hints_elsewhere.py. Those about `--mount`, held requests, sign-ins and an apply that waits
are tested beside those features.
"""

import ast
import re
import shlex
import socket
import threading

import click
import pytest

from egressguard.cli.main import COMMANDS, egressguard
from tests.lab import wire
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail, write
from tests.sandbox.terminal_lab import Window
from tests.sandbox.workspace_lab import Developer

CURL = "curl -fs --proxytunnel http://{}/"


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        yield jail


def hint(text, name):
    """The last `egressguard NAME` command in the text."""
    return re.findall(rf"egressguard {name}\b[^`\n]*", text)[-1]


def reachable(jail, *flags):
    hosts = ("new.test:80", "other.test:80", "sub.new.test:80", "new.test:8080")
    jail.open(*flags)
    reached = [host for host in hosts if jail.sh(CURL.format(host)).returncode == 0]
    jail.finish()
    return reached


def test_every_command_and_flag_that_a_message_names_exists():
    context, seen = click.Context(egressguard), set()
    for path in (ROOT / "egressguard").rglob("*.py"):
        texts = (
            node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
        )
        for name, rest in (
            found for text in texts for found in re.findall(r"`egressguard (\w+)([^`]*)", str(text))
        ):
            seen.add(name)
            assert name in COMMANDS or name in ("claude", "NAME"), path
            for flag in re.findall(r"--[a-z-]+", rest):
                command = egressguard.get_command(context, name)
                assert flag in {each for option in command.get_params(context) for each in option.opts}, path
    assert {"why", "learn", "asks"} <= seen


def test_the_exit_hints_work_before_there_is_a_policy(jail):
    assert reachable(jail, "--name=n") == []
    said = jail.messages
    assert "other.test" in jail.outside(hint(said, "learn"))
    jail.outside(hint(said, "allow").replace("HOST[:PORT]", "new.test:80"))
    assert reachable(jail) == ["new.test:80"]
    assert "expires" in (jail.home / ".config/egressguard/policy.yaml").read_text()


def test_hints_name_the_files_and_the_client_of_the_run(jail):
    clients = 'allow: []\nclients: {laptop: {from: ["listener:run"]}, fleet: {from: ["listener:fleet"]}}'
    policy, log = write(jail.home / "my policies/policy.yaml", clients), jail.home / "my logs/log"
    flags = (f"--policy={policy}", f"--log={log}")
    assert jail.run("curl -s http://new.test/ 'http://many[1-25].test/'", *flags, "--name=n") == 0
    said = jail.messages
    assert jail.run("curl -s http://later.test/", *flags, "--fresh") == 0

    summary = jail.outside(hint(said, "log"))
    for proposed in (jail.outside(hint(said, "learn")), jail.outside(hint(summary, "learn"))):
        assert "many25.test" in proposed and "later.test" not in proposed
    jail.outside(hint(said, "allow").replace("HOST[:PORT]", "new.test:80"))
    assert reachable(jail, *flags) == ["new.test:80"]
    assert reachable(jail, *flags, "--client=fleet") == []


def test_a_missing_policy_is_written_where_it_was_missed_and_then_tried(jail):
    policy = jail.home / "my policies/policy.yaml"
    assert jail.run("true", f"--policy={policy}") == 2
    said = jail.outside(hint(jail.messages, "init"))
    assert policy.exists() and "anthropic-strict" in jail.outside(hint(said, "check"))
    assert jail.outside(hint(said, "run").replace("COMMAND", "echo ran")) == "ran"


def test_a_question_and_a_refusal_are_found_by_the_commands_that_are_named(jail):
    jail.open("--ask", "--profile=claude", f"--state={jail.home}/my state")
    jail.output("curl -s http://10.0.0.1/; curl -s http://new.test/ > /dev/null 2>&1 &")
    assert "10.0.0.1" in jail.output(hint(jail.output("cat ~/.claude/CLAUDE.md"), "why"))
    wire.wait_for(lambda: "is waiting" in jail.messages)
    assert "new.test:80" in jail.outside(hint(jail.messages, "asks"))


def test_the_advice_about_a_gateway(jail, lab):
    jail.environment |= {"ANTHROPIC_BASE_URL": "https://new.test", "ANTHROPIC_API_KEY": "sk-gateway-key"}
    flags = ["--profile=claude", f"--upstream-ca={write(jail.folder / 'roots', lab.pki.file.read_text())}"]
    assert jail.run("true", *flags) == 2
    jail.outside(hint(jail.messages, "allow"))
    assert jail.run(f"curl -f $ANTHROPIC_BASE_URL; ! {CURL.format('new.test')}", *flags) == 0

    local = socket.create_server(("127.0.0.1", 0))
    port = local.getsockname()[1]
    threading.Thread(target=lambda: lab.origin.serve_http(local.accept()[0]), daemon=True).start()
    jail.environment["ANTHROPIC_BASE_URL"] = f"http://localhost:{port}"
    for advised in ("--forward", "--env"):
        assert jail.run("true", *flags) == 2
        flags += re.search(rf"{advised} \w+", jail.messages)[0].split()
    assert jail.run('curl -f $ANTHROPIC_BASE_URL -H "x-api-key: $ANTHROPIC_API_KEY"', *flags) == 0
    assert lab.origin.requests[-1].headers["x-api-key"] == "sk-gateway-key"
    local.close()


def test_the_banner_of_serve(start_guard, jail, lab):
    guard = start_guard("allow: [{host: api.test, methods: [GET]}]", ask=True)
    wire.wait_for(lambda: "In the sandbox" in guard.output)
    jail.user = "root"
    assert "No request is waiting" in jail.outside(hint(guard.output, "asks"))
    fetched = jail.outside(f'eval "$({hint(guard.output, "env")})"; curl -fs https://api.test/')
    assert fetched == HELLO.decode().strip()


def test_the_hints_about_a_guards_own_policy_and_log(start_guard, jail, tmp_path):
    state = write(tmp_path / "my state/log.key", "damaged").parent
    guard = start_guard("allow: []", state=state)
    guard.after_load(lambda: guard.write_policy("allow: [{hots: api.test}]"))
    guard.stop()
    jail.user = "root"
    assert "OK: " in jail.outside(hint(guard.output, "log"))
    summary = jail.outside(f"egressguard log --log {guard.flags['log']}")
    assert "hots" in jail.outside(f"! {hint(summary, 'check')} 2>&1")


def test_the_advice_of_allow_about_this_machine(jail, lab):
    with socket.create_server(("127.0.0.1", 0)) as local:
        port = local.getsockname()[1]
        threading.Thread(target=lambda: lab.origin.serve_http(local.accept()[0]), daemon=True).start()
        unused = write(jail.home / "unused.yaml", "allow: []")
        said = jail.outside(f"egressguard allow localhost:{port} --policy {unused} 2>&1")
        fetched = jail.outside(f"{hint(said, 'run')} -- curl -fs http://localhost:{port}/")
    assert fetched == HELLO.decode().strip()


def test_the_command_that_continues_a_conversation(jail):
    agent = 'case $1 in --continue) cat ~/talk work;; *) echo "$1" | tee ~/talk > work;; esac'
    write(jail.home / "bin/claude", f"#!/bin/sh\n{agent}").chmod(0o755)
    jail.environment["PATH"] += f":{jail.home}/bin"

    def printed(*arguments):
        with Window(jail, *arguments) as window:
            window.expect(r"\[k\]eep it")
            window.type("k\r")
            assert window.finish() == 0
        return window.printed.decode()

    flags = ("--profile=claude", f"--state={jail.home}/my state", "--fresh")
    said = printed("run", *flags, "--", "claude", "herons")
    assert jail.outside(hint(said, "run")).split() == ["herons", "herons"]
    said = printed("run", *flags, "--env=TOKEN=hunter2", "--", "claude", "reeds")
    assert "`-- claude --continue`" in said and "hunter2" not in said
    assert "to continue" not in printed("run", *flags, "--", "touch", "other")


def test_each_choice_after_a_conflict_and_the_way_back_from_a_discard(lab, tmp_path):
    with Developer(tmp_path) as dev:
        state = f"--state={dev.home}/my state"
        said = dev.does("echo theirs > main.py", state)
        assert "modified  main.py" in dev.outside(hint(said, "changes"))
        write(dev.work / "main.py", "mine\n")
        assert dev.run("true", state) == 125
        choices = dict(re.findall(r"^  ([a-z ]+): +(.*?)(?: on this command)?$", dev.messages, re.MULTILINE))

        assert "+theirs" in dev.outside(choices["read it"])
        dev.does("grep theirs main.py", *shlex.split(choices["carry on without your changes"]))
        dev.outside(hint(dev.outside(choices["drop it"]), "changes"))
        dev.does("grep mine main.py", state, choices["leave it waiting and start anew"])
        dev.outside(choices["put it on a branch"])
        assert dev.outside("git show $(git branch --list 'egressguard/*'):main.py") == "theirs"
        assert dev.read("main.py") == "mine\n"
