"""Each real tool names the same mirror in the jail as outside, and `init` finds that mirror too."""

import os
import re
import shlex
import sys

import pytest

from egressguard.tools.authoring.registries.project import Project
from egressguard.tools.authoring.registries.tools import ask_tool
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail, write

SECRET = "hunter2-91c7"
FILES = {
    ".cargo/config.toml": """
        include = ["more/mirror.toml", {path = "absent.toml", optional = true}]
        source.crates-io.replace-with = "ours"
    """,
    ".cargo/more/mirror.toml": 'source.ours.registry = "sparse+https://cargo.test/"',
    ".npmrc": "registry=https://${NPM_HOST}/all/\n@a:registry=https://me:${TOKEN}@${NPM_HOST}/${TOKEN}/",
    ".m2/settings.xml": """
        <settings>
          <mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>${env.MAVEN_URL}/all</url></mirror></mirrors>
        </settings>
    """,
    ".conda/.condarc": "channels: [https://conda.test/first]",
    "settings/condarc": "channels: [https://conda.test/second]",
    # pip skips these two when PIP_CONFIG_FILE names a file.
    ".pip/pip.conf": "[global]\nextra-index-url = https://skipped.test/",
    ".config/pip/pip.conf": "[global]\nfind-links = https://skipped.test/",
    "settings/pip.conf": "[global]\nindex-url = https://pip.test/simple/",
    "project/Cargo.toml": '[package]\nname = "a"\n[lib]\npath = "a.rs"\n[dependencies]\nb = "1"',
    "project/pom.xml": """
        <project><modelVersion>4.0.0</modelVersion><artifactId>child</artifactId>
        <parent><groupId>lab</groupId><artifactId>absent</artifactId><version>1</version></parent></project>
    """,
}


@pytest.fixture(scope="module")
def jail(whole_lab, tmp_path_factory):
    with Jail(tmp_path_factory.mktemp("mirrors"), "root") as jail:
        for name, text in FILES.items():
            write(jail.home / name, text)
        jail.environment |= {
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup"),
            "NPM_HOST": "npm.test",
            "TOKEN": SECRET,
            "MAVEN_URL": "https://maven.test",
            "CONDARC": str(jail.home / "settings/condarc"),
            "PIP_CONFIG_FILE": str(jail.home / "settings/pip.conf"),
        }
        yield jail.open()


@pytest.mark.parametrize(
    ("program", "arguments", "mirror"),
    [
        (sys.executable, "-m pip config list | grep -v :env:", "https://pip.test/simple/"),
        ("npm", "config get registry", "https://npm.test/all/"),
        ("micromamba", "config list channels", "https://conda.test/second"),
        ("env", "-u CONDARC micromamba config list channels", "https://conda.test/first"),
    ],
    ids=["pip", "npm", "CONDARC", "conda"],
)
def test_a_tool_reports_the_same_settings(jail, program, arguments, mirror):
    script = f"{need(program)} {arguments}"
    assert jail.output(script) == jail.outside(script)
    assert mirror in jail.output(script)


@pytest.mark.parametrize(
    ("program", "arguments", "host"),
    [("cargo", "fetch --config net.retry=0", "cargo.test"), ("mvn", "-B validate", "maven.test")],
)
def test_a_tool_asks_its_mirror(jail, program, arguments, host):
    if program == "cargo" and int(jail.output(f"{need('cargo')} --version").split(".")[1]) < 94:
        pytest.skip("this cargo is too old for `include`")
    done = jail.sh(f"{need(program)} {arguments}")
    assert jail.records(host=host), done.stdout + done.stderr


@pytest.mark.parametrize("tool", ["pip", "npm", "cargo", "conda", "maven"])
def test_init_finds_the_same_mirror(jail, tool):
    need({"conda": "micromamba", "maven": "mvn"}.get(tool, tool))
    survey = ask_tool(tool, Project(jail.work, jail.home, jail.environment))
    hosts = {str(each.host) for each in survey.registries if not each.doubt}
    assert {host for host in hosts if host.endswith(".test")} == {f"{tool}.test"}


def test_an_included_file_in_the_project_is_not_trusted(tmp_path):
    jail = Jail(tmp_path)
    write(jail.home / ".cargo/config.toml", 'include = ["../project/planted.toml"]')
    write(jail.work / "planted.toml", 'registries.a.index = "sparse+https://planted.test/"')
    need("cargo")
    (registry,) = ask_tool("cargo", Project(jail.work, jail.home, jail.environment)).registries
    assert "planted.toml, which an agent could have written" in registry.doubt


def test_a_variable_in_a_path_stays_outside_unless_it_is_passed_as_advised(jail):
    assert jail.sh(f"env | grep {SECRET}; grep -r {SECRET} ~/.npmrc").stdout == ""
    advice = shlex.split(re.search(r"pass (--env .*)", jail.messages)[1])
    with Jail(jail.folder) as second:
        second.environment = jail.environment
        script = f'test "$({need("npm")} config get @a:registry)" = https://npm.test/{SECRET}/'
        assert second.run(script, *advice) == 0
