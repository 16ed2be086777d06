"""What the jail gets in place of the host's own settings: /etc, trust, mirrors and toolchains."""

import fcntl
import os
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme

from egressguard.jail.mirrors import mirror_files, without_secrets
from egressguard.jail.subject_hash import subject_hash
from tests.lab import registries
from tests.lab.lab import HELLO
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, write

SECRET = "hunter2-91c7"
FILES = {
    ".npmrc": f"""
        registry=https://npm.test/
        @acme:registry=https://u:{SECRET}@acme.test/
        //npm.test/:_authToken={SECRET}
    """,
    ".config/pip/pip.conf": f"[global]\nindex_url = https://u:{SECRET}@pip.test/simple/\nproxy = {SECRET}",
    ".config/uv/uv.toml": f'[[index]]\nurl = "https://{SECRET}@uv.test/"\n[pip]\nx = "{SECRET}"',
    ".cargo/config.toml": f"""
        [source.crates-io]
        replace-with = "ours"
        [registries.ours]
        index = "sparse+https://cargo.test/"
        token = "{SECRET}"
    """,
    ".config/go/env": f"GOPROXY=https://u:{SECRET}@go.test,direct\nGOAUTH={SECRET}",
    ".condarc": f"channels: [https://conda.test/t/{SECRET}/main]\nproxy_servers: {{http: {SECRET}}}",
    ".m2/settings.xml": f"""
        <settings xmlns="urn:x">
          <servers><server><password>{SECRET}</password></server></servers>
          <mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.test/</url></mirror></mirrors>
        </settings>
    """,
    ".config/mise/config.toml": f'[tools]\nnode = "22"\n[env]\nKEY = "{SECRET}"',
}


@pytest.mark.parametrize(
    ("written", "carried"),
    [
        ("https://u:p@a.test/x", "https://a.test/x"),
        ("https://u:p/w,d@x@a.test/x", "https://a.test/x"),
        ("https://u:base64/@a.test/x", "https://a.test/x"),
        ("https://a.test/@scope/x?token=1", "https://a.test/@scope/x"),
        ("https://a.test,https://u:p@b.test|direct", "https://a.test,https://b.test|direct"),
        ("ours=https://t@a.test/ https://u:p@b.test/", "ours=https://a.test/ https://b.test/"),
    ],
)
def test_a_url_loses_its_secrets(written, carried):
    assert without_secrets(written) == carried


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_each_tool_keeps_its_mirror_and_loses_its_secrets(tmp_path, encoding, newline):
    for name, text in FILES.items():
        path = write(tmp_path / name, text)
        path.write_text(path.read_text(), encoding, newline=newline)
    files = {
        name: data.decode() for name, data in mirror_files(tmp_path, lambda _: False, pytest.fail).items()
    }
    assert files.keys() == FILES.keys()
    whole = "".join(files.values())
    assert SECRET not in whole
    assert all(
        f"https://{tool}.test" in whole for tool in ("npm", "acme", "pip", "uv", "go", "conda", "maven")
    )
    assert tomllib.loads(files[".cargo/config.toml"]) == {
        "source": {"crates-io": {"replace-with": "ours"}},
        "registries": {"ours": {"index": "sparse+https://cargo.test/"}},
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".npmrc", "registry=https://${KEY}.a.test/"),
        (".condarc", "channels: ['t/${KEY}/main']"),
        (".m2/settings.xml", "<s><mirrors><mirror><id>${env.KEY}</id></mirror></mirrors></s>"),
    ],
)
def test_a_file_cannot_name_a_secret_variable_to_have_it_copied(tmp_path, monkeypatch, name, text):
    """An earlier jail could have written it, under `--mount ~/.m2` or the like."""
    monkeypatch.setenv("KEY", SECRET)
    write(tmp_path / name, text)
    said = []
    assert SECRET.encode() not in mirror_files(tmp_path, lambda _: False, said.append)[name]
    assert len(said) == 1 and said[0].endswith("--env KEY")


def test_each_root_gets_the_name_under_which_openssl_looks_for_it():
    hashed = sorted(Path("/etc/ssl/certs").glob("????????.[0-9]"))
    if not hashed:
        pytest.skip("the system has no folder of hashed roots")
    assert [subject_hash(path.read_bytes()) for path in hashed] == [path.stem for path in hashed]


def test_a_broken_or_planted_file_is_left_out(tmp_path):
    broken, said = write(tmp_path / ".cargo/config.toml", f"token = {SECRET}"), []
    planted = write(tmp_path / ".npmrc", "registry=https://npm.test/")
    assert mirror_files(tmp_path, planted.__eq__, said.append) == {}
    assert said == [f"{broken} cannot be read, so its settings are missing in the jail."]


@contextmanager
def laid_over(source, target):
    """In the lab's own mount namespace."""
    subprocess.run(["mount", "--bind", source, target], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", target], check=True)


@pytest.fixture(scope="module")
def jail(whole_lab, tmp_path_factory):
    need("ssh")
    included = write(
        tmp_path_factory.mktemp("ssh") / "site.conf", "Host site\n  HostName from-the-site.test\n"
    )
    included.parent.chmod(0o755)
    with Jail(tmp_path_factory.mktemp("settings"), "user") as jail:
        for name, text in FILES.items():
            write(jail.home / name, text)
        jail.policy = write(jail.home / ".config/egressguard/policy.yaml", "allow: [pip.test, files.test]")
        jail.environment["UV_INDEX_URL"] = f"https://u:{SECRET}@uv.test/"
        with laid_over(included.parent, "/etc/ssh/ssh_config.d"):
            jail.open("--upstream-ca", write(jail.folder / "roots.pem", whole_lab.pki.file.read_text()))
            jail.output("true")
        yield jail


def test_ssh_finds_the_user_and_accepts_roots_included_files(jail):
    assert "hostname from-the-site.test" in jail.output("ssh -G site")
    assert jail.output("getent passwd $(id -u) | cut -d: -f6; id -gn >/dev/null") == str(jail.home)


def test_pip_asks_its_mirror_without_the_password(jail, lab):
    index = registries.PipIndex(lab)
    jail.output(f"{sys.executable} -m pip download -q --disable-pip-version-check -d /tmp {index.package}")
    assert jail.records(host="pip.test", decision="allow")
    assert jail.output("echo $UV_INDEX_URL") == "https://uv.test/"
    assert jail.sh(f"grep -rl {SECRET} ~").stdout == ""


def test_another_run_does_not_change_this_ones_trust_and_a_later_ca_arrives(jail, lab):
    before = jail.output("cksum /run/egressguard/trust/*")
    other = write(jail.folder / "other.pem", trustme.CA().cert_pem.bytes().decode())
    with Jail(jail.folder, "user").launch("--upstream-ca", other, "--", "true") as second:
        assert second.finish() == 0, second.messages
    assert jail.output("cksum /run/egressguard/trust/*") == before
    assert len(list(jail.log.parent.glob("jail-*"))) == 1

    jail.save(jail.policy, "allow: [{host: later.test, methods: [GET]}]")
    jail.wait_until("curl -fsS https://later.test/")
    assert jail.sh("curl -fsS https://later.test/").stdout == HELLO.decode()


def test_a_killed_runs_trust_folder_is_removed_and_no_folder_of_the_users(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        own = [write(jail.log.parent / name / "file") for name in ("jail-settings", "jail-trust-notes")]
        jail.open().output("true")
        jail.process.kill()
        jail.process.wait()
        (abandoned,) = jail.log.parent.glob("jail-*/bundle.pem")
        # The run's children hold its lock until they have ended too.
        fcntl.flock(folder := os.open(abandoned.parent, os.O_RDONLY), fcntl.LOCK_EX)
        os.close(folder)
        assert jail.run("true") == 0, jail.messages
    assert [path.exists() for path in (*own, abandoned)] == [True, True, False]


def test_a_shared_home_folder_gets_no_certificate_database(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        jail.work = jail.home
        roots = write(tmp_path / "roots.pem", lab.pki.file.read_text())
        assert jail.launch("--expose-home", "--upstream-ca", roots, "--", "true").finish() == 0
    assert not (jail.home / ".pki").exists()


def test_process_substitution_and_no_other_descriptor(lab, tmp_path):
    jail = Jail(tmp_path)
    script = '"$@" cat <(echo a) <(echo b); exec 7</ 8< <(echo unnamed); "$@" sh -c "ls /dev/fd/" /dev/fd/7'
    command = [need("bash"), "-c", script, "-", *jail.command("--")]
    done = subprocess.run(command, cwd=jail.work, env=jail.environment, capture_output=True, text=True)
    assert done.stdout.split() == ["a", "b", "0", "1", "2", "3"], done.stderr


def test_a_nested_venv_finds_its_python(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        python = write(jail.home / ".local/share/uv/python/cpython/bin/python3.13", "#!/bin/sh\necho ran")
        python.chmod(0o755)
        write(python.parent.parent / "lib/python3.13/os.py")
        os.symlink(python, write(jail.work / "backend/.venv/bin/activate").with_name("python"))
        assert jail.open().output("backend/.venv/bin/python") == "ran"
