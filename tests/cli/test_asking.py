"""`asks`, `approve`, `reject` and --ask-command, beside real guards."""

import hashlib
import json
import os
import pty
import re
import shlex
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from egressguard.asking import socket_client as ask_sockets
from tests.lab import wire
from tests.lab.asking import held_get, held_tunnel, person, question_about, questions, send_get
from tests.lab.guard import BIN, clean_environment
from tests.lab.programs import need, run
from tests.review.logs import invoke

POLICY = f"""\
secrets: [{{from_env: PASSWORD}}]
allow:
  - {{host: lapsed.test, expires: 2020-01-01T00:00:00Z}}
clients:
  default: {{}}
  agent:
    token_sha256: {hashlib.sha256(b"token").hexdigest()}
"""
AGENT = {"Proxy-Authorization": "Basic YTp0b2tlbg=="}
PASSWORD = "hunter2hunter2hunter2"
COMMAND = """\
tee "$HOME/question.json" | grep -q '"yes.test"' && exit 0
grep -q '"no.test"' "$HOME/question.json" && exit 1
grep -q '"slow.test"' "$HOME/question.json" && { trap '' INT; sleep 300 & echo $! > "$HOME/pid"; wait; }
grep -q '"typo.test"' "$HOME/question.json" && no-such-program
"""
REFUSED = (403, "host_not_allowed")


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    """Longer than a socket's address can be."""
    return tmp_path_factory.mktemp("state") / ("a long name " * 10).strip()


@pytest.fixture(scope="module")
def module_guard(start_module_guard, state):
    return start_module_guard(POLICY, ask=True, state=state, run="first", env={"PASSWORD": PASSWORD})


@pytest.fixture
def guard(module_guard, lab):
    yield module_guard
    module_guard.close_sockets()
    wire.wait_for(lambda: not questions(module_guard))
    assert "Traceback" not in module_guard.output


@pytest.fixture(scope="module")
def commanded(start_module_guard):
    command = COMMAND + "status=$?; [ $status = 1 ] && exit 3; exit $status"
    return start_module_guard("allow: []", ask_command=command, limit=["ask_timeout=3s"])


def follow(guard, *flags, **options):
    command = [BIN / "egressguard", "asks", "--follow", *flags]
    environment = clean_environment(guard.folder, EGRESSGUARD_STATE=guard.flags["state"])
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, bufsize=0, **options)


def read_until(process, mark):
    seen = b""
    while not seen.endswith(mark):
        seen += (byte := process.stdout.read(1))
        assert byte, seen
    return seen.decode()


def test_the_list_has_learns_warnings_and_the_page(guard):
    hosts = ("pastebin.com", "4f2a9c0d17be55e3a8c1.test", "lapsed.test", "metadata.google.internal")
    for host in (*hosts, "plain.test"):
        held_get(guard, host)
    warnings = [" ".join(each["warnings"]) for each in questions(guard)]
    for warning, words in zip(
        warnings, ("file-drop", "encoded data", "has expired", "metadata"), strict=False
    ):
        assert words in warning
    assert warnings[-1] == ""
    result = person(guard, "asks")
    assert result.stdout.startswith("pastebin.com:80  client default, run first  (1 held, ")
    assert "\n  warning: This is a paste" in result.stdout
    assert guard.admin("/" + result.stderr.strip().rpartition("/")[2])[0] == 200


def test_the_logs_readers_pass_over_questions_and_answers(guard, egressguard):
    sock = held_get(guard, "read.test")
    person(guard, "reject", "read.test")
    assert wire.read_reply(sock).outcome == REFUSED
    result = egressguard("log", "--log", guard.log_file)
    assert (result.returncode, result.stderr, "read.test" in result.stdout) == (0, "", True)


def test_a_secret_is_never_put_to_a_person_or_let_through_by_one(guard):
    assert guard.fetch(f"http://{PASSWORD}.test/").reason == "secret_in_request"
    assert guard.fetch(f"http://leak.test/{PASSWORD}").status == 403
    sock = held_get(guard, "leak.test")
    person(guard, "approve", "leak.test")
    assert wire.read_reply(sock).status == 200
    assert guard.fetch("http://leak.test/", "POST", body=PASSWORD.encode()).reason == "secret_in_request"
    assert PASSWORD not in guard.log_file.read_text() + guard.output


def test_one_client_can_be_answered_and_always_is_for_that_client(guard):
    plain, agent = held_get(guard, "mine.test:8080"), guard.socket()
    agent.sendall(wire.head("GET", "http://mine.test:8080/", "mine.test:8080", AGENT))
    wire.wait_for(lambda: len(questions(guard)) == 2)
    assert len(json.loads(person(guard, "asks", "--json", "--client", "agent").stdout)) == 1
    guard.after_load(lambda: person(guard, "approve", "mine.test", "--client", "agent", "--always"))
    assert wire.read_reply(agent).reason is None
    assert guard.policy_file.read_text().startswith(POLICY)
    assert "mine.test:8080" in guard.policy_file.read_text().removeprefix(POLICY)
    assert person(guard, "reject", "http://mine.test:8080/").exit_code == 0
    assert wire.read_reply(plain).outcome == REFUSED


def test_always_says_so_if_the_policy_cannot_be_edited(guard, tmp_path):
    sock = held_get(guard, "unsaved.test")
    result = person(guard, "approve", "unsaved.test", "--always", "--policy", tmp_path / "missing.yaml")
    assert (result.exit_code, "the approval still holds" in result.stderr) == (2, True)
    assert wire.read_reply(sock).status == 200


def test_guards_share_a_state_and_a_killed_one_leaves_nothing_in_the_way(guard, start_guard, state):
    second = start_guard("allow: []", ask=True, state=state, run="second")
    assert stat.S_IMODE((state / "asks").stat().st_mode) == 0o700
    mine, theirs = held_get(guard, "both.test"), send_get(second, "both.test")
    wire.wait_for(lambda: [each["run"] for each in questions(guard)] == ["first", "second"])
    assert person(guard, "approve", "both.test", "--run", "second").exit_code == 0
    assert wire.read_reply(theirs).status == 200
    second.stop()
    assert len(ask_sockets.sockets(state)) == 2
    assert person(guard, "reject", "both.test").exit_code == 0
    assert wire.read_reply(mine).outcome == REFUSED
    assert len(ask_sockets.sockets(state)) == 1


def test_a_guard_that_stops_refuses_what_it_holds_and_removes_its_socket(start_guard):
    guard = start_guard("allow: []", ask=True)
    sock = held_get(guard, "late.test")
    guard.process.terminate()
    assert wire.read_reply(sock).outcome == REFUSED
    sock.close()
    assert guard.process.wait(30) == 0
    assert not list((guard.flags["state"] / "asks").iterdir())


def test_a_sandbox_that_was_given_the_folder_still_cannot_answer(guard):
    sock = held_get(guard, "own.test")
    command = [BIN / "egressguard", "approve", "own.test", "--state", guard.flags["state"]]
    inside = run(need("unshare"), "--pid", "--fork", *command, env=clean_environment(guard.folder))
    assert (inside.returncode, "from inside a sandbox" in inside.stderr) == (1, True)
    assert not guard.records("approval", host="own.test")
    assert run(*command, env=clean_environment(guard.folder)).returncode == 0
    assert wire.read_reply(sock).status == 200


def test_a_request_that_cannot_be_read_answers_nothing(guard, state, monkeypatch):
    held_get(guard, "odd.test")
    (path,) = ask_sockets.sockets(state)
    yes = {"do": "approve", "host": "odd.test", "seconds": 60}
    for change in ({"v": 2}, {"do": "yes"}, {"seconds": float("nan")}, {"seconds": 1e30}, {"protocol": []}):
        with pytest.raises(ask_sockets.NoReply, match="cannot read the request"):
            ask_sockets.call(path, yes | change)
    monkeypatch.chdir(path.parent)
    for junk in (b"[]\n", b"\xff\n", b"[" * 60_000 + b"\n", b"x" * 70_000):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(path.name)
            sock.sendall(junk)
            assert b"cannot read the request" in sock.recv(1000)
    assert question_about(guard, "odd.test")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["approve", "unasked.test"], 1, "add it to the policy with `egressguard allow"),
        (["reject", "unasked.test:443"], 1, "no question about unasked.test:443"),
        (["approve", "*.test"], 2, "is not a host's name"),
        (["approve", "11.0.0.1"], 2, "is not a host's name"),
        (["approve", "a.test", "--for", "soon"], 2, "is not a duration"),
        (["approve", "a.test", "--always", "--once"], 2, "cannot go with"),
        (["approve", "a.test", "--protocol", "tcp"], 2, "needs a port"),
    ],
)
def test_mistakes_are_named(guard, arguments, status, words):
    result = person(guard, *arguments)
    assert (result.exit_code, words in result.stderr) == (status, True), result.output


def test_with_no_guard_the_list_is_empty_and_an_answer_fails(egressguard):
    listed, answered = egressguard("asks", "--json"), egressguard("approve", "a.test")
    assert (listed.returncode, json.loads(listed.stdout), answered.returncode) == (0, [], 1)
    assert "no guard with --ask uses" in answered.stderr


def test_protocol_tcp_opens_any_port_to_raw_bytes(guard, lab):
    lab.serve(lambda sock: sock.sendall(b"220 ready\r\n"), port=2525)
    tunnel = held_tunnel(guard, "mail.test", 2525)
    person(guard, "approve", "mail.test:2525", "--protocol", "tcp")
    assert wire.read_until(tunnel, b"220 ready\r\n").startswith(b"HTTP/1.1 200")


def test_follow_prompts_at_a_terminal_and_drops_keys_typed_before_the_question(guard):
    keyboard, terminal = pty.openpty()
    with follow(guard, stdin=terminal) as process:
        try:
            os.write(keyboard, b"y\n")
            first = held_get(guard, "first.test")
            assert "first.test:80" in read_until(process, b"? ")
            os.write(keyboard, b"n\n")
            assert wire.read_reply(first).outcome == REFUSED
            second = held_get(guard, "second.test")
            read_until(process, b"? ")
            os.write(keyboard, b"maybe\n")
            read_until(process, b"? ")
            os.write(keyboard, b"Once\n")
            assert wire.read_reply(second).status == 200
            third = held_get(guard, "third.test")
            read_until(process, b"? ")
            third.close()
            read_until(process, b"withdrawn or timed out.")
        finally:
            process.send_signal(signal.SIGTERM)
            os.close(keyboard)
            os.close(terminal)


def test_follow_with_json_prints_a_line_for_each(guard):
    with follow(guard, "--json", stdin=subprocess.DEVNULL) as process:
        try:
            for host in ("one.test", "two.test"):
                held_get(guard, host)
                assert json.loads(process.stdout.readline())["host"] == host
        finally:
            process.terminate()


def test_a_commands_exit_status_is_its_answer(commanded, lab):
    assert commanded.fetch("https://yes.test/").status == 200
    question = json.loads((commanded.folder / "question.json").read_text())
    assert {"host": "yes.test", "port": 443, "client": "default", "run": None}.items() <= question.items()
    assert commanded.fetch("https://no.test/").outcome == REFUSED
    assert [each["by"] for each in commanded.records("approval")[-2:]] == ["ask-command"] * 2


def test_any_other_status_leaves_it_open_and_silence_is_a_remembered_no(commanded, lab):
    sock = held_get(commanded, "typo.test")
    wire.wait_for(lambda: "--ask-command was not found" in commanded.output)
    assert wire.read_reply(sock).outcome == commanded.fetch("http://typo.test/").outcome == REFUSED
    assert [(r["answer"], r["by"]) for r in commanded.records("approval", host="typo.test")] == [
        ("reject", "timeout")
    ]
    assert len(commanded.records("question", host="typo.test")) == 1
    assert not lab.dns.asked("typo.test")


def test_a_command_is_ended_with_its_children_when_its_question_closes(commanded, lab):
    sock, file = send_get(commanded, "slow.test"), commanded.folder / "pid"
    status = Path(f"/proc/{int(wire.wait_for(lambda: file.exists() and file.read_text()))}/cmdline")
    sock.close()
    wire.wait_for(lambda: not (status.exists() and status.read_bytes()), what="the command to end")


def printed_command(text, start):
    """The words after `egressguard` in the last such command."""
    return shlex.split(re.findall(rf"egressguard ({start} [^`\n]*)", text)[-1])


def test_printed_commands_work_for_a_host_that_looks_like_a_flag(guard, lab, tmp_path):
    first, other_port = held_get(guard, "-h.test"), send_get(guard, "-h.test:8080")
    wire.wait_for(lambda: "-h.test:8080 is waiting" in guard.output)
    assert invoke(*printed_command(guard.output, "approve")).exit_code == 0
    assert wire.read_reply(other_port).status == 200
    (question,) = questions(guard)
    result = invoke(*shlex.split(question["command"])[1:])
    assert result.stdout.endswith("or the end of that run.\n") and wire.read_reply(first).status == 200

    hint = invoke("approve", "--state", guard.flags["state"], "--", "-x.test").stderr
    elsewhere = tmp_path / "another.yaml"
    assert invoke(*printed_command(hint, "allow"), env={"EGRESSGUARD_POLICY": str(elsewhere)}).exit_code == 0
    assert "-x.test" in Path(guard.flags["policy"]).read_text() and not elsewhere.exists()


def test_a_command_releases_a_request_only_by_printing_its_id(start_guard):
    command = """read -r facts; id=${facts#*'"id": "'}; id=${id%%'"'*}; case $facts in
        *a.test/yes*) echo "$id" ;;
        *a.test/no*) echo "$id"; exit 1 ;;
        *) printf '%s\\n' "$facts" ;;
    esac"""
    guard = start_guard("allow: [{host: a.test, paths: [/], ask: true}]", ask_command=command)
    assert [guard.fetch(f"http://a.test/{path}").status for path in ("yes", "no")] == [200, 403]
    guard.socket().sendall(wire.head("GET", "http://a.test/echo", "a.test"))
    wire.wait_for(lambda: "did not print the question's id" in guard.output)
    assert question_about(guard, "a.test")["request"]["url"] == "http://a.test/echo"
