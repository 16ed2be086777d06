"""The recipes of docs/compose.md that need a stack of their own."""

import re

import pytest
import yaml

from tests.docker import world
from tests.docker.engine import World, docker, run
from tests.docker.stack import COMPANY_PASSWORD, Stack
from tests.lab import wire
from tests.lab.guard import ROOT

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]


def documented(first_words):
    blocks = re.findall(r"```(?:yaml|ini)\n(.*?)```", (ROOT / "docs" / "compose.md").read_text(), re.DOTALL)
    return next(block for block in blocks if block.startswith(first_words))


@pytest.fixture(scope="module")
def project(engine, whole_stack):
    """A user's own Compose project, which includes ours. A web server stands in for each database."""
    stack = Stack(engine, "included")
    stack.project = engine.folder / "project"
    run("git", "init", "--quiet", stack.project / "source")
    own = yaml.safe_load(documented("include:").replace("../egressguard/docker", str(stack.folder)))
    own["services"]["db"] = {
        "image": engine.base,
        "command": "python3 -m http.server 5432",
        "networks": own["services"]["db"]["networks"],
        "stop_signal": "SIGKILL",
    }
    own["services"]["unlisted"] = own["services"]["db"]
    (stack.project / "compose.yaml").write_text(yaml.safe_dump(own))
    (stack.folder / "policy" / "policy.yaml").write_text(documented("allow:"))
    variables = documented("AGENT_IMAGE").replace("/srv/project", str(stack.project))
    (stack.project / ".env").write_text(variables.replace("/srv/egressguard/docker", str(stack.folder)))
    stack.environment["AGENT_PORT"] = "5173"
    stack.options = ["--profile=publish"]
    try:
        stack.up()
        yield stack
    finally:
        stack.compose("down", "--volumes", "--timeout=0")


def test_the_agent_reaches_a_listed_service_by_its_name_and_no_other(project):
    def fetch(name):
        return project.curl("--noproxy", "*", f"http://{name}:5432/").stdout

    wire.wait_for(lambda: "Directory listing" in fetch("db"), 60, "the database")
    assert "host_not_allowed" in fetch("unlisted")
    project.set_policy(documented("allow:").replace("db", "unlisted"))
    wire.wait_for(lambda: "Directory listing" in fetch("unlisted"), 60, "the other service")


def test_a_server_on_the_agent_s_loopback_is_published(project):
    server = ("python3", "-m", "http.server", "--bind=127.0.0.1", "--directory=/workspace", "5173")
    docker("exec", "--detach", project.container("agent"), *server)
    fetch = ("curl", "--silent", "--noproxy", "*", "http://publish:3000/")
    wire.wait_for(lambda: ".git/" in project.inside("guard", *fetch).stdout, 60, "the agent's server")


def test_the_policy_that_the_review_page_names_is_found_from_the_projects_folder(project, egressguard):
    shown = project.inside("guard", "printenv", "EGRESSGUARD_POLICY_SHOWN_AS").stdout.strip()
    allowed = egressguard("allow", "copied.lab.test", "--for=1h", f"--policy={shown}", cwd=project.project)
    assert allowed.returncode == 0, allowed.stderr
    assert "copied.lab.test" in project.inside("guard", "cat", "/etc/egressguard/policy.yaml").stdout


def test_the_agent_writes_its_workspace_but_not_git_s_folder(project):
    assert project.inside("agent", "touch", "/workspace/new").returncode == 0
    assert (project.project / "source" / "new").exists()
    assert "Read-only" in project.inside("agent", "touch", "/workspace/.git/hooks/pre-commit").stderr
    assert project.inside("agent", "mv", "/workspace/.git", "/workspace/old").returncode != 0


def test_the_log_still_verifies_after_the_volumes_are_deleted(project, egressguard):
    def restart(*options):
        project.compose("stop", "guard")
        project.compose("down", "--timeout=0", *options)
        project.compose("up", "-d", "guard")
        wire.wait_for(lambda: project.inside("guard", "healthcheck").returncode == 0, 60, "the guard")

    # As after an upgrade from a release that kept the key in the volume alone.
    for file in (project.folder / "keys").iterdir():
        file.unlink()
    restart()
    earlier = project.records("start")
    restart("--volumes")
    project.compose("stop", "guard")
    log, key = project.folder / "log" / "decisions.jsonl", project.folder / "keys" / "log.key.pub"
    result = egressguard("log", "--verify", "--log", log, "--key", key)
    assert result.returncode == 0, result.stdout + result.stderr
    starts = project.records("start")
    assert len(starts) > len(earlier) and len({start["key"] for start in starts}) == 1


def test_the_addon_guards_an_agent_that_has_only_the_proxy_variables(engine, whole_stack):
    outside = World(engine, "addon-world")
    stack = Stack(engine, "addon", outside)
    stack.options = ["--file=addon.yaml"]
    try:
        stack.up()
        assert "mitmdump" in stack.inside("guard", "cat", "/proc/1/cmdline").stdout
        variables = stack.inside("agent", "env").stdout
        assert "SSL_CERT_FILE" not in variables and COMPANY_PASSWORD not in variables
        assert stack.curl("--insecure", "https://allowed.lab.test/").stdout == world.HELLO
        assert "403 host_not_allowed" in stack.curl("--include", "https://unlisted.lab.test/").stdout
        assert stack.curl("--noproxy", "*", f"http://{world.ORIGIN}/").returncode == 7
        assert stack.records(host="unlisted.lab.test", decision="deny")
        assert 'reason="host_not_allowed"} 1.0' in outside.curl("http://guard:9750/metrics").stdout
    finally:
        stack.compose("down", "--volumes", "--timeout=0")
