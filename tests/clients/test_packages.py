"""Real pip, uv, npm and cargo, behind `packages` with `min_age`."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.lab import releases
from tests.lab.guard import BIN
from tests.lab.programs import need
from tests.lab.releases import PASSES_AT, Mirror

PYTHON_INDEX = "https://mirror.test/py/simple/"
WHEEL = "lab_demo-1.1.0-py3-none-any.whl"


@pytest.fixture(scope="module")
def module_guard(start_module_guard, whole_lab):
    """With two workers, a download may reach one that has not seen the index."""
    roots = {"SSL_CERT_FILE": whole_lab.pki.file}
    return start_module_guard(releases.policy(), env=roots, upstream_ca=None, workers=2)


class User:
    def __init__(self, guard, clients, mirror):
        self.guard, self.clients, self.mirror, self.folder = guard, clients, mirror, clients.folder
        self._log_start = guard.log_file.stat().st_size

    def pip(self, *arguments):
        options = ("--retries=0", "--no-compile", "--target=site", "--index-url", PYTHON_INDEX)
        command = (sys.executable, "-m", "pip", "--disable-pip-version-check", "install", *options)
        return self.clients.run(*command, *arguments, PIP_CONFIG_FILE=os.devnull)

    def uv(self, *arguments):
        return self.clients.run(
            "uv", "--no-config", *arguments, UV_DEFAULT_INDEX=PYTHON_INDEX, UV_PYTHON=sys.executable
        )

    def npm(self, *arguments):
        options = ("--globalconfig", os.devnull, "--no-update-notifier", "--fetch-retries=0")
        return self.clients.run("npm", *arguments, *options, "--registry", "https://mirror.test/npm/")

    def cargo(self, *arguments):
        return self.clients.run(
            *("cargo", *arguments),
            CARGO_REGISTRIES_LAB_INDEX="sparse+https://mirror.test/cargo/",
            CARGO_REGISTRIES_LAB_TOKEN="token",
            CARGO_NET_RETRY=0,
            RUSTUP_HOME=os.environ.get("RUSTUP_HOME", Path.home() / ".rustup"),
        )

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def assert_refused(self, done, words=f"will pass at {PASSES_AT}"):
        # uv breaks its lines, and draws a bar before each.
        said = " ".join((done.stdout + done.stderr).replace("│", "").split())
        assert done.returncode != 0 and words in said, said

    def assert_fetched_only(self, package):
        """The origin heard of nothing young and of no write, and the log names the one download."""
        asked = self.mirror.asked_for("/")
        assert {each.method for each in asked} == {"GET"} and not self.mirror.asked_for("1.2.0")
        (self.folder / "log").write_bytes(self.guard.log_file.read_bytes()[self._log_start :])
        listed = json.loads(
            self.clients.run("egressguard", "log", "--packages", "--json", "--log", "log").stdout
        )
        files = [each for each in asked if each.target.endswith((".whl", ".tgz", "/download"))]
        found = [(each["package"], each["version"], each["count"]) for each in listed["packages"]]
        assert found == [(package, "1.1.0", len(files))]


@pytest.fixture
def user(module_guard, clients_of, lab):
    return User(module_guard, clients_of(module_guard), Mirror(lab))


def young_file(path_ending):
    return next(body for path, body in releases.contents().items() if path.endswith(path_ending))


def test_pip(user):
    done = user.pip("lab-demo")
    assert done.returncode == 0 and "1.1.0" in (user.folder / "site/lab_demo.py").read_text(), done.stderr
    locked = json.loads(young_file("/lab-demo/"))["files"][2]
    user.write("requirements.txt", f"lab-demo==1.2.0 --hash=sha256:{locked['hashes']['sha256']}")
    user.assert_refused(user.pip("-r", "requirements.txt"))
    user.assert_refused(user.pip(locked["url"]))
    user.assert_fetched_only("lab-demo")


def test_uv(user):
    project = (
        '[project]\nname = "user"\nversion = "1"\nrequires-python = ">=3.12"\ndependencies = ["lab-demo"]'
    )
    user.write("pyproject.toml", project)
    done = user.uv("sync")
    assert done.returncode == 0 and "lab-demo==1.1.0" in done.stderr, done.stderr
    lock = (user.folder / "uv.lock").read_text()
    user.write("uv.lock", lock.replace("1.1.0", "1.2.0"))
    user.assert_refused(user.uv("sync", "--frozen"))
    (user.folder / WHEEL).write_bytes(young_file(WHEEL))
    upload = ("publish", "--token=x", "--publish-url", "https://mirror.test/py/legacy/", WHEEL)
    user.assert_refused(user.uv(*upload), "operation_not_allowed")
    user.assert_fetched_only("lab-demo")


def test_npm(user):
    user.write("package.json", '{"name": "mine", "version": "1.0.0"}')
    done = user.npm("install", "@lab/demo")
    assert done.returncode == 0, done.stderr
    assert json.loads((user.folder / "node_modules/@lab/demo/package.json").read_text())["version"] == "1.1.0"
    user.assert_refused(user.npm("install", "@lab/demo@1.2.0"))
    lock = json.loads((user.folder / "package-lock.json").read_text())
    dist = json.loads(young_file("%2fdemo"))["versions"]["1.2.0"]["dist"]
    pinned = {"version": "1.2.0", "resolved": dist["tarball"], "integrity": dist["integrity"]}
    lock["packages"]["node_modules/@lab/demo"] = pinned
    user.write("package-lock.json", json.dumps(lock))
    user.assert_refused(user.npm("ci"))
    user.assert_refused(user.npm("publish", "--//mirror.test/npm/:_authToken=x"), "may only be read")
    user.assert_fetched_only("@lab/demo")


def test_cargo(user):
    user.write("lib.rs", "")
    manifest = '[package]\nname = "user"\nversion = "0.1.0"\ninclude = ["/lib.rs"]\n[lib]\npath = "lib.rs"\n'
    user.write("Cargo.toml", manifest + '[dependencies]\nlab_demo = {version = "1", registry = "lab"}\n')
    done = user.cargo("fetch")
    assert done.returncode == 0 and "Downloaded lab_demo v1.1.0" in done.stderr, done.stderr
    user.assert_refused(user.cargo("publish", "--registry=lab", "--no-verify"), "operation_not_allowed")
    old, young = (json.loads(line)["cksum"] for line in young_file("/lab_demo").splitlines()[1:])
    lock = (user.folder / "Cargo.lock").read_text()
    user.write("Cargo.lock", lock.replace("1.1.0", "1.2.0").replace(old, young))
    user.assert_refused(user.cargo("fetch", "--locked"))
    user.assert_fetched_only("lab_demo")


def test_a_range_resolves_to_an_older_release_or_names_the_one_that_is_hidden(user):
    uv = ("pip", "install", "--dry-run", "--target=site")
    assert "Would install lab-demo-1.1.0" in user.pip("--dry-run", "lab-demo==1.*").stdout
    assert "lab-demo==1.1.0" in user.uv(*uv, "lab-demo==1.*").stderr
    user.assert_refused(user.pip("lab-demo==1.2.*"), "yanked versions: 1.2.0")
    user.assert_refused(user.uv(*uv, "lab-demo==1.2.*"))


def test_a_package_with_only_young_releases_is_hidden_wherever_its_files_lie(start_guard, clients_of, lab):
    """A name that imitates another has no old release. Here the index alone stands in its way."""
    entries = [
        f"{{host: mirror.test, packages: {{kind: {kind}, path: {path}, as_of: 2019-01-01}}}}"
        for kind, path in (("pypi", "/py/simple"), ("npm", "/npm"), ("cargo", "/cargo"))
    ]
    guard = start_guard(f"allow: [files.test, {', '.join(entries)}]", env={"SSL_CERT_FILE": lab.pki.file})
    user = User(guard, clients_of(guard), Mirror(lab))
    user.assert_refused(user.pip("lab-demo"), "yanked versions: 1.0.0, 1.1.0, 1.2.0")
    user.assert_refused(user.uv("pip", "install", "--target=site", "lab-demo"), "after as_of")
    user.assert_refused(user.npm("install", "@lab/demo@latest"), "after as_of")
    user.assert_refused(user.cargo("install", "lab_demo", "--registry=lab"), "could not find `lab_demo`")
    assert not any(user.mirror.asked_for(version) for version in releases.RELEASED)


def test_from_init_to_pip_in_a_jail(lab, tmp_path, egressguard):
    need("bwrap")
    Mirror(lab).served |= releases.contents(files_url="https://mirror.test")
    (project := tmp_path / "project").mkdir()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").symlink_to(BIN / "pip")
    index = {"PIP_INDEX_URL": PYTHON_INDEX, "PIP_CONFIG_FILE": os.devnull}
    assert (
        egressguard("init", "--min-age", "7d", env=index | {"PATH": tmp_path / "bin"}, cwd=project).returncode
        == 0
    )
    jail = ("run", "--no-overlay", "--env", "PIP_INDEX_URL", "--upstream-ca", lab.pki.file, "--")
    install = ("pip", "install", "--disable-pip-version-check", "--no-compile", "--target=site", "lab-demo")
    done = egressguard(*jail, *install, env=index, cwd=project)
    assert done.returncode == 0 and "1.1.0" in (project / "site/lab_demo.py").read_text(), done.stderr
    assert egressguard("log", "--packages").stdout.splitlines()[1].split()[:3] == ["1", "lab-demo", "1.1.0"]
