"""Real clients in the jail, as an ordinary user and with no proxy variable, against real servers."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from tests.clients.programs import JAVA_SOURCE
from tests.lab import network, wire
from tests.lab.git_server import GitServer
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO
from tests.lab.programs import need, run
from tests.sandbox import jail_user
from tests.sandbox.jail_lab import NO_PROXY_VARIABLES, Jail, write

pytestmark = pytest.mark.timeout(300)

INSTALLED = ROOT / ".cache" / "clients"
GRPC_PORT = 50051
POLICY = f"""
allow:
  - allowed.test
  - git.test
  - {{host: allowed.test, ports: [22, 5432, 6379], protocol: tcp}}
  - allowed.test:{GRPC_PORT}
  - {{host: decrypted.test, ports: [443, {GRPC_PORT}], methods: [GET, POST], paths: [/page, /lab.Echo/Say]}}
"""
GO = """
package main

import ("io"; "log"; "net/http"; "os")

func main() {
    reply, err := http.Get(os.Args[1])
    if err != nil { log.Fatal(err) }
    io.Copy(os.Stdout, reply.Body)
}
"""
AIOHTTP = """
import asyncio, sys, aiohttp

async def main():
    async with aiohttp.ClientSession() as session, session.get(sys.argv[1]) as reply:
        print(await reply.text())

asyncio.run(main())
"""
GRPC = f"""
import sys, grpc

with grpc.secure_channel(sys.argv[1] + ":{GRPC_PORT}", grpc.ssl_channel_credentials()) as channel:
    print(channel.unary_unary(sys.argv[2])(b"by grpc", timeout=60).decode())
"""
CHROMIUM = (
    "chromium --headless --no-sandbox --disable-gpu --disable-background-networking"
    " --disable-component-update --user-data-dir=$(mktemp -d) --dump-dom"
)


def installed(name):
    if not (INSTALLED / name).exists():
        pytest.skip(f"{name} is missing: run .ci/install-clients")
    return INSTALLED / name


@pytest.fixture(scope="module")
def jail(whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("captured"), "user") as jail:
        write(jail.home / ".config/egressguard/policy.yaml", POLICY)
        for name, text in {
            "get.go": GO,
            "Fetch.java": JAVA_SOURCE,
            "get.py": AIOHTTP,
            "say.py": GRPC,
        }.items():
            write(jail.work / name, text)
        roots = write(jail.folder / "roots.pem", whole_lab.pki.file.read_text())
        jail.prelude = NO_PROXY_VARIABLES
        yield jail.open("--upstream-ca", roots, *[f"--mount={INSTALLED}:ro"] * INSTALLED.exists())


@pytest.fixture
def check(jail, lab):
    """`script` has HOST in it. At a refused host it must fail by itself, before the shell's time limit."""

    def check(script, expected, port, allowed="allowed.test", refusal=None):
        assert expected in jail.output(script.replace("HOST", allowed))
        assert jail.records(host=allowed, port=port, decision="allow")

        refused = f"refused-{os.urandom(4).hex()}.test"
        done = jail.sh(script.replace("HOST", refused))
        assert refusal in done.stdout + done.stderr if refusal else done.returncode != 0
        assert expected not in done.stdout
        assert jail.records(host=refused, port=port, reason="host_not_allowed")
        assert not lab.dns.asked(refused)

    return check


@contextmanager
def serving(port, *command, **options):
    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex((network.PUBLIC, port)) == 0

    with network.world():
        process = subprocess.Popen(list(map(str, command)), **options)
    try:
        wire.wait_for(listens, 60, "the server to listen")
        yield
    finally:
        process.terminate()
        process.wait(60)


def test_no_proxy_setting_is_left(jail):
    assert ":3128" not in jail.output("env")


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("curl", "curl -fsS https://HOST/"),
        ("node", "node -e 'fetch(\"https://HOST/\").then(r => r.text()).then(console.log)'"),
        ("python", f"{sys.executable} get.py https://HOST/"),
        ("javac", "java -XX:TieredStopAtLevel=1 Fetch.java https://HOST/"),
        ("go", "test -e get || CGO_ENABLED=0 go build get.go; ./get https://HOST/"),
    ],
    ids=["curl", "node", "aiohttp", "java", "go"],
)
def test_a_fetch(check, program, script):
    need(program)
    check(script, HELLO.decode().strip(), 443)


def test_maven(check, jail, lab):
    """Fetching a project's parent needs no plugin."""
    project = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    parent = "<groupId>lab</groupId><artifactId>parent</artifactId><version>1</version>"
    lab.origin.routes["/maven/"] = lambda handler: handler.reply(status=404)
    lab.origin.routes["/maven/lab/parent/1/parent-1.pom"] = lambda handler: handler.reply(
        project.format(parent).encode(), status=200 if handler.path.endswith(".pom") else 404
    )
    repository = "<repository><id>central</id><url>https://HOST/maven</url></repository>"
    repository = f"<repositories>{repository}</repositories>"
    pom = project.format(f"<parent>{parent}</parent><artifactId>child</artifactId>{repository}")
    maven = installed("maven/bin/mvn")
    assert "Maven 3.9" in jail.output(f"{maven} --version")
    script = f"cd $(mktemp -d); echo '{pom}' > pom.xml; {maven} -B -Dmaven.repo.local=local validate"
    check(script, "BUILD SUCCESS", 443)


def test_git(check, lab, tmp_path):
    url = GitServer(lab, tmp_path).create("acme/widget").replace("git.test", "HOST")
    check(f"cd $(mktemp -d); git clone -q {url} .; cat README", "This is acme/widget.", 443, "git.test")


def test_plain_ssh(check, jail, lab, tmp_path):
    write(tmp_path / "keys", jail.output("ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key.pub"))
    run(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "host", env={}, check=True)
    # In a namespace with one account, sshd needs no privilege and nothing of this machine's set-up.
    accounts = write(tmp_path / "accounts", f"code:x:2000:2000::{tmp_path}:/bin/sh\n")
    sshd = [need("bwrap"), "--unshare-user", "--uid", "2000", "--dev-bind", "/", "/"]
    sshd += ["--ro-bind", accounts, "/etc/passwd", need("sshd"), "-if", os.devnull, "-h", tmp_path / "host"]
    sshd += [f"-oAuthorizedKeysFile={tmp_path}/keys", "-oStrictModes=no"]
    lab.serve(lambda line: subprocess.run(sshd, stdin=line, stdout=line, timeout=60), port=22)
    check("ssh -i /tmp/key -oStrictHostKeyChecking=accept-new code@HOST 'echo by $USER'", "by code", 22)


def test_psql(check, tmp_path):
    programs = installed("servers/bin/postgres").parent
    Jail(tmp_path, "user").give_to_user(tmp_path)
    user, data = [sys.executable, jail_user.__file__, tmp_path, ROOT, "--"], tmp_path / "data"
    # PostgreSQL refuses root, and wants its user to have a name.
    accounts = write(tmp_path / "accounts", f"lab:x:{jail_user.USER}:{jail_user.USER}::/:/bin/sh\n")
    user = ["unshare", "-m", "sh", "-c", f'mount --bind {accounts} /etc/passwd; exec "$@"', "-", *user]
    options = {"env": {"PATH": os.environ["PATH"]}, "cwd": tmp_path}
    made = run(*user, programs / "initdb", "--no-sync", "--auth=trust", data, **options)
    assert made.returncode == 0, made.stderr
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    with serving(5432, *user, programs / "postgres", "-D", data, "-h", network.PUBLIC, "-k", "", **options):
        psql = f"{programs}/psql -h HOST -U lab -Atc 'select 6000 * 7' postgres"
        wire.wait_for(
            lambda: run(programs / "pg_isready", "-h", network.PUBLIC, "-Ulab", env={}).returncode == 0
        )
        check(psql, "42000", 5432)


def test_redis_cli(check, tmp_path):
    programs = installed("servers/bin/redis-server").parent
    options = ("--bind", network.PUBLIC, "--protected-mode", "no", "--save", "")
    with serving(6379, programs / "redis-server", *options, cwd=tmp_path):
        check(f"{programs}/redis-cli -e -h HOST ping", "PONG", 6379)


@pytest.fixture
def grpc_server(lab):
    identity = lab.pki.ca.issue_cert("allowed.test", "decrypted.test")
    pair = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes())
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("lab.Echo", {"Say": echo})])
    with network.world():
        server.add_secure_port(f"{network.PUBLIC}:{GRPC_PORT}", grpc.ssl_server_credentials([pair]))
    server.start()
    yield
    server.stop(0).wait()


def test_grpcio(check, grpc_server):
    check(f"{sys.executable} say.py HOST /lab.Echo/Say", "by grpc", GRPC_PORT)


def test_grpcio_on_a_decrypted_host(jail, grpc_server):
    assert jail.output(f"{sys.executable} say.py decrypted.test /lab.Echo/Say") == "by grpc"
    assert jail.records(host="decrypted.test", path="/lab.Echo/Say", decision="allow")
    assert "PERMISSION_DENIED" in jail.sh(f"{sys.executable} say.py decrypted.test /lab.Echo/Other").stderr


def test_chromium(check):
    need("chromium")
    check(f"{CHROMIUM} https://HOST/page", HELLO.decode().strip(), 443, refusal="ERR_")


def test_chromium_on_a_decrypted_host(jail, lab):
    need("chromium")
    assert HELLO.decode().strip() in jail.output(f"{CHROMIUM} https://decrypted.test/page")
    assert jail.records(host="decrypted.test", path="/page", decision="allow")


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("curl", "curl -fsS URL"),
        ("curl", "curl -fsS --cacert /tmp/other.pem --capath /etc/ssl/certs URL"),
        ("wget", "wget -qO- URL"),
        ("javac", "java -XX:TieredStopAtLevel=1 Fetch.java URL"),
        ("javac", "java -XX:TieredStopAtLevel=1 -Djavax.net.ssl.trustStorePassword=changeit Fetch.java URL"),
    ],
    ids=["bundle", "hashed", "gnutls", "java", "java-password"],
)
def test_the_ca_is_in_the_systems_stores(jail, lab, program, script):
    need(program)
    jail.output("sed /END/q /run/egressguard/trust/bundle.pem >/tmp/other.pem")
    script = script.replace("URL", "https://decrypted.test/page")
    assert jail.output(f"env -i PATH=$PATH {script}") == HELLO.decode().strip()


def test_the_folders_that_got_the_ca_stay_read_only(jail):
    paths = ("/etc/new", "/etc/ssl/certs/new", "/etc/ssl/certs/ca-certificates.crt", "/usr/new")
    assert jail.successes(*(f"touch {path}" for path in paths), "grep -q . /etc/shadow") == []


def test_the_ca_costs_no_mount_for_each_file_of_etc(jail):
    assert int(jail.output("grep -c ' /etc/' /proc/self/mountinfo")) < int(jail.output("ls /etc | wc -l")) / 2


def test_firefox_on_a_decrypted_host(jail, lab):
    jail.output(f"{need('firefox-esr')} --headless --screenshot /tmp/page.png https://decrypted.test/page")
    assert [seen for seen in lab.origin.requests if seen.target == "/page"]


def test_micromamba_on_a_decrypted_host(jail, lab):
    """The path is refused, which only a client that has accepted the certificate can learn."""
    channel = "--override-channels -c https://decrypted.test/channel"
    jail.sh(f"env -i HOME=$HOME {need('micromamba')} search {channel} anything")
    assert any(record["path"].startswith("/channel/") for record in jail.records(reason="path_not_allowed"))
