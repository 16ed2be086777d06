"""Real git against a real git host."""

import subprocess
from base64 import b64encode
from hashlib import sha256

import pytest

from tests.clients.programs import Clients
from tests.lab import network
from tests.lab.git_server import AUTHOR, GitServer
from tests.lab.guard import CARRIERS
from tests.lab.programs import need

SECRET = "the-real-token-5f1c"
LOGIN = ("x-access-token", SECRET)
POLICY = f"""
allow:
  - host: git.test
    methods: [GET]
    paths: ["/*/*/info/refs"]
    credential: &login {{username: x-access-token, from_env: GIT_TOKEN}}
  - host: git.test
    methods: [POST]
    paths: ["/*/*/git-upload-pack"]
    credential: *login
  - {{host: ssh.test, ports: [22], protocol: tcp}}
  - no-credential.test
clients:
  builder:
    token_sha256: {sha256(b"p@ss/word").hexdigest()}
    allow: [builder.test]
  default: {{}}
"""


@pytest.fixture(scope="module", params=CARRIERS)
def guard(start_module_guard, request):
    return start_module_guard(POLICY, request.param, env={"GIT_TOKEN": SECRET})


@pytest.fixture
def server(lab, tmp_path):
    return GitServer(lab, tmp_path / "server", LOGIN)


@pytest.mark.parametrize("own_login", ["", "attacker:own-token@"])
def test_clone_and_fetch_use_a_credential_that_git_never_sees(guard, clients_of, lab, server, own_login):
    url = server.create("acme/widget").replace("//", f"//{own_login}")
    clients = clients_of(guard)
    trace = {"GIT_TRACE_CURL": 1, "GIT_TRACE_REDACT": 0}
    cloned = clients.run("git", "clone", url, **trace)
    assert cloned.returncode == 0, cloned.stderr
    newest = server.commit("acme/widget", "NEWS", "more\n")
    fetched = clients.run("git", "-C", "widget", "fetch", **trace)
    assert clients.run("git", "-C", "widget", "rev-parse", "origin/main").stdout.strip() == newest

    encoded = b64encode(":".join(LOGIN).encode()).decode()
    assert {seen.headers["Authorization"] for seen in lab.origin.requests} == {f"Basic {encoded}"}
    files = [*clients.folder.rglob("*"), *guard.bundle.parent.iterdir(), guard.log_file]
    visible = [
        cloned.stderr,
        fetched.stderr,
        str(clients.environment),
        guard.output,
        guard.admin("/metrics")[1],
    ]
    visible += [file.read_text("latin-1") for file in files if file.is_file()]
    assert "Recv header" in cloned.stderr
    assert not [text for text in visible if SECRET in text or encoded in text]


def test_the_credential_goes_to_no_other_host(guard, clients_of, lab, server):
    url = server.create("acme/widget").replace("git.test", "no-credential.test")
    assert clients_of(guard).run("git", "clone", url, GIT_TERMINAL_PROMPT=0).returncode != 0
    assert {seen.headers["Authorization"] for seen in lab.origin.requests} == {None}


def test_a_push_is_refused_with_the_reason_on_the_screen(guard, clients_of, server):
    clients = clients_of(guard)
    clients.run("git", "clone", server.create("acme/widget"))
    before = server.refs("acme/widget")
    assert (
        clients.run("git", "-C", "widget", "commit", "--allow-empty", "-m", "loot", **AUTHOR).returncode == 0
    )
    pushed = clients.run("git", "-C", "widget", "push")
    assert pushed.returncode != 0
    assert server.refs("acme/widget") == before
    assert f"remote: {guard.records(decision='deny')[-1]['reason']}: " in pushed.stderr


def test_git_sends_its_proxy_token_unasked(guard, clients_of):
    """With a `default` client there is no 407, so a git that waits for one would stay anonymous."""
    clients = clients_of(guard, f"http://builder:p@ss/word@127.0.0.1:{guard.port}")
    done = clients.git("builder.test")
    assert done.returncode == 0, done.stderr
    assert {record["client"] for record in guard.records(host="builder.test")} == {"builder"}


@pytest.fixture
def ssh_host(lab, tmp_path):
    """Real sshd on port 22 of the origin. Gives the options with which ssh logs in there."""
    keys = Clients(lab, tmp_path, {})
    for name in ("host", "user"):
        keys.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\nStrictModes no\n"
        "KexAlgorithms curve25519-sha256\n"
    )
    # An account of its own, so that neither the caller's shell nor root's rights are needed.
    (tmp_path / "passwd").write_text(f"git:x:1000:1000::{tmp_path}:/bin/sh\n")
    sshd = [need("bwrap"), "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000", "--gid", "1000"]
    sshd += ["--ro-bind", tmp_path / "passwd", "/etc/passwd", need("sshd"), "-ief", tmp_path / "sshd_config"]

    def serve(connection):
        subprocess.run(sshd, stdin=connection, stdout=connection, env=keys.environment, timeout=60)

    lab.serve(serve, network.PUBLIC, 22)
    return (
        f"-F none -i {tmp_path}/user -o BatchMode=yes -o StrictHostKeyChecking=accept-new "
        f"-o UserKnownHostsFile={tmp_path}/known_hosts"
    )


def test_git_over_ssh_goes_through_the_relay(guard, clients_of, server, ssh_host):
    server.create("acme/widget")
    clients, path = clients_of(guard), server.path("acme/widget")
    clients.environment["GIT_SSH_COMMAND"] += f" {ssh_host}"

    refused = clients.run("git", "clone", f"git@unlisted.test:{path}")
    assert "host_not_allowed: unlisted.test:22 is not in the egress policy" in refused.stderr
    cloned = clients.run("git", "clone", f"git@ssh.test:{path}")
    assert cloned.returncode == 0, cloned.stderr
    assert (clients.folder / "widget/README").exists()
    assert guard.records(host="ssh.test", port=22, decision="allow")
