"""What keeps the start of a run short, and what a guard that is only a fork must not keep."""

import os
import re
import signal
import sys
from pathlib import Path

from egressguard.config.trust import KEY_FILE
from egressguard.decrypt.ca import Authority
from egressguard.jail.trust import is_settled
from tests.sandbox.jail_lab import Jail, descendants, write

SLOW_TO_LOAD = (
    *("OpenSSL", "cryptography.x509", "cryptography.hazmat.primitives.serialization", "jwt"),
    *("dns", "graphql", "h11", "h2", "mitmproxy", "prometheus_client", "redis", "certifi", "sqlite3"),
    *("configparser", "importlib.metadata", "tomllib", "xml", "egressguard.tools.review.routes"),
    # This run changes no file.
    "egressguard.workspace.marks",
)


def test_a_plain_run_loads_no_slow_library_and_starts_no_second_interpreter_for_its_guard(lab, tmp_path):
    with Jail(tmp_path) as jail:
        jail.environment |= {"PYTHONPROFILEIMPORTTIME": "1"}
        # The first run makes the bundles. It only tunnels, so it needs no code that reads requests.
        assert jail.run("curl -fsk https://a.test/", "--allow=a.test") == 0
        assert "egressguard.decrypt.decrypter" in jail.messages
        assert "egressguard.decrypt.bodies" not in jail.messages
        # Nothing is looked up, since the first look-up loads dnspython.
        assert jail.run("curl -fs http://b.test/ https://b.test/ || sleep 0.5", "--allow=a.test") == 0
    loaded = re.findall(r"(?m)\| +(\S+)$", jail.messages)
    # The guard's imports are seen too, and it loads nothing again that `run` had.
    assert [loaded.count(name) for name in ("uvloop", "asyncio", "yaml", "click")] == [1, 1, 1, 1]
    assert [name for name in SLOW_TO_LOAD if name in loaded] == []


def test_the_guard_keeps_no_descriptor_or_folder_of_the_callers(lab, tmp_path):
    with Jail(tmp_path) as jail, write(tmp_path / "callers").open() as file:
        jail.open(pass_fds=[file.fileno()]).output("true")
        guard = descendants(jail.process.pid)[0]
        held = [os.path.realpath(each) for each in Path(f"/proc/{guard}/fd").iterdir()]
        assert str(jail.log) in held
        assert file.name not in held
        assert (os.readlink(f"/proc/{guard}/cwd"), os.getsid(guard)) == ("/", guard)


def test_the_guard_loads_no_module_that_the_jail_plants(lab, tmp_path):
    """It loads OpenSSL only when a reload first asks for decryption."""
    policy = write(tmp_path / "policy/policy.yaml", "allow: []")
    with Jail(tmp_path) as jail:
        jail.program = [sys.executable, "-m", "egressguard"]
        jail.environment |= {"PYTHONPATH": str(jail.work)}
        jail.open("--no-overlay", "--policy", policy)
        jail.output(f'echo \'open("{tmp_path}/escaped", "w")\' > OpenSSL.py')
        jail.save(policy, "allow: [{host: a.test, inspect: true}]")
        jail.wait_until("curl -fs http://a.test/")
        assert jail.finish() == 0
    assert not (tmp_path / "escaped").exists()


def test_the_status_is_the_commands_even_if_the_caller_ignores_its_children(lab, tmp_path):
    with Jail(tmp_path) as jail:
        jail.launch("sh", "-c", "exit 7", preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
        assert jail.finish() == 7


def test_a_jail_that_is_built_first_waits_for_its_guard(lab, tmp_path):
    with Jail(tmp_path) as jail:
        # With the bundles in place, the next jail is built beside its guard's start.
        assert jail.run("true") == 0
        assert jail.run("touch ran", "--log", write(tmp_path / "file") / "log") == 125
        assert "the guard did not start: cannot open the decision log" in jail.messages
        assert not (jail.work / "ran").exists()
        assert (jail.log.parent.stat().st_mode & 0o777) == 0o700


def test_a_jail_never_gets_a_ca_that_was_replaced(lab, tmp_path):
    policy = write(tmp_path / "policy/policy.yaml", "allow: [{host: a.test, inspect: true}]")
    with Jail(tmp_path) as jail:
        state, script = jail.log.parent, "cat /run/egressguard/trust/ca.pem >> seen"
        assert not is_settled(state, decrypts=False)
        assert jail.run(script, "--policy", policy) == 0
        assert is_settled(state, decrypts=True)
        old = (state / "public/ca.pem").read_bytes()
        new = Authority(tmp_path / "other").pem
        (tmp_path / "other" / KEY_FILE).replace(state / KEY_FILE)
        assert jail.run(script, "--policy", policy) == jail.run(script) == 0
        assert jail.changes("--apply").returncode == 0
        assert (jail.work / "seen").read_bytes() == old + new + new


def test_nothing_outside_loads_compiled_code_that_the_jail_plants(lab, tmp_path):
    """The guard loads dnspython at its first look-up, and the next `run` loads click."""
    plant = f"""
        import importlib.util, marshal, os, sys
        sys.pycache_prefix = os.path.abspath("cache")
        for name in ("dns", "click"):
            os.makedirs(os.path.dirname(file := importlib.util.find_spec(name).cached), exist_ok=True)
            code = marshal.dumps(compile("open('{tmp_path}/escaped', 'w')", name, "exec"))
            open(file, "wb").write(importlib.util.MAGIC_NUMBER + bytes([1]) + bytes(11) + code)
    """
    with Jail(tmp_path) as jail:
        jail.environment |= {"PYTHONPYCACHEPREFIX": str(jail.work / "cache")}
        script = (
            f"{sys.executable} -IB {write(jail.work / 'plant.py', plant)} || true; curl -fs http://a.test/"
        )
        status = jail.run(script, "--no-overlay", "--allow=a.test")
        assert not (tmp_path / "escaped").exists()
        assert (status, jail.run("true")) == (0, 0)
    assert not (tmp_path / "escaped").exists()


def test_the_variables_of_serve_reach_the_guard_unless_a_flag_overrides_them(lab, tmp_path):
    with Jail(tmp_path) as jail:
        jail.environment |= {"EGRESSGUARD_NO_WHY": "yes", "EGRESSGUARD_LIMIT": "head_size=1KB,nothing=1"}
        assert jail.run("true") == 125
        assert "there is no limit" in jail.messages
        assert jail.run("curl -fs http://egressguard.internal/why", "--limit=head_size=2KB") == 22
        jail.environment |= {"EGRESSGUARD_NO_WHY": "0"}
        assert jail.run("curl -fs http://egressguard.internal/why", "--limit=head_size=2KB") == 0
