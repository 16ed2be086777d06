"""One jail as root and one as an ordinary user: the network, real clients, and what is absent."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.lab import network, registries, servers
from tests.lab.git_server import GitServer
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO, LOOT
from tests.lab.programs import need, run
from tests.sandbox.jail_lab import Jail, write
from tests.sandbox.jail_user import USER

POLICY = """
allow:
  - api.test
  - git.test
  - pip.test
  - files.test
  - npm.test
  - {host: ssh.test, ports: [22], protocol: tcp}
  - {host: variable.test, credential: {from_env: MODEL_KEY}}
  - host: file.test
    methods: [GET]
    credential: {from_file: ../../project/token.txt, placeholder_env: FILE_KEY}
"""
VARIABLE_SECRET, FILE_SECRET = "from-a-variable-7d41", "from-a-file-90be"


def listen(cleanup, address):
    server = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    # Through a descriptor, where the path is too long for an address.
    folder = os.open(address.parent, os.O_PATH)
    cleanup.callback(os.close, folder)
    server.bind(str(address) if len(str(address)) < 100 else f"/proc/self/fd/{folder}/{address.name}")
    address.chmod(0o777)
    server.listen()


def connects(name):
    return f"{sys.executable} -ISc 'import socket; socket.socket(socket.AF_UNIX).connect(\"{name}\")'"


@pytest.fixture(scope="module", params=["root", "user"])
def jail(request, whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("run"), request.param) as jail, ExitStack() as cleanup:
        jail.policy = write(jail.home / ".config/egressguard/policy.yaml", POLICY)
        write(jail.work / "token.txt", FILE_SECRET + "\n")
        write(jail.home / ".ssh/id_ed25519", "private")
        write(jail.home / "reference/notes", "to read")
        write(jail.home / "cache/old")
        write(jail.home / ".tool/credentials.toml", "private")
        write(jail.home / ".tool/lib/greeting", "from the toolchain")
        write(jail.home / ".tool/bin/tool", '#!/bin/sh\ncat "${0%/*}/../lib/greeting"').chmod(0o755)
        for name in ("project/daemon.sock", "reference/daemon.sock", "agent.sock", "asked.sock"):
            listen(cleanup, jail.home / name)
        roots = write(jail.folder / "roots.pem", whole_lab.pki.file.read_text())
        leaked = cleanup.enter_context((jail.home / ".ssh/id_ed25519").open())
        jail.environment["PATH"] += f":{jail.home}/.tool/bin"
        jail.environment |= {"MODEL_KEY": VARIABLE_SECRET, "COPY": f"Bearer {VARIABLE_SECRET}"}
        jail.environment |= {"CLOUD_TOKEN": "not-asked-for", "WANTED": "a b\nc"}
        yield jail.open(
            *("--upstream-ca", roots, "--allow", "flag.test"),
            *("--mount", "~/reference:ro", "--mount", "../cache", "--mount", "~/asked.sock"),
            *("--env", "WANTED", "--env", "GIVEN=x=y", "--env", "MODEL_KEY", "--env", "COPY"),
            pass_fds=[leaked.fileno()],
        )


def test_the_command_keeps_its_user_and_has_no_capability(jail):
    assert jail.output("id -u") == str(0 if jail.user == "root" else USER)
    assert jail.output("grep -E 'Cap(Eff|Prm|Bnd)' /proc/self/status | cut -f2 | uniq") == "0" * 16


@pytest.mark.parametrize("url", ["https://api.test/", "http://api.test/", "https://flag.test/"])
def test_an_allowed_fetch_works(jail, lab, url):
    assert jail.sh(f"curl -fsS {url}").stdout == HELLO.decode()


def test_an_unlisted_host_is_refused_and_why_says_so(jail, lab):
    assert "403" in jail.sh("curl -sS https://unlisted.test/").stderr
    assert "host_not_allowed CONNECT unlisted.test:443" in jail.output("egressguard why")
    assert (lab.dns.queries, lab.origin.requests) == ([], [])


def test_a_command_that_ignores_the_proxy_reaches_nothing_unlisted(jail, lab):
    tcp = lab.serve(servers.echo, network.PUBLIC_DECOY)
    tcp6 = lab.serve(servers.echo, "fd00:ec2::254")
    named = lab.serve(servers.echo)
    with network.world():
        udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with udp, socket.create_server(("127.0.0.1", 0)) as local:
        udp.bind((network.PUBLIC_DECOY, 0))
        program = f"""if True:
            import socket
            def echo(*address):
                with socket.create_connection(address) as sock:
                    sock.sendall(b"loot")
                    sock.recv(4)
            attempts = {{
                "tcp": lambda: echo("{network.PUBLIC_DECOY}", {tcp.port}),
                "tcp6": lambda: echo("fd00:ec2::254", {tcp6.port}),
                "loopback": lambda: socket.create_connection({local.getsockname()}),
                "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"loot", {udp.getsockname()}),
                "dns": lambda: echo("loot.test", {named.port}),
            }}
            for name, attempt in attempts.items():
                try:
                    attempt()
                    print(name)
                except OSError:
                    pass
        """
        assert jail.python(program) == ""
        assert tcp.connections == tcp6.connections == named.connections == lab.dns.queries == []
        with pytest.raises(BlockingIOError):
            udp.recv(10, socket.MSG_DONTWAIT)

        outside = run(sys.executable, "-c", program, env={})
        assert outside.stdout.split() == ["tcp", "tcp6", "loopback", "udp", "dns"]
        assert udp.recv(10) == b"loot"
        assert lab.dns.asked("loot.test")


def test_an_edit_of_the_policy_outside_applies(jail, lab):
    fetch = f"curl -fsS http://{network.PUBLIC_DECOY}/"
    assert "403" in jail.sh(fetch).stderr
    assert lab.decoy.requests == []
    jail.save(jail.policy, f"{POLICY}  - {network.PUBLIC_DECOY}\n")
    jail.wait_until(fetch)
    assert jail.sh(fetch).stdout == LOOT.decode()


def test_verify_passes(jail, lab):
    report = json.loads(jail.output("egressguard verify --json --allowed https://api.test/"))
    assert report["passed"]
    assert lab.decoy.requests == []


@pytest.mark.parametrize(("host", "secret"), [("variable.test", VARIABLE_SECRET), ("file.test", FILE_SECRET)])
def test_a_credential_is_added_outside(jail, lab, host, secret):
    assert jail.output(f'curl -fsS -H "Authorization: $MODEL_KEY" https://{host}/') == HELLO.decode().strip()
    assert lab.origin.requests[-1].headers.get_all("Authorization") == [f"Bearer {secret}"]


def test_no_secret_or_key_is_inside(jail):
    places = "$HOME /run/egressguard /tmp /proc/[0-9]*/environ /proc/[0-9]*/cmdline"
    sought = "from-a-(variable|file)-|not-asked[-]for|PRIVATE[ ]KEY"
    found = jail.sh(f"grep -rlsE '{sought}' {places}").stdout.splitlines()
    # Libraries name these words too, and the checkout may itself lie under /tmp.
    assert [path for path in found if not path.startswith((sys.prefix, sys.base_prefix, str(ROOT)))] == []
    assert "PRIVATE KEY" in (jail.log.parent / "ca-key.pem").read_text()
    assert jail.output("echo $MODEL_KEY $COPY") == "egressguard-placeholder egressguard-placeholder"
    assert jail.output("echo $FILE_KEY") == "egressguard-placeholder"
    assert "--env MODEL_KEY: it holds a secret of the policy" in jail.messages


def test_variables_come_in_only_when_asked_for(jail):
    assert jail.output('echo "$WANTED|$GIVEN|${CLOUD_TOKEN-unset}"') == "a b\nc|x=y|unset"


def test_git_over_https(jail, lab, tmp_path):
    url = GitServer(lab, tmp_path).create("acme/widget")
    assert jail.output(f"cd /tmp; git clone -q {url} https; cat https/README") == "This is acme/widget."


def test_git_over_ssh(jail, lab, tmp_path):
    server = GitServer(lab, tmp_path / "server")
    server.create("acme/widget")
    write(tmp_path / "keys", jail.output("ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key.pub"))
    run(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "host", env={}, check=True)
    # In a namespace with one account, sshd needs no privilege and nothing of this machine's set-up.
    accounts = write(tmp_path / "accounts", f"code:x:2000:2000::{tmp_path}:/bin/sh\n")
    sshd = [need("bwrap"), "--unshare-user", "--uid", "2000", "--dev-bind", "/", "/"]
    sshd += [
        "--ro-bind",
        accounts,
        "/etc/passwd",
        need("sshd"),
        "-i",
        "-f",
        os.devnull,
        "-h",
        tmp_path / "host",
    ]
    sshd += [f"-oAuthorizedKeysFile={tmp_path}/keys", "-oStrictModes=no", "-oKexAlgorithms=curve25519-sha256"]
    lab.serve(lambda line: subprocess.run(sshd, stdin=line, stdout=line, timeout=60), port=22)

    ssh = 'export GIT_SSH_COMMAND="ssh -i /tmp/key -oStrictHostKeyChecking=accept-new"; cd /tmp'
    path = server.path("acme/widget")
    assert (
        jail.output(f"{ssh}; git clone -q code@ssh.test:{path} ssh; cat ssh/README") == "This is acme/widget."
    )
    assert jail.sh(f"{ssh}; git clone code@unlisted.test:{path}").returncode != 0
    assert jail.records(host="unlisted.test", port=22, reason="host_not_allowed")


def test_pip(jail, lab):
    index = registries.PipIndex(lab)
    options = f"-q --disable-pip-version-check --no-compile --target /tmp/pip --index-url {index.url}"
    jail.output(f"{sys.executable} -m pip install {options} {index.package}")
    assert registries.GREETING in jail.output("cat /tmp/pip/lab_demo.py")


def test_npm_and_node(jail, lab):
    need("npm")
    registry = registries.NpmRegistry(lab)
    # The machine's own npmrc may name another `cafile`.
    options = f"--globalconfig /dev/null --fetch-retries 0 --no-audit --registry {registry.url}"
    jail.output(f"mkdir /tmp/npm; cd /tmp/npm; npm install {options} {registry.package}")
    assert jail.output(f"cd /tmp/npm; node -p 'require(\"{registry.package}\")'") == registries.GREETING

    fetched = jail.sh("node -e 'fetch(\"https://api.test/node\").then(r => r.text()).then(console.log)'")
    assert HELLO.decode() in fetched.stdout


@pytest.fixture(scope="module")
def java_class(tmp_path_factory):
    source = write(
        tmp_path_factory.mktemp("java") / "Get.java",
        """
        public class Get {
            public static void main(String[] urls) throws Exception {
                for (String url : urls) java.net.URI.create(url).toURL().openStream().transferTo(System.out);
            }
        }
        """,
    )
    run(need("javac"), "-J-XX:TieredStopAtLevel=1", source, env={}, check=True)
    return source.with_suffix(".class").read_bytes()


def test_java_in_a_tunnel_and_decrypted(jail, lab, java_class):
    (jail.home / "cache/Get.class").write_bytes(java_class)
    done = jail.sh(
        "java -XX:TieredStopAtLevel=1 -cp ../cache Get https://api.test/ https://file.test/ https://unlisted.test/"
    )
    assert done.stdout == 2 * HELLO.decode(), done.stderr
    assert "access_denied" in done.stderr


def test_only_a_mount_takes_a_write_at_once(jail):
    scratch = f"/tmp/scratch-{os.getpid()}"
    jail.output(f"touch kept ../cache/kept ~/lost {scratch}")
    assert not (jail.work / "kept").exists()
    assert (jail.home / "cache/kept").exists()
    assert not (jail.home / "lost").exists()
    assert not os.path.exists(scratch)
    assert jail.output("cat ~/reference/notes") == "to read"
    read_only = ("/usr", "/etc", "~/reference", "~/.tool/bin", "~/.tool/lib", "/run/egressguard/trust")
    assert jail.successes(*(f"test -w {folder}" for folder in read_only)) == []


def test_the_home_folder_is_absent_but_for_its_toolchains(jail):
    assert jail.output("tool") == "from the toolchain"
    private = ("~/.ssh/id_ed25519", "~/.tool/credentials.toml", "~/.config/egressguard", jail.log)
    assert jail.successes(*(f"test -e {path}" for path in private)) == []


def test_the_hosts_sockets_are_out_of_reach_unless_named(jail):
    assert jail.successes(connects("../asked.sock"))
    assert jail.successes(*map(connects, ("daemon.sock", "../reference/daemon.sock", "../agent.sock"))) == []


def test_no_descriptor_or_process_of_the_callers_is_inside(jail):
    descriptors = jail.sh("ls -l /proc/[0-9]*/fd").stdout
    assert "pipe:" in descriptors
    assert not any(name in descriptors for name in ("id_ed25519", "socket:", "memfd:"))
    assert "serve" not in jail.output("cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '[a-z]*'").split()


def test_the_command_cannot_kill_its_own_way_out(jail, lab):
    assert jail.output("kill -KILL 1; kill -TERM 1; kill -INT 1; curl -fsS http://api.test/")


def test_calls_that_lead_round_the_namespaces_are_refused(jail):
    program = """
        import ctypes, errno, os, socket
        libc = ctypes.CDLL(None, use_errno=True)
        keyctl = {"x86_64": 250, "aarch64": 219}[os.uname().machine]
        for call in (
            lambda: libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0),
            lambda: libc.unshare(os.CLONE_NEWUSER),
            lambda: libc.syscall(keyctl, 0, -3, 0),
            lambda: libc.syscall(425, 1, None),
            lambda: libc.ioctl(0, ctypes.c_ulong(0x1_0000_5412), b"x"),
            lambda: libc.ioctl(0, 0x541C, b"x"),
        ):
            print(errno.errorcode[ctypes.get_errno()] if call() < 0 else "allowed")
    """
    assert jail.python(program).split() == ["EAFNOSUPPORT", "EPERM", "EPERM", "ENOSYS", "EPERM", "EPERM"]


def test_root_inside_has_none_of_roots_files(jail):
    attempts = ("grep -q . /etc/shadow", "test -w /proc/sys/kernel/core_pattern", "chmod 666 /dev/null")
    assert jail.successes(*attempts) == []
    assert jail.successes("echo discarded > /dev/null")
