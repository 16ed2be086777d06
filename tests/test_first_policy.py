"""A new user's first five minutes, with the real commands and a real pip."""

import json

from tests.lab import programs
from tests.lab.guard import BIN
from tests.lab.registries import GREETING, PipIndex

INSTALL = "pip install --no-cache-dir --disable-pip-version-check --retries 0 --target {0} lab-demo"


def test_from_init_through_learn_to_an_enforced_policy(lab, tmp_path, egressguard):
    for program in ("bwrap", "curl", "patch"):
        programs.need(program)
    PipIndex(lab, host="store.test", files_host="store.test")
    lab.origin.routes["/corp/"] = lambda handler: handler.reply(
        status=302, headers={"Location": "https://store.test" + handler.path.replace("/corp/", "/simple/")}
    )
    index = {"PIP_INDEX_URL": "https://me:hunter2@mirror.test/corp/", "PIP_CONFIG_FILE": "/dev/null"}
    project, policy = tmp_path / "project", tmp_path / ".config/egressguard/policy.yaml"
    project.mkdir()

    def run(*flags, script):
        shared = ("--env", "PIP_INDEX_URL", "--upstream-ca", lab.pki.file)
        return egressguard("run", *shared, *flags, "--", "sh", "-c", script, env=index, cwd=project)

    def hosts(decision):
        listed = (tmp_path / ".local/state/egressguard/decisions.jsonl").read_text()
        return {
            each["host"] for each in map(json.loads, listed.splitlines()) if each.get("decision") == decision
        }

    # Of the machine's tools, only the pip beside egressguard is in sight.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").symlink_to(BIN / "pip")
    assert egressguard("init", env=index | {"PATH": tmp_path / "bin"}, cwd=project).returncode == 0
    first = policy.read_text()
    assert "mirror.test" in first and "store.test" not in first and "hunter2" not in first

    observed = run("--report", script=INSTALL.format("first"))
    assert observed.returncode == 0, observed.stderr
    assert hosts("would_deny") == {"store.test"}

    learned = egressguard("learn", "--diff")
    assert policy.read_text() == first
    patched = programs.run(programs.need("patch"), policy, input=learned.stdout, env={})
    assert patched.returncode == 0, learned.stdout + patched.stdout
    assert set(first.splitlines()) < set(policy.read_text().splitlines())

    enforced = run(script=INSTALL.format("second") + " && curl -sS https://other.test/")
    assert egressguard("changes", "--apply", "second", cwd=project).returncode == 0
    assert GREETING in (project / "second/lab_demo.py").read_text()
    assert enforced.returncode != 0 and "403" in enforced.stderr
    assert hosts("deny") == {"other.test"}

    lab.origin.requests.clear()
    ask = "curl -sS https://mirror.test/corp/lab-demo/"
    misused = run(script=f"{ask} -X PUT -d data; {ask} -H 'Host: other.test'")
    assert misused.stdout.count("_not_allowed: ") == misused.stdout.count("host_mismatch: ") == 1
    assert lab.origin.requests == []
