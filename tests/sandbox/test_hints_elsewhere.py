"""Advice is run as printed, for a user whose policy, log and state are in places of their own choice."""

import json
import re
import shlex
import socket
import zipfile

import pytest

from tests.lab import network, wire
from tests.sandbox.jail_lab import write
from tests.sandbox.test_hints import CURL, hint, reachable
from tests.sandbox.workspace_lab import Developer


@pytest.fixture
def dev(lab, tmp_path):
    with Developer(tmp_path, place="my project") as dev:
        dev.policy = write(dev.home / "my policies/Ada's policy.yaml", "allow: []\n")
        dev.log = dev.home / "my logs/the log"
        dev.flags = (f"--policy={dev.policy}", f"--log={dev.log}", f"--state={dev.home}/my state")
        dev.with_policy, dev.with_log, dev.with_state = map(shlex.quote, dev.flags)
        yield dev
        assert not (dev.home / ".config/egressguard").exists()


def test_from_the_log_to_the_policy_of_that_run_and_of_no_other(dev):
    dev.does("curl -s http://new.test/", *dev.flags, "--name=first")
    other = write(dev.home / "other/policy.yaml", "allow: []\n")
    dev.does("curl -s http://other.test/", *dev.flags[1:], f"--policy={other}")

    dev.outside(f"egressguard log {dev.with_log} --run=first --html ../page.html")
    option = re.search(r'"option": ?("(?:[^"\\]|\\.)*")', (dev.home / "page.html").read_text())[1]
    assert shlex.split(json.loads(option)) == ["--policy", str(dev.policy)]

    summary = dev.outside(f"egressguard log {dev.with_log} --run=first")
    diff = dev.outside(f"{hint(summary, 'learn')} --diff | tee learned.diff")
    dev.outside(re.search("run: (patch .*)", diff)[1])
    assert reachable(dev, *dev.flags) == ["new.test:80"]
    assert other.read_text() == "allow: []\n"


def test_the_commands_in_a_first_policy_are_about_that_file(dev):
    dev.policy.unlink()
    dev.outside(f"egressguard init {dev.with_policy}")
    text = dev.policy.read_text().replace("THIS_FILE", shlex.quote(str(dev.policy)))
    dev.outside(re.search("`(egressguard allow .*?)`", text)[1].replace("HOST", "new.test:80"))
    dev.outside(re.search("`(egressguard check .*?URL.*?)`", text)[1].replace("URL", "http://new.test/"))
    assert reachable(dev, *dev.flags) == ["new.test:80"]


def test_answers_and_what_is_advised_when_there_is_no_question(dev):
    dev.open(*dev.flags, "--ask").output(f"({CURL.format('other.test')}; echo $? > done) > /dev/null 2>&1 &")
    wire.wait_for(lambda: "is waiting" in dev.messages)
    said = dev.outside(f"! egressguard approve new.test:80 {dev.with_state} 2>&1")
    (question,) = json.loads(dev.outside(f"{hint(said, 'asks')} --json"))
    dev.outside(question["command"])
    dev.wait_until("grep -x 0 done")
    dev.outside(hint(said, "allow"))
    dev.finish()
    assert reachable(dev, *dev.flags) == ["new.test:80"]


def test_ignored_marked_and_older_work_is_taken_or_dropped_as_advised(dev):
    state = dev.flags[2]
    top, dev.work = dev.work, dev.work / "src"
    said = dev.does("mkdir ../build; touch '../build/a b' ../build/c", *dev.flags)
    dev.outside(f"{hint(said, 'changes')} '../build/a b'")
    assert [path.name for path in (top / "build").iterdir()] == ["a b"]

    dev.does("mkdir -p './-a b/.vscode'; touch './-a b/.vscode/tasks.json'", *dev.flags, "--name=marked")
    dev.follow(dev.said("--apply", state))
    assert dev.has("-a b/.vscode/tasks.json")

    dev.does("touch older", *dev.flags, "--fresh")
    dev.does("touch newer", *dev.flags, "--fresh")
    assert "src/older" in dev.follow(dev.said(state))
    dev.said("--discard", state)
    assert "src/older" in dev.follow(dev.said("--discard", state, status=2))


def test_what_cannot_be_copied_is_hidden_as_advised_from_a_folder_below(dev):
    with write(dev.work / "my data/large").open("w") as large:
        large.truncate(100 * 1000**3)
    write(dev.work / "my key").chmod(0)
    dev.work, flags = dev.work / "src", list(dev.flags)
    for _ in range(2):
        assert dev.run("true", *flags) == 125
        flags += shlex.split(re.search(r"--hide ('.*?'|\S+)", dev.messages)[0])
    assert dev.open(*flags).output("ls ..").split() == ["main.py", "src"]


def test_a_closed_folder_is_opened_or_shared_as_advised(dev):
    closed = write(dev.work / "my vendor/file").parent
    closed.chmod(0o311)
    assert dev.run("true", *dev.flags, "--no-overlay") == 125
    mount, chmod = re.search(r"(--mount .*), or run: (.*)", dev.messages).groups()
    dev.does("! touch 'my vendor/new'", *dev.flags, "--no-overlay", *shlex.split(mount))
    dev.outside(chmod)
    dev.does("touch 'my vendor/new'", *dev.flags, "--no-overlay")
    assert closed.stat().st_mode & 0o777 == 0o711


def test_a_restricted_entry_is_loosened_as_advised_and_only_for_a_while(dev):
    dev.save(dev.policy, "allow: [{host: new.test, methods: [GET]}]\n")
    allow = f"egressguard allow new.test --for 1h {dev.with_policy}"
    flag = re.search(r"add (--\w+)", dev.outside(f"! {allow} 2>&1"))[1]
    dev.outside(f"{allow} {flag}; egressguard check {dev.with_policy} 'PUT http://new.test/'")
    assert "expires" in dev.policy.read_text() and "methods: [GET]" in dev.policy.read_text()


def test_the_advice_about_the_guards_keys_and_its_evidence(dev):
    dev.save(dev.policy, "allow: [{host: new.test, methods: [GET]}]\n")
    dev.does("curl -s http://other.test/", *dev.flags)
    (dev.home / "my state/ca-key.pem").chmod(0o644)
    assert dev.run("true", *dev.flags) != 0
    path, chmod = re.search(r"(/.*ca-key.pem).* Run (chmod \d+) on it", dev.messages).groups()
    dev.outside(f"{chmod} {shlex.quote(path)}")
    dev.does("true", *dev.flags)

    dev.outside(f"egressguard evidence --out '../my archive' {dev.with_log} {dev.with_state}")
    with zipfile.ZipFile(dev.home / "my archive") as archive:
        command = re.search(r"egressguard evidence --verify [^<]*", archive.read("report.html").decode())[0]
    dev.outside(f"cd '../my state'; {command.replace('ARCHIVE', '../my?archive')}")


def test_a_client_and_a_port_are_chosen_as_advised(dev):
    clients = "{one: {from: ['listener:a'], allow: ['new.test:80']}, two: {from: ['listener:b']}}"
    dev.save(dev.policy, f"allow: []\nclients: {clients}\n")
    assert dev.run("true", *dev.flags) != 0
    flags = (*dev.flags, *re.search(r"with (--client): (\w+)", dev.messages).groups())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert dev.run("true", *flags, f"--publish={port}") == 125
        advice = re.search(r"with (--publish [A-Z:]+)", dev.messages)[1]
        advice = advice.replace("OUTSIDE:PORT", f"{network.free_port()}:{port}")
        assert reachable(dev, *flags, *advice.split()) == ["new.test:80"]
