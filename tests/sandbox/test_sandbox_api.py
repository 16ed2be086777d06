"""`egressguard.Sandbox` with the jail. tests/docker/test_sandbox_image.py has it with an image."""

import asyncio
import errno
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from glob import glob

import pytest

import egressguard
from egressguard.api import sandbox_process
from tests.lab import programs, wire
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail, descendants, is_running

# Opens a tunnel, says so, and says when the other side has closed it.
HOLD_A_TUNNEL = """
import pathlib, socket, ssl
tunnel = ssl.create_default_context().wrap_socket(
    socket.create_connection(("b.test", 443)), server_hostname="b.test"
)
pathlib.Path("open").touch()
try:
    tunnel.recv(1)
finally:
    pathlib.Path("closed").touch()
"""


@contextmanager
def own_home(folder):
    programs.need("bwrap")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture(scope="module", autouse=True)
def home(whole_lab, tmp_path_factory):
    with own_home(tmp_path_factory.mktemp("home")) as folder:
        yield folder


@pytest.fixture(scope="module")
def box(home):
    with egressguard.Sandbox(allow=["a.test"], env={"WORD": "given"}, verify=True) as box:
        assert (sh(box, "ls -A"), box.refusals()) == ("", [])
        yield box


def sh(box, script, **options):
    done = box.exec(["sh", "-ec", script], **options)
    assert done.returncode == 0, done
    return done.stdout


def reaches(box, host):
    return box.exec(["curl", "-sf", f"http://{host}/"]).stdout == HELLO.decode()


def wait_for_file(box, name):
    sh(box, f"until [ -e {name} ]; do sleep 0.02; done", timeout=60)


def sleepers(box):
    """The argument of each `sleep` that is running."""
    lines = sh(box, "cat /proc/[0-9]*/cmdline 2>/dev/null || :")
    return set(re.findall(r"sleep\0(\d+)\0", lines))


def test_a_command_gets_its_input_folder_and_variables(box):
    box.write("-odd folder/-", "text\r\n")
    hard = "it's\n$HOME `id` \\ \"\n"
    script = 'cat - ./-; printf %s "$WORD $HARD"; printf "\\377" >&2; exit 3'
    done = box.exec(["sh", "-c", script], input="in\n", cwd="-odd folder", env={"HARD": hard})
    assert done == egressguard.ExecResult(3, f"in\ntext\r\ngiven {hard}", "\ufffd", False, False)
    assert sh(box, 'echo "${HARD-gone}"') == "gone\n"


def test_a_command_that_cannot_start_says_why(box):
    for options, command, status, words in [
        ({}, "no-such-program", 127, "no-such-program"),
        ({}, "/etc/passwd", 126, "Permission denied"),
        ({"cwd": "nowhere"}, "true", 125, "nowhere"),
    ]:
        done = box.exec([command], **options)
        assert (done.returncode, words in done.stderr) == (status, True), done
    for error, command, options in [
        (TypeError, "ls -l", {}),
        (ValueError, ["echo", "a\0b"], {}),
        (ValueError, ["true"], {"env": {"A;id": "x"}}),
        (egressguard.Error, ["true"], {"user": "somebody-else"}),
    ]:
        with pytest.raises(error):
            box.exec(command, **options)


def test_a_background_process_lasts_and_may_go_on_writing(box):
    sh(box, "(until [ -e go ]; do sleep 0.02; done; head -c 3000000 /dev/zero; touch wrote) &")
    box.write("go", "")
    wait_for_file(box, "wrote")


def test_output_and_files_are_bounded(box):
    done = box.exec(["sh", "-c", "head -c 30000000 /dev/zero; echo end"])
    assert (len(done.stdout), done.stdout[-4:], done.truncated) == (10 * 1024 * 1024, "end\n", True)
    assert len(box.exec(["yes"], timeout=0.2, max_output=100).stdout) <= 100
    with pytest.raises(OSError) as caught:
        box.read_bytes("/dev/zero", max_size=1000)
    assert caught.value.errno == errno.EFBIG
    sh(box, "mkfifo pipe")
    with pytest.raises(TimeoutError):
        box.read("pipe", timeout=0.2)


def test_a_timeout_or_a_cancellation_ends_all_that_the_command_started_and_nothing_else(box):
    script = "trap '' TERM; (setsid env -i sleep 902 &); sleep 903 & sleep 904"

    async def cancel_once_started():
        task = asyncio.create_task(box.aexec(["sh", "-c", script]))
        await asyncio.to_thread(wire.wait_for, lambda: sleepers(box) >= {"901", "902", "903", "904"})
        task.cancel()

    sh(box, "sleep 901 &")
    asyncio.run(cancel_once_started())
    wire.wait_for(lambda: sleepers(box) == {"901"})
    for seconds in (0, 0.5):
        done = box.exec(["sh", "-c", script], timeout=seconds)
        assert (done.returncode, done.timed_out, sleepers(box)) == (124, True, {"901"})
    assert not box.exec(["sh", "-c", "exit 124"], timeout=60).timed_out


def test_a_bad_bound_on_output_starts_nothing(box):
    with pytest.raises(TypeError, match="max_output"):
        box.exec(["touch", "started"], max_output=None)
    sh(box, "[ ! -e started ]")


def run_out_of_pipes(monkeypatch, after):
    """Returns the pipes that were made."""
    made, pipe = [], os.pipe

    def limited():
        if len(made) == after:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        ends = pipe()
        made.append(os.readlink(f"/proc/self/fd/{ends[0]}"))
        return ends

    monkeypatch.setattr(os, "pipe", limited)
    return made


def test_a_command_that_lacks_a_descriptor_leaves_none_open(box, monkeypatch):
    made = run_out_of_pipes(monkeypatch, after=3)
    with pytest.raises(OSError, match="Too many open files"):
        box.exec(["true"])
    wire.wait_for(
        lambda: not any(os.path.realpath(each).endswith(tuple(made)) for each in glob("/proc/self/fd/*")),
        what="the pipes to be closed",
    )


def test_a_command_that_cannot_be_killed_for_lack_of_descriptors_ends_the_sandbox(monkeypatch):
    with egressguard.Sandbox() as box:
        run_out_of_pipes(monkeypatch, after=4)
        with pytest.raises(egressguard.Error, match="a command in it could not be"):
            box.exec(["sleep", "60"], timeout=0)


def test_a_link_leads_to_no_file_of_the_host(box, tmp_path):
    (secret := tmp_path / "secret").write_text("the host's")
    sh(box, f"ln -s {secret} file; ln -s {tmp_path} folder; ln -s /proc/1/root{secret} round")
    for path in ("file", "folder/secret", "round", secret):
        with pytest.raises((FileNotFoundError, PermissionError)):
            box.read(path)
    sh(box, f"mkdir -p {tmp_path}")
    box.write("file", "the sandbox's")
    assert (box.read("folder/secret"), secret.read_text()) == ("the sandbox's", "the host's")


def test_a_command_holds_only_its_streams_and_cannot_kill_the_sandbox(box):
    assert sh(box, "exec ls /proc/self/fd").split() == ["0", "1", "2", "3"]
    assert box.exec(["sh", "-c", "readlink /proc/1/fd/*"]).stdout == ""
    box.exec(["sh", "-c", "kill -USR1 1; kill -TERM 1; kill -STOP 1; kill -KILL 1 -1"])
    assert reaches(box, "a.test")


def test_going_round_the_proxy_is_refused_and_seen(box, lab):
    before = len(box.refusals())
    for host in ("b.test", "169.254.169.254"):
        assert box.exec(["curl", "-sf", "--noproxy", "*", f"http://{host}/"]).returncode
    assert [each.host for each in box.refusals()[before:]] == ["b.test", "169.254.169.254"]
    assert not lab.decoy.connections and not lab.dns.queries
    with egressguard.Sandbox(allow=["169.254.169.254"]) as open_box:
        assert open_box.exec(["curl", "-sf", "--noproxy", "*", "http://169.254.169.254/"]).returncode == 0


def test_a_restriction_closes_what_it_forbids_and_cannot_be_taken_back(lab, tmp_path):
    policy = {"allow": [{"host": "a.test", "methods": ["GET"]}, "b.test", "*.c.test"]}
    log = tmp_path / "log.jsonl"
    with egressguard.Sandbox(policy=policy, log=log, upstream_ca=lab.pki.file) as box:
        box.write("hold.py", HOLD_A_TUNNEL)
        sh(box, f"{sys.executable} hold.py &")
        wait_for_file(box, "open")
        for mistake in ("typo.test", "*"):
            with pytest.raises(egressguard.Error, match=re.escape(mistake)):
                box.restrict(allow=["a.test", mistake])
        assert reaches(box, "b.test") and reaches(box, "y.c.test")

        box.restrict(allow=["a.test", "x.c.test"])
        assert [each.host for each in box.decisions() if each.decision == "deny"] == ["b.test"]
        wait_for_file(box, "closed")
        assert box.refusals() == []
        with pytest.raises(egressguard.Error, match="only takes hosts away"):
            box.restrict(allow=["a.test", "b.test"])
        box.restrict(allow=["a.test", "*.c.test"])
        lab.dns.queries.clear()
        assert [reaches(box, host) for host in ("b.test", "z.c.test")] == [False, False]
        assert not lab.dns.queries
        assert reaches(box, "a.test") and reaches(box, "x.c.test")
        assert box.exec(["curl", "-sf", "-dx", "http://a.test/"]).returncode
        box.restrict(allow=[])
        assert not reaches(box, "a.test")
    assert [each.host for each in box.refusals()] == ["b.test", "z.c.test", "a.test", "a.test"]
    records = map(json.loads, log.read_text().splitlines())
    assert [each["allow"][1:] for each in records if each["event"] == "restrict"] == [
        *(["x.c.test"], ["*.c.test"], [])
    ]
    assert programs.egressguard(tmp_path, "log", "--log", log).returncode == 0


def test_neither_report_mode_nor_an_approval_undoes_a_restriction(lab):
    for flags in ({"report": True}, {"ask_command": "true"}):
        with egressguard.Sandbox(**flags) as box:
            assert reaches(box, "a.test")
            box.restrict(allow=["b.test"])
            assert [reaches(box, host) for host in ("a.test", "b.test", "c.test")] == [False, True, False]


def test_a_flood_hides_no_refusal_and_ends_the_sandbox_at_the_bound(lab, monkeypatch):
    monkeypatch.setenv("EGRESSGUARD_ALLOW", "wanted.test")
    with egressguard.Sandbox() as box:
        # The log has only counts for the later ones.
        box.exec(["curl", "-s", "-o/dev/null", f"http://h[1-2500].test/{'x' * 400}", "http://wanted.test/"])
        hosts = [each.host for each in box.refusals()]
        assert (len(set(hosts)), hosts[-1]) == (2501, "wanted.test")
        monkeypatch.setattr(sandbox_process, "MOST_DECISIONS", 2501)
        with pytest.raises(egressguard.Error, match="more than 2,501 decisions"):
            box.exec(["sh", "-c", "curl -s http://last.test/; sleep 100"])
    assert box.decisions()[-1].host == "last.test"


def test_the_sandbox_ends_with_its_guard(lab):
    before = set(descendants(os.getpid()))
    with egressguard.Sandbox() as box:
        holder, *others = (pid for pid in descendants(os.getpid()) if pid not in before)
        (guard,) = (pid for pid in others if is_guard(pid))
        os.kill(guard, signal.SIGKILL)
        wire.wait_for(lambda: not is_running(holder))
        for call in (lambda: box.exec(["true"]), lambda: box.restrict([])):
            with pytest.raises(egressguard.Error, match="has ended"):
                call()


def is_guard(pid):
    """It is the only fork of the sandbox's process that has a session of its own."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
        return "api_sandbox" in file.read() and os.getsid(pid) == pid


def test_a_project_is_changed_only_by_a_block_that_succeeds(tmp_path):
    (tmp_path / "old").write_text("old")
    with pytest.raises(KeyError), egressguard.Sandbox(cwd=tmp_path, apply=True) as box:
        box.write("failed", box.read("old"))
        raise KeyError
    with egressguard.Sandbox(cwd=tmp_path, apply=True) as box:
        box.write("new", "new")
        assert os.listdir(tmp_path) == ["old"]
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_sandboxes_work_side_by_side_in_one_loop(lab):
    async def sample(host):
        async with egressguard.Sandbox(allow=[host]) as box:
            # Neither command can end unless both run at once.
            await asyncio.gather(
                box.aexec(["sh", "-c", "until [ -e host ]; do sleep 0.02; done"]), box.awrite("host", host)
            )
            await box.aexec(["curl", "-s", "http://a.test/", "http://b.test/"])
            waiting = asyncio.create_task(box.aexec(["sleep", "100"]))
            assert await box.aread("host") == box.read("host") == host
        with pytest.raises(egressguard.Error, match="was closed"):
            await waiting
        return [each.host for each in box.refusals()]

    async def both():
        return await asyncio.gather(sample("a.test"), sample("b.test"))

    handles, threads = len(os.listdir("/proc/self/fd")), set(threading.enumerate())
    assert asyncio.run(both()) == [["b.test"], ["a.test"]]
    wire.wait_for(
        lambda: not {each for each in set(threading.enumerate()) - threads if each.name == "egressguard"}
    )
    wire.wait_for(lambda: len(os.listdir("/proc/self/fd")) <= handles)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"policy": {"alow": []}}, "alow"),
        ({"mount": "/proc"}, "cannot be shared"),
        ({"upstream_resolves": True}, "the guard did not start: --upstream-resolves needs"),
        ({"cwd": "missing"}, "no folder"),
        ({"apply": True}, "need a project"),
        ({"guard": "unix:/run/guard.sock"}, "a guard of its own"),
    ],
)
def test_a_mistake_is_raised_with_its_cause(mistake, words):
    with pytest.raises(egressguard.Error, match=words), egressguard.Sandbox(**mistake):
        pytest.fail("it started")


def test_nothing_is_left_when_an_ordinary_users_harness_is_killed(lab, tmp_path):
    """A fork of the harness still holds its sockets."""
    jail = Jail(tmp_path, "user")
    (temporary := tmp_path / "tmp").mkdir()
    program = """if True:
        import egressguard, os, sys
        with egressguard.Sandbox() as box:
            box.exec(["sh", "-c", "mkdir -p a/b; chmod 0 a/b a; setsid sleep 100 &"])
            if fork := os.fork():
                print(fork, flush=True)
            sys.stdin.read()
            os._exit(0)
    """
    jail.give_to_user(tmp_path)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": jail.work}
    environment = jail.environment | {"TMPDIR": str(temporary)}
    with subprocess.Popen(jail.as_user(sys.executable, "-c", program), env=environment, **options) as harness:
        fork = int(harness.stdout.readline())
        started = set(descendants(harness.pid)) - {fork}
        assert len(started) >= 5 and os.listdir(temporary)
        harness.kill()
        wire.wait_for(lambda: not any(map(is_running, started)), 60)
        assert is_running(fork) and not os.listdir(temporary)


def test_the_first_example_of_the_manual(lab, capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)[1])
    assert capsys.readouterr().out == "['index.example.com']\n"
