"""The files in policies/ do what their comments say."""

import pytest
from click.testing import CliRunner

from egressguard.cli import check
from tests.clients.programs import Clients, variables_for
from tests.lab import network, servers, wire
from tests.lab.git_server import AUTHOR, GitServer
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO
from tests.lab.origin import BLOCK

EXAMPLES = ROOT / "policies"
SECRETS = {"GIT_TOKEN": "git-token", "MODEL_API_KEY": "model-key"}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_it_passes_a_strict_check_with_tests_of_its_own(path):
    result = CliRunner().invoke(check.command, ["--strict", "--policy", str(path)], env=SECRETS)
    assert result.exit_code == 0, result.output
    assert "Tests: " in result.output and "Tests: 0" not in result.output


@pytest.fixture(scope="module")
def shared_guard(start_module_guard, tmp_path_factory):
    sockets = tmp_path_factory.mktemp("sockets")
    listen = [f"{name}=unix:{sockets / name}" for name in ("builder", "researcher")]
    return start_module_guard("allow: []", env=SECRETS, listen=listen), sockets


@pytest.fixture
def serving(shared_guard, lab):
    def load(name):
        guard, _ = shared_guard
        assert guard.set_policy((EXAMPLES / name).read_text())["result"] == "loaded"
        return guard

    return load


def commit_and_push(clients, *where):
    assert clients.run("git", "-C", "widget", "commit", "--allow-empty", "-m", "x", **AUTHOR).returncode == 0
    return clients.run("git", "-C", "widget", "push", *where)


def test_git_read_only(serving, lab, tmp_path):
    guard = serving("git-read-only.yaml")
    server = GitServer(lab, tmp_path / "server", host="git.example.com")
    clients = Clients(lab, tmp_path, variables_for(guard))
    assert clients.run("git", "clone", server.create("acme/widget")).returncode == 0
    newest = server.commit("acme/widget", "NEWS", "more\n")
    assert clients.run("git", "-C", "widget", "pull").returncode == 0
    assert (tmp_path / "widget/NEWS").exists()
    assert commit_and_push(clients).returncode != 0
    assert server.refs("acme/widget") == {"refs/heads/main": newest}


def test_git_one_organisation(serving, lab, tmp_path):
    guard = serving("git-one-organisation.yaml")
    server = GitServer(lab, tmp_path / "server", ("x-access-token", "git-token"), "git.example.com")
    clients = Clients(lab, tmp_path, variables_for(guard))
    assert clients.run("git", "clone", server.create("acme/widget")).returncode == 0
    # Past 1 MiB, git sends a probe and then a chunked body.
    (tmp_path / "widget/large").write_bytes(BLOCK + BLOCK[::-1])
    clients.run("git", "-C", "widget", "add", "large")
    assert commit_and_push(clients).returncode == 0
    assert lab.origin.requests[-1].headers["Transfer-Encoding"] == "chunked"
    head = clients.run("git", "-C", "widget", "rev-parse", "HEAD").stdout.strip()
    assert server.refs("acme/widget") == {"refs/heads/main": head}

    theirs = server.create("acme-fork/loot")
    for done in (clients.run("git", "clone", theirs), commit_and_push(clients, theirs, "HEAD:loot")):
        assert done.returncode != 0 and "remote: path_not_allowed: " in done.stderr
    assert not [seen for seen in lab.origin.requests if "loot" in seen.target]


def test_model_api(serving, lab):
    guard = serving("model-api.yaml")
    own = {"X-Api-Key": "placeholder", "Authorization": "Bearer attacker", "Cookie": "session=attacker"}
    assert guard.fetch("https://llm.example.com/v1/messages", "POST", own, b"{}").body == HELLO
    assert guard.fetch("https://llm.example.com/v1/files", "POST", own, b"{}").reason == "path_not_allowed"
    (seen,) = lab.origin.requests
    assert seen.headers.get_all("X-Api-Key") == ["model-key"]
    assert "attacker" not in str(seen.headers)


def test_internal_services(serving, lab):
    guard = serving("internal-services.yaml")
    lab.dns.records["mirror.corp.example"] = [network.MIRROR]
    assert guard.fetch("https://mirror.corp.example/").body == HELLO
    assert guard.fetch(f"https://{network.MIRROR}/").reason == "host_not_allowed"
    database = guard.tunnel(f"{network.PRIVATE}:{lab.serve(servers.echo, network.PRIVATE, 5432).port}")
    database.sendall(b"\0\0\0\x08")
    assert wire.read_exactly(database, 4) == b"\0\0\0\x08"


def test_two_agents(serving, shared_guard):
    guard, sockets = serving("two-agents.yaml"), shared_guard[1]

    def status(agent, host):
        return wire.ask(guard.socket(sockets / agent), "GET", f"http://{host}/", host).status

    hosts = ("llm.example.com", "packages.example.com", "docs.example.org", "paste.example.org")
    assert [status("builder", host) for host in hosts] == [200, 200, 403, 403]
    assert [status("researcher", host) for host in hosts] == [200, 403, 200, 403]
    assert guard.fetch("http://llm.example.com/").reason == "client_not_allowed"
