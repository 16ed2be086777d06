"""The Python API, with real guards in the lab."""

import asyncio
import gc
import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import egressguard
from egressguard.core.policy.secrets import PLACEHOLDER
from tests.lab import programs, wire
from tests.lab.guard import ROOT, clean_environment
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import descendants, is_running


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """With a default policy and a variable that would widen every list, if they were read."""
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("EGRESSGUARD_ALLOW", "b.test")
    (tmp_path / "egressguard").mkdir()
    (tmp_path / "egressguard" / "policy.yaml").write_text("allow: [b.test]")


def get(guard, host):
    with wire.connect(urlsplit(guard.url).port) as sock:
        return wire.ask(sock, "GET", f"http://{host}/", host)


def surroundings(young):
    loggers = (logging.root, logging.getLogger("egressguard"))
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(each.level, list(each.handlers)) for each in loggers],
        (gc.isenabled(), gc.get_threshold(), sys.getswitchinterval()),
        # `gc.freeze` would hide it. The count of frozen objects cannot tell, as it falls by itself.
        any(each is young for each in gc.get_objects()),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        dict(os.environ),
    )


def test_a_guard_serves_reports_and_leaves_nothing_behind(lab, caplog):
    young = []
    before, children = surroundings(young), descendants(os.getpid())
    with egressguard.Guard(allow=["a.test"], admin="127.0.0.1:0") as guard:
        assert get(guard, "a.test").body == HELLO
        assert get(guard, "b.test").reason == "host_not_allowed"
        assert [(each.host, each.decision) for each in guard.decisions()] == [
            ("a.test", "allow"),
            ("b.test", "deny"),
        ]
        with wire.connect(urlsplit(guard.admin_url).port) as sock:
            assert wire.ask(sock, "GET", "/healthz", "127.0.0.1").status == 200
        assert surroundings(young) == before
        idle = wire.connect(urlsplit(guard.url).port)
        assert wire.ask(idle, "CONNECT", "a.test:443", "a.test:443").status == 200
    idle.close()
    with pytest.raises(ConnectionRefusedError):
        get(guard, "a.test")
    assert len(guard.decisions()) == 3 and guard.decisions("nobody") == []
    assert set(descendants(os.getpid())) <= set(children)
    wire.wait_for(lambda: "egressguard" not in [each.name for each in threading.enumerate()])
    with pytest.raises(egressguard.Error, match="only once"), guard:
        pass
    folder = guard._folder
    del guard
    gc.collect()
    assert not folder.exists()


def test_guards_run_side_by_side_in_a_loop_and_share_a_log(lab, tmp_path, caplog):
    async def task(host, **flags):
        async with egressguard.Guard(allow=host, log=tmp_path / "log", **flags) as guard:
            await together.wait()
            for each in ("a.test", "c.test"):
                await asyncio.to_thread(get, guard, each)
        return [(each.host, each.decision) for each in guard.decisions()]

    async def both():
        return await asyncio.gather(task("a.test"), task("c.test", report=True))

    together = asyncio.Barrier(2)
    assert asyncio.run(both()) == [
        [("a.test", "allow"), ("c.test", "deny")],
        [("a.test", "would_deny"), ("c.test", "allow")],
    ]
    assert "report mode" in caplog.text
    checked = programs.egressguard(
        tmp_path, "log", "--verify", "--json", "--log", tmp_path / "log", env={"XDG_STATE_HOME": tmp_path}
    )
    report = json.loads(checked.stdout)
    assert (report["ok"], report["writers"], report["without_stop"]) == (True, 2, [])


def test_env_is_enough_for_a_decrypted_host_and_hides_its_key(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "the-real-key")
    policy = {"allow": [{"host": "a.test", "credential": {"header": "x-key", "from_env": "MODEL_KEY"}}]}
    with egressguard.Guard(policy, upstream_ca=lab.pki.file, log=tmp_path / "log") as guard:
        variables = clean_environment(tmp_path, MODEL_KEY="the-real-key") | guard.env()
        done = programs.run(programs.need("curl"), "-sS", "https://a.test/x", env=variables)
    assert (done.stdout.encode(), variables["MODEL_KEY"]) == (HELLO, PLACEHOLDER), done.stderr
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    (response,) = [each for each in records if each["event"] == "response"]
    request = guard.decisions()[-1]
    assert (response["id"], response["stream"], response["status"]) == (request.id, request.stream, 200)


def test_mistakes_name_their_cause(lab, tmp_path):
    with pytest.raises(TypeError, match="reprot"):
        egressguard.Guard(reprot=True)
    with pytest.raises(TypeError, match="True or False"):
        egressguard.Guard(report="no")
    with pytest.raises(egressguard.Error, match="no limit"):
        egressguard.Guard(limit={"nothing": 1})
    with pytest.raises(egressguard.Error, match="regular file"):
        egressguard.Guard(log="-")
    with pytest.raises(egressguard.Error, match="`with` block"):
        egressguard.Guard().env()
    (tmp_path / "bad.yaml").write_text("allow: []\nalow: []\n")
    with pytest.raises(egressguard.Error, match=r"bad\.yaml:2"), egressguard.Guard(tmp_path / "bad.yaml"):
        pass


def test_a_cancelled_start_leaves_no_process(lab):
    async def enter():
        async with asyncio.timeout(0.01), egressguard.Guard():
            await asyncio.Event().wait()

    children = descendants(os.getpid())
    with pytest.raises(TimeoutError):
        asyncio.run(enter())
    assert set(descendants(os.getpid())) <= set(children)


def test_the_guard_ends_when_its_caller_is_killed(lab):
    program = "import egressguard\nwith egressguard.Guard():\n print(flush=True)\n input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        assert caller.stdout.readline()
        (guard,) = descendants(caller.pid)
        caller.kill()
    wire.wait_for(lambda: not is_running(guard))


def test_check_says_what_the_command_says(tmp_path):
    policy = {"allow": ["a.test", {"host": "read.test", "methods": ["GET"]}]}
    (tmp_path / "policy.yaml").write_text(json.dumps(policy))
    urls = ["https://a.test", "https://b.test", "POST https://read.test/x", "a.test:22"]
    printed = programs.egressguard(tmp_path, "check", "--json", "--policy", tmp_path / "policy.yaml", *urls)
    reasons = [json.loads(line)["reason"] for line in printed.stdout.splitlines()]
    assert reasons == [None, "host_not_allowed", "method_not_allowed", "port_not_allowed"]
    for source in (policy, tmp_path / "policy.yaml", str(tmp_path / "policy.yaml")):
        assert [egressguard.check(source, url).reason for url in urls] == reasons
    assert egressguard.check(policy, "https://a.test", addresses=["10.0.0.1"]).reason == "address_not_allowed"
    for url, more in [
        ("ftp://a.test", {}),
        ("a.test", {"client": "x"}),
        ("a.test", {"addresses": ["b.test"]}),
    ]:
        with pytest.raises(egressguard.Error):
            egressguard.check(policy, url, **more)


@pytest.mark.parametrize(
    ("expires", "decision"),
    [(date(2999, 1, 1), "allow"), (datetime(2999, 1, 1, tzinfo=UTC), "allow"), (date(2020, 1, 1), "deny")],
)
def test_a_policy_may_hold_the_dates_that_a_reader_of_yaml_makes(expires, decision):
    policy = {"allow": [{"host": "a.test", "expires": expires}]}
    assert egressguard.check(policy, "https://a.test").decision == decision


def test_a_token_needs_a_key(tmp_path):
    with pytest.raises(egressguard.Error, match="absent"):
        egressguard.token(tmp_path / "absent", client="evals", sandbox="a", lifetime=timedelta(hours=1))


def test_importing_the_package_loads_nothing_else():
    program = "import sys; old = {*sys.modules}; import egressguard; print(*{*sys.modules} - old)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "egressguard\n"
    page = Path(ROOT, "docs", "python.md").read_text()
    assert all(getattr(egressguard, name) and f"`{name}" in page for name in egressguard.__all__)


def test_the_documented_harness_gives_each_task_its_own_hosts(lab, tmp_path):
    source = re.search(r"# harness\.py\n(.*?)```", Path(ROOT, "docs", "python.md").read_text(), re.S)[1]
    work = tmp_path / "work"
    work.mkdir()
    (work / "harness.py").write_text(source)
    assert programs.egressguard(tmp_path, "token", "--new-key", "evals.key", cwd=work).returncode == 0
    curl = f"{programs.need('curl')} -s -o /dev/null"
    agent = f"{curl} -f http://$TASK_HOST/ && {curl} -f http://llm.example.com/ && {curl} http://site0.tasks.example.com/"
    done = programs.run(
        sys.executable, "harness.py", "sh", "-c", agent, env=clean_environment(tmp_path), cwd=work
    )
    assert set(done.stdout.splitlines()) == {
        f"task-{number} exit 0 refused {['site0.tasks.example.com'] * bool(number)}" for number in range(20)
    }, done.stderr
