"""Programs that the user installed outside the system's folders find their parts in the jail."""

import re
import shlex
import subprocess

import pytest

from tests.lab.guard import ROOT
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, write

CODEX = ROOT / ".cache/agents/packages/codex_cli_bin"
BREW_SECRETS = (
    *("etc/npmrc", "etc/homebrew/brew.env", "etc/my.cnf", "etc/openssl@3/own.key", "var/database"),
    "Homebrew/Library/Taps/acme/homebrew-private/.git/config",
)
PLANTED = ("as-codex", "as-brew", "linked")


def script(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def install_with_homebrew(prefix):
    """A program that finds its library through `opt`, as every bottle does."""
    library = write(prefix / "Cellar/greet/1/lib/greet.c", "int answer(void) { return 42; }")
    main = write(prefix / "Cellar/ask/1/bin/ask.c", "int answer(void); int main(void) { return answer(); }")
    link(prefix / "opt/greet", "../Cellar/greet/1")
    link(prefix / "bin/ask", "../Cellar/ask/1/bin/ask")
    linked = prefix / "opt/greet/lib/libgreet.so"
    subprocess.run([need("gcc"), "-shared", "-o", linked, library], check=True)
    subprocess.run(["gcc", "-o", main.with_suffix(""), main, linked], check=True)


@pytest.fixture(scope="module")
def jail(whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("programs"), "user") as jail:
        jail.brew, tools = jail.home / ".linuxbrew", jail.home / ".local/bin"
        install_with_homebrew(jail.brew)
        for name in (*BREW_SECRETS, "etc/openssl@3/openssl.cnf"):
            write(jail.brew / name, name).chmod(0o600 if name.endswith("key") else 0o644)
        # An earlier jail has worked in these projects, whose programs are on PATH.
        planted = [script(jail.home / name / "bin/tool", "true").parent for name in PLANTED]
        for name in PLANTED:
            write(jail.home / name / ".env", "secret")
        for path in ("as-codex/codex-package.json", "as-brew/Cellar/x", "as-brew/opt/x"):
            write(jail.home / path)
        link(jail.home / "linked/share", ".")
        link(tools / "codex", CODEX / "bin/codex")
        for name, folder, columns in (("own", ".terminfo", 71), ("named", "terminal/terminfo", 72)):
            source = write(jail.folder / name, f"{name}|a terminal,\n\tcols#{columns},\n")
            (jail.home / folder).mkdir(parents=True)
            subprocess.run([need("tic"), "-o", jail.home / folder, source], check=True)
        jail.environment["TERMINFO"] = str(jail.home / "terminal/terminfo")
        jail.environment["PATH"] = ":".join(
            map(str, (tools, jail.brew / "bin", *planted, "/usr/bin", "/bin"))
        )
        yield jail.open()


def test_homebrew_is_shown_without_its_data_and_tokens(jail):
    assert jail.sh("ask").returncode == 42
    shown = jail.sh(f"cd {jail.brew}; cat etc/openssl@3/openssl.cnf {' '.join(BREW_SECRETS)}").stdout
    assert shown == "etc/openssl@3/openssl.cnf"


@pytest.mark.parametrize("name", PLANTED)
def test_no_planted_file_shows_the_rest_of_another_project(jail, name):
    assert jail.successes(f"~/{name}/bin/tool", f"cat ~/{name}/.env") == [f"~/{name}/bin/tool"]


def test_the_whole_package_of_codex_is_shown(jail):
    if not CODEX.exists():
        pytest.skip("the agents are not installed: run .ci/install-agents")
    # The rest belongs to the wheel in which the tests get it.
    package = sorted(path.name for path in CODEX.iterdir() if not path.name.startswith("__"))
    assert jail.output(f"ls {CODEX}").split() == package
    assert jail.output(f"ls {CODEX.parent}") == CODEX.name
    assert "codex" in jail.output("codex --version")


def test_the_terminals_description_is_found(jail):
    assert jail.output("tput -T own cols; tput -T named cols").split() == ["71", "72"]


@pytest.mark.parametrize("command", ["tool", "../my apps/current/bin/tool"])
def test_the_advised_mount_makes_a_command_work_and_opens_no_more(lab, tmp_path, command):
    with Jail(tmp_path, "user") as jail:
        apps = jail.home / "my apps"
        write(apps / "1.0/data/greeting", "hello")
        write(apps / "private")
        script(apps / "1.0/bin/tool", f"cd '{apps}/1.0' && cat data/greeting && ! touch x && ! ls ../private")
        link(apps / "current", "1.0")
        if command == "tool":
            link(jail.home / "bin/tool", apps / "current/bin/tool")
        jail.environment["PATH"] = f"{jail.home}/bin:/usr/bin:/bin"
        assert jail.launch("--", command).finish() != 0
        advice = shlex.split(re.search(r"add: (--mount .*)", jail.messages)[1])
        assert advice == ["--mount", f"{apps}/1.0:ro"]
        jail.launch(*advice, "--", command)
        assert (jail.process.communicate()[0], jail.process.returncode) == ("hello", 0), jail.messages
        assert "--mount" not in jail.messages


def test_the_advised_mount_shows_a_scripts_interpreter(lab, tmp_path):
    """As `pip install --user` leaves it, with a Python that is not on PATH."""
    with Jail(tmp_path, "user") as jail:
        environment = jail.home / "environments/work"
        link(environment / "bin/python", "/bin/sh")
        write(environment / "lib/greeting", "hello")
        text = f"#!{environment}/bin/python -e\ncat {environment}/lib/greeting"
        write(jail.home / ".local/bin/tool", text).chmod(0o755)
        jail.environment["PATH"] = f"{jail.home}/.local/bin:/usr/bin:/bin"
        assert jail.launch("--", "tool").finish() == 127
        advice = shlex.split(re.search(r"add: (--mount .*)", jail.messages)[1])
        assert advice == ["--mount", f"{environment}:ro"]
        assert jail.launch(*advice, "--", "tool").process.communicate()[0] == "hello"
        assert "--mount" not in jail.messages


@pytest.mark.parametrize(
    ("folder", "inner"), [(".pixi", "envs/one/bin"), (".local/share/gem/ruby/3.1.0", "gems/tool-1/exe")]
)
def test_the_advised_mount_shows_what_a_launcher_starts(lab, tmp_path, folder, inner):
    with Jail(tmp_path, "user") as jail:
        folder, key = jail.home / folder, write(jail.home / ".local/share/gem/credentials")
        script(folder / "bin/tool", script(folder / inner / "tool", f"test ! -e {key} && printf hello"))
        jail.environment["PATH"] = f"{folder}/bin:/usr/bin:/bin"
        assert jail.launch("--", "tool").finish() == 127
        advice = shlex.split(re.search(r"add: (--mount .*)", jail.messages)[1])
        assert advice == ["--mount", f"{folder}:ro"]
        assert jail.launch(*advice, "--", "tool").process.communicate()[0] == "hello"
        assert "--mount" not in jail.messages


def test_a_program_of_conda_is_no_launcher_for_its_namesake_in_another_environment(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        for name in ("bin/tool", "envs/one/bin/tool", "conda-meta/history"):
            script(jail.home / "conda" / name, "true")
        jail.environment["PATH"] = f"{jail.home}/conda/bin:/usr/bin:/bin"
        assert jail.launch("--", "tool").finish() == 0 and "--mount" not in jail.messages
