"""Installed outside the checkout, from a wheel or from git, the guard serves."""

import shutil
import site
import subprocess
import sys
import zipfile
from contextlib import suppress

import pytest

from tests.lab import network, programs, wire
from tests.lab.guard import ROOT, clean_environment
from tests.lab.lab import HELLO


def check(*command, home):
    """A plain install needs no compiler. `make test-compiled` tests the compiled wheel."""
    result = programs.run(*command, env=clean_environment(home, CC="no-such-compiler"), cwd=home)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(lab, tmp_path, source):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT / "egressguard", copy / "egressguard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    # The lab has no package index, so dependencies are borrowed. Their .pth files, and with them the
    # checkout, are not read.
    check(sys.executable, "-m", "venv", "--without-pip", venv, home=tmp_path)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = [venv / "bin" / "python", "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        check(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy, home=tmp_path)
        (package,) = tmp_path.glob("*.whl")
        shipped = {
            str(path.relative_to(copy)) for path in (copy / "egressguard").rglob("*") if path.is_file()
        }
        assert shipped <= set(zipfile.ZipFile(package).namelist())
    else:
        git = [programs.need("git"), "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            check(*git, *step, home=tmp_path)
        package = f"git+file://{copy}"
    check(*pip, "install", *offline, "--ignore-installed", package, home=tmp_path)
    shutil.rmtree(copy)
    check(
        pip[0], "-c", f"import egressguard; assert egressguard.__file__.startswith('{venv}')", home=tmp_path
    )

    assert check(venv / "bin" / "egressguard", "--version", home=tmp_path).endswith(" (not compiled)\n")

    (tmp_path / "policy.yaml").write_text("{presets: [anthropic], allow: [a.test]}")
    port = network.free_port()
    command = [
        venv / "bin" / "egressguard",
        "serve",
        "--policy",
        "policy.yaml",
        "--listen",
        str(port),
        "--admin",
        "off",
    ]

    def fetch(host):
        with suppress(ConnectionRefusedError), wire.connect(port) as sock:
            return wire.ask(sock, "GET", f"http://{host}/", host)

    with subprocess.Popen(command, env=clean_environment(tmp_path), cwd=tmp_path) as guard:
        try:
            assert wire.wait_for(lambda: fetch("a.test"), 60).body == HELLO
            assert fetch("bad.test").reason == "host_not_allowed"
        finally:
            guard.kill()
