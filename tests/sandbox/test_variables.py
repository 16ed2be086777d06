import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from egressguard.cli import env
from egressguard.config import trust
from egressguard.config.variables import DEFAULT_PROXY, client_variables
from tests.lab.guard import BIN
from tests.lab.programs import need

AWKWARD = '/tmp/Ann\'s "best" $(touch x) `a` \\ #é'


@pytest.fixture
def run_env(tmp_path, monkeypatch):
    monkeypatch.setattr(env, "SANDBOX_FOLDER", str(tmp_path / "mounted"))
    usual = {"XDG_STATE_HOME": str(tmp_path), "EGRESSGUARD_STATE": None, "PATH": str(BIN)}
    return lambda *arguments, **more: CliRunner().invoke(env.command, arguments, env=usual | more)


def test_both_letter_cases_agree():
    variables = client_variables("http://proxy.test:8000")
    for name in ("HTTPS_PROXY", "HTTP_PROXY"):
        assert variables[name] == variables[name.lower()] == "http://proxy.test:8000"
    assert variables["NO_PROXY"] == variables["no_proxy"] == "localhost,127.0.0.1,::1"


def test_nothing_names_a_file_or_program_that_was_not_given():
    variables = client_variables(DEFAULT_PROXY)
    assert "GIT_SSH_COMMAND" not in variables
    assert {value for value in variables.values() if "/" in value} == {DEFAULT_PROXY}


def test_the_token_stays_out_of_what_java_prints():
    options = client_variables("http://agent:secret@proxy.test:8000")["JAVA_TOOL_OPTIONS"]
    assert "-Dhttps.proxyHost=proxy.test -Dhttps.proxyPort=8000" in options
    assert "secret" not in options


def test_ssh_runs_the_relay_as_it_was_given(tmp_path):
    need("ssh")
    relay = shlex.join(["sh", "-c", 'printf "%s|" "$@" > seen', "sh", "100% a'b"])
    command = client_variables(DEFAULT_PROXY, ssh_relay=relay)["GIT_SSH_COMMAND"]
    subprocess.run(f"{command} -F none -p 2222 git.test", shell=True, cwd=tmp_path, capture_output=True)
    assert (tmp_path / "seen").read_text() == "100% a'b|git.test:2222|"


def test_the_three_forms_hold_the_same_values(run_env, tmp_path):
    flags = ("--proxy", "http://a:b@127.0.0.1:1", "--trust", AWKWARD)
    expected = json.loads(run_env("--json", *flags).stdout)
    assert expected["SSL_CERT_FILE"] == f"{AWKWARD}/bundle.pem"
    assert json.loads(run_env("--format", "JSON", *flags).stdout) == expected
    lines = run_env("--format", "docker", *flags).stdout.splitlines()
    assert dict(line.split("=", 1) for line in lines) == expected

    shell = ["/bin/sh", "-c", 'eval "$1"; env -0', "sh", run_env(*flags).stdout]
    exported = subprocess.check_output(shell, cwd=tmp_path, env={}, encoding="utf-8")
    assert expected.items() <= dict(each.split("=", 1) for each in exported.split("\0")[:-1]).items()
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        ("127.0.0.1:8000", "http://127.0.0.1:8000"),
        (" HTTP://Proxy.Test:8000/ ", "http://proxy.test:8000"),
        ("http://[::1]:8000", "http://[::1]:8000"),
        ("http://agent:a/b+c=@:@proxy.test:1", "http://agent:a%2Fb%2Bc%3D%40%3A@proxy.test:1"),
        ("http://agent:a%2Fb@proxy.test:1", "http://agent:a%2Fb@proxy.test:1"),
        ("http://agent:50%x@proxy.test:1", "http://agent:50%25x@proxy.test:1"),
        ("agent:a\nB=c@proxy.test:1", "http://agent:a%0AB%3Dc@proxy.test:1"),
    ],
)
def test_the_proxy_is_spelt_so_that_every_client_reads_it(run_env, given, printed):
    assert json.loads(run_env("--json", "--proxy", given).stdout)["https_proxy"] == printed


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--proxy", "socks5://a:secret@proxy.test:1"], "does not start with http://"),
        (["--proxy", "http://a:secret@proxy.test"], "has no port"),
        (["--proxy", "http://a:secret@proxy.test:99999"], "no valid host and port"),
        (["--proxy", "http://a:secret@proxy.test:1/path"], "no valid host and port"),
        (["--proxy", "http://secret@proxy.test:1"], "NAME:TOKEN"),
        (["--proxy", "unix:/run/egressguard/proxy.sock"], "egressguard relay"),
        (["--proxy", ""], "no valid host and port"),
        (["--trust", "/a\nLD_PRELOAD=b"], "cannot be put in a variable"),
        (["--trust", ""], "cannot be put in a variable"),
        (["--trust", __file__], "is a file"),
        (["--json", "--format", "docker"], "different things"),
    ],
)
def test_bad_input_prints_nothing_to_eval(run_env, arguments, complaint):
    result = run_env(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr and "secret" not in result.stderr


def test_the_bundle_is_found_unless_the_output_is_for_a_container(run_env, tmp_path):
    assert "SSL_CERT_FILE" not in run_env().stdout
    for state, more in (("egressguard", {}), ("other", {"EGRESSGUARD_STATE": str(tmp_path / "other")})):
        trust.publish(tmp_path / state, None, None)
        result = run_env(**more)
        assert f"export SSL_CERT_FILE={tmp_path}/{state}/public/bundle.pem\n" in result.stdout
        assert "export WGETRC=" in result.stdout and result.stderr == ""
    (tmp_path / "other/public").rename(tmp_path / "mounted")
    assert f"export SSL_CERT_FILE={tmp_path}/mounted/bundle.pem\n" in run_env().stdout
    assert "SSL_CERT_FILE" not in run_env("--format", "docker").stdout


def test_a_folder_that_will_not_serve_every_client_draws_a_warning(run_env, tmp_path):
    result = run_env("--trust", "/elsewhere")
    assert "WGETRC" not in result.stdout and "wget and apt cannot use the CA" in result.stderr
    assert "there is no bundle.pem" in run_env("--trust", str(tmp_path)).stderr


def test_the_relay_is_found_when_the_command_is_not_on_the_path(run_env):
    assert "=egressguard relay --stdio %h:%p" in run_env().stdout
    assert f"{sys.executable} -P -m egressguard relay --stdio" in run_env(PATH="/nowhere").stdout
    assert sys.executable not in run_env("--format", "docker", PATH="/nowhere").stdout
