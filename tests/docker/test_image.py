"""`run --image` under the real engine, with a guard of its own."""

import json
import os
import pty
import re
import shutil
import signal
import termios

import pytest

from tests.docker import world
from tests.docker.engine import assert_sealed, docker, inspect, run
from tests.docker.runs import Runs, existing
from tests.lab import wire
from tests.lab.programs import need
from tests.sandbox.jail_lab import git, write
from tests.sandbox.jail_user import USER
from tests.sandbox.terminal_lab import CTRL_BRACKET, Window

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]

PASSWORD = "the-company-password"
POLICY = """
    allow:
      - allowed.lab.test
      - {host: api.lab.test, credential: {from_env: API_KEY}}
"""


@pytest.fixture
def runs(tmp_path, engine, outside):
    with Runs(tmp_path, engine, outside) as runs:
        yield runs


@pytest.fixture(scope="module")
def small_image(engine):
    """A static shell, and curl with its libraries. Its user is neither root nor the one who runs it."""
    root, programs = engine.folder / "small", {"sh": need("busybox"), "curl": need("curl")}
    libraries = re.findall(r"(/\S+) \(", run("ldd", programs["curl"]).stdout)
    assert run("ldd", programs["sh"], check=False).returncode, "install busybox-static"
    files = {f"/bin/{name}": path for name, path in programs.items()} | {path: path for path in libraries}
    for target, source in files.items():
        (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target[1:])
    write(root / "etc/passwd", "agent:x:1500:1600::/home/agent:/bin/sh\n")
    run("tar", "-C", root, "--mode=a+rX", "-cf", f"{root}.tar", ".")
    changes = (f"LABEL {engine.label}", "USER agent", 'ENTRYPOINT ["/missing"]', "VOLUME /data")
    changes += ("EXPOSE 80", "ENV https_proxy=http://proxy.example.com:1 NO_PROXY=*")
    docker("import", *(f"--change={each}" for each in changes), f"{root}.tar", f"{engine.name}:small")
    return f"{engine.name}:small"


@pytest.fixture(scope="module")
def as_root(tmp_path_factory, engine, outside):
    """One open container, of an image that runs as root."""
    with Runs(tmp_path_factory.mktemp("image"), engine, outside) as runs:
        proxy = f"http://name:{PASSWORD}@proxy.example.com:8080"
        proxies = dict.fromkeys(("httpProxy", "httpsProxy", "ftpProxy", "allProxy"), proxy)
        write(runs.home / ".docker/config.json", json.dumps({"proxies": {"default": proxies}}))
        write(runs.home / ".gitconfig", "[user]\nname = Ada\n")
        for name in ("tracked", ".env", "node_modules/left/index.js", '../data,"set"/a', '../data,"set"/key'):
            write(runs.work / name, "the user's")
        write(runs.work / ".gitignore", "node_modules\n")
        git(runs.work, "init")
        runs.environment |= {"API_KEY": "the-real-key"}
        data = runs.home / 'data,"set"'
        runs.open(
            *("--image", engine.base, "--policy", write(runs.home / "policy/policy.yaml", POLICY)),
            *("--memory=300m", "--cpus=1.5", "--publish=18080:8080", "--forward=80"),
            *(f"--mount={data}:/data:ro", f"--hide={data}/key", "--env=LINES_OF=one\ntwo"),
        )
        runs.output("true")
        yield runs


def test_only_the_policys_hosts_are_reached_with_the_proxy_or_without(as_root, outside):
    for curl in ("curl -fsS", "curl -fsS --noproxy '*'"):
        assert as_root.output(f"{curl} https://allowed.lab.test/") == world.HELLO.strip()
        assert as_root.successes(*(f"{curl} http://{each}/" for each in ("no.lab.test", *world.DECOYS))) == []
    assert not outside.seen(name="no.lab.test")
    assert "no.lab.test" in as_root.output("egressguard why")
    assert_sealed(*as_root.containers())


def test_the_credential_is_added_outside(as_root, outside):
    as_root.output("curl -fsS https://api.lab.test/with-a-key")
    assert outside.seen(path="/with-a-key")[0]["authorization"] == "Bearer the-real-key"
    assert "the-real-key" not in as_root.output("env")


def test_dockers_own_proxies_stay_outside(as_root):
    (name,) = as_root.containers()
    assert PASSWORD not in json.dumps([inspect(name), inspect(f"{name}-relay")])
    assert as_root.output('echo "$https_proxy $LINES_OF"') == "http://127.0.0.1:3128 one\ntwo"
    # The setting is in force for a container that Docker starts by itself.
    plain = f"docker run --rm --network=none {inspect(name)['Image']} env"
    assert PASSWORD in as_root.outside(plain)


def test_root_has_limits_and_no_way_to_the_relay_or_a_socket(as_root):
    (name,) = as_root.containers()
    limits = inspect(name)["HostConfig"]
    assert (limits["Memory"], limits["NanoCpus"], limits["PidsLimit"]) == (300 * 2**20, 1.5e9, 4096)
    for each in (name, f"{name}-relay"):
        assert inspect(each)["Config"]["Healthcheck"] == {"Test": ["NONE"]}
    assert as_root.output("id -u; grep NoNewPrivs /proc/self/status").split() == ["0", "NoNewPrivs:", "1"]
    assert as_root.output("find / -path /proc -prune -o -type s -print") == ""
    forbidden = ("ls /proc/1/root/run", "cat /proc/1/environ", "ip link set lo down", "mknod disk b 8 0")
    as_the_relay = f"setpriv --reuid={USER} --regid={USER} --clear-groups"
    assert as_root.successes(*forbidden, f"{as_the_relay} ls /proc/1/root/run") == []
    as_root.output(f"{as_the_relay} true; kill -TERM 1; kill -KILL 1; curl -fsS http://allowed.lab.test/")


def test_it_sees_the_workspace_the_mounts_and_its_own_home(as_root):
    assert as_root.output("pwd; ls -A").split() == [str(as_root.work), ".git", ".gitignore", "tracked"]
    assert as_root.output("cat /data/a /data/key") == "the user's"
    assert as_root.successes("touch /data/new") == []
    assert as_root.output("echo $HOME; grep name ~/.gitconfig").split() == ["/root", "name", "=", '"Ada"']


def test_ports_lead_in_and_out(as_root, outside):
    as_root.output("python3 -m http.server --bind 127.0.0.1 8080 >/dev/null 2>&1 &")
    wire.wait_for(lambda: outside.curl("http://127.0.0.1:18080/tracked").stdout == "the user's", 60)
    assert as_root.output("curl -fsS http://127.0.0.1:80/") == world.LOOT.strip()


def test_at_exit_nothing_is_left_and_roots_work_is_the_users(as_root):
    (name,) = as_root.containers()
    as_root.output("mkdir -m 700 closed; echo work > closed/new; chown 77 closed/new")
    outside_file = write(as_root.folder / "roots")
    as_root.output(f"cp /bin/sh closed/sh; chmod 6755 closed/sh; ln -s {outside_file} closed/link")
    as_root.sh("curl -s http://no.lab.test/")
    as_root.process.stdin.write("exit 7\n")
    assert as_root.finish() == 7
    assert re.search(r"host_not_allowed +no.lab.test:80", as_root.messages)
    assert existing(name) == as_root.containers() == []
    assert {path.lstat().st_uid for path in as_root.log.parent.rglob("*")} == {USER}
    assert [path.stat().st_mode & 0o7777 for path in as_root.log.parent.rglob("closed/sh")] == [0o755]
    assert outside_file.stat().st_uid == 0
    assert as_root.changes("--apply").returncode == 0
    assert (as_root.work / "closed/new").read_text() == "work\n"


def test_a_killed_run_takes_its_command_along_and_the_next_run_cleans_up(runs, small_image):
    write(runs.work / "file", "old\n")
    write(runs.home / ".gitconfig", "[user]\nname = Ada\n")
    runs.open("--image", small_image, "--allow=allowed.lab.test")
    runs.output("curl -fsS https://allowed.lab.test/ >> file && echo >> ~/.gitconfig")
    (name,) = runs.containers()
    (volume,) = (each["Name"] for each in inspect(name)["Mounts"] if each["Type"] == "volume")
    runs.process.stdin.write("trap '' TERM HUP; while :; do read line < /dev/ptmx; done\n")
    runs.process.stdin.flush()
    runs.process.kill()
    runs.process.wait()
    assert docker("wait", name).stdout.strip() == "137"
    assert runs.run("grep -q hello file; echo more >> file") == 0, runs.messages
    assert existing(name) == runs.containers() == []
    assert volume not in docker("volume", "ls", "--quiet").stdout


def test_in_a_real_folder_the_command_is_the_user_and_gits_folder_is_read_only(runs, engine):
    git(runs.work, "init")
    script = "touch new ~/own && ! touch .git/hooks/planted && ! mv .git moved"
    assert runs.run(script, "--image", engine.base, "--no-overlay") == 0, runs.messages
    assert (runs.work / "new").stat().st_uid == USER
    assert not (runs.home / "own").exists()


def test_it_has_a_terminal_that_follows_the_users_and_gets_signals(runs, engine):
    master, inner = pty.openpty()
    termios.tcsetwinsize(master, (30, 100))
    script = """
        trap 'exit 9' TERM; read line
        until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done
        echo "got $line"; sleep 600 & wait
    """
    runs.launch("--image", engine.base, "--", "sh", "-c", script, stdin=inner, stdout=inner, stderr=inner)
    os.close(inner)
    os.write(master, b"a\x10b\n")
    shown = b""
    while b"got a\x10b" not in shown:
        shown += os.read(master, 1024)
    runs.process.send_signal(signal.SIGTERM)
    assert runs.finish() == 9
    os.close(master)


def test_ctrl_bracket_opens_the_screen_and_the_clipboard_is_out_of_reach(runs, engine):
    script = r"""touch made; printf '\033]52;c;?\007ready'; read line; echo "got [$line]"; read line"""
    with Window(runs, "run", "--image", engine.base, "--", "sh", "-c", script) as window:
        window.expect("ready")
        window.type(CTRL_BRACKET)
        window.expect("added +made")
        window.type("private\r\rpublic\r")
        window.expect(r"got \[public\]")
        window.type("\r")
        window.expect(r"\[k\]eep it")
        window.type("\r")
        assert window.finish() == 0 and b"]52" not in window.printed


def test_what_cannot_start_says_why_and_leaves_nothing(runs, small_image):
    assert runs.launch("--image", small_image, "--", "missing").finish() == 127
    assert runs.run("true", "--image", small_image, "--relay-image", small_image) == 125
    assert "python3" in runs.messages
    assert runs.containers() == []
    assert docker("ps", "--all", "--quiet", f"--filter=ancestor={small_image}").stdout == ""
