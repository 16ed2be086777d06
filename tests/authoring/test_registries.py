"""The real tools, set to use reserved names. Their built-in defaults are compared, never spelled out."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from egressguard.policy_file.loading import policy_from
from egressguard.tools.authoring.init.starter import starter
from egressguard.tools.authoring.registries.project import Project
from egressguard.tools.authoring.registries.tools import TOOLS, ask_tool, ask_tools
from tests.lab.guard import clean_environment
from tests.lab.programs import need


class User:
    def __init__(self, folder):
        self.home, self.project = folder / "home", folder / "home" / "project"
        self.project.mkdir(parents=True)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def workspace(self, **variables):
        return Project(self.project, self.home, clean_environment(self.home, **variables))

    def ask(self, tool, **variables):
        """The hosts that are allowed, those that are only offered, and the policy's text."""
        draft = starter([ask_tool(tool, self.workspace(**variables))])
        text = draft.text()
        assert "hunter2" not in text
        entries = draft.top.allow
        named = [
            (host, entry.held)
            for entry in entries
            for host in (entry.fields["host"], *entry.fields.get("packages", {}).get("files", ()))
        ]
        assert len(policy_from(text.encode(), "p").rules) == sum(not held for _, held in named)
        hosts = [{host for host, is_held in named if is_held == held} for held in (False, True)]
        return *hosts, " ".join(text.replace("\n#  ", "").split())


@pytest.fixture
def user(tmp_path, lab):
    yield User(tmp_path)
    assert not lab.dns.queries and not lab.origin.requests, "a tool used the network"


def test_pip_with_mirrors(user):
    user.write(
        ".config/pip/pip.conf",
        "[global]\nindex-url = https://old.test/\nextra-index-url =\n  http://10.0.0.5:8081/\n  https://a.test/\n"
        "find-links = /wheels\n",
    )
    user.write("project/requirements-dev.txt", "--extra-index-url https://hunter2@planted.test/\nsix\n")
    allowed, offered, text = user.ask("pip", PIP_INDEX_URL="https://me:hunter2@pip.test:8443/t/hunter2/")
    assert (allowed, offered) == ({"pip.test:8443", "10.0.0.5:8081", "a.test"}, {"planted.test"})
    assert "requirements-dev.txt, which an agent could have written" in text and "addresses:" in text


def test_a_token_that_ends_in_a_slash_is_not_taken_for_the_host(user):
    user.write("project/requirements.txt", "-i https://hunter2/@a.test/\n-f https://b.test/@scope/\n")
    _, offered, text = user.ask("pip", PATH="/nowhere")
    assert offered == {"b.test"} and "no host could be read" in text


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_default_index_comes_with_its_download_host(user, tool):
    from pip._internal.models.index import PyPI

    need(tool)
    allowed, _, _ = user.ask(tool, PIP_CONFIG_FILE=os.devnull, UV_NO_CONFIG=1)
    assert allowed == {urlsplit(PyPI.url).hostname, PyPI.file_storage_domain}


def test_uv(user):
    need("uv")
    user.write(".config/uv/uv.toml", '[[index]]\nurl = "https://me:hunter2@uv.test/"\ndefault = true\n')
    user.write("project/pyproject.toml", '[tool.uv.pip]\nindex-url = "https://planted.test/"\n')
    user.write("project/uv.toml", "not toml")
    allowed, offered, text = user.ask("uv", UV_INDEX="corp=https://a.test/ https://b.test/")
    assert (allowed, offered) == ({"uv.test", "a.test", "b.test"}, {"planted.test"})
    assert "uv.toml cannot be read" in text


def test_npm(user):
    need("npm")
    user.write(
        ".npmrc",
        "registry=https://npm.test/\n@a:registry=https://me:hunter2@scoped.test/\n//npm.test/:_authToken=hunter2\n",
    )
    user.write(
        "project/.npmrc", "registry=https://planted.test/\n@b:registry=https://${SECRET}.planted.test/\n"
    )
    assert user.ask("npm", SECRET="hunter2")[:2] == ({"npm.test", "scoped.test"}, {"planted.test"})


def test_cargo(user):
    need("cargo")
    assert "cannot report its default registry" in user.ask("cargo")[2]
    user.write(
        ".cargo/registry/index/index.test-01ab/config.json", json.dumps({"dl": "https://files.test/{crate}"})
    )
    allowed, offered, text = user.ask("cargo")
    assert (allowed, offered) == (set(), {"index.test", "files.test"}) and "egressguard learn" in text
    user.write(
        ".cargo/config.toml",
        """source.crates-io.replace-with = "corp"
        source.corp.registry = "sparse+https://index.test/"
        source.unused.registry = "sparse+https://unused.test/"
        registries.git.index = "ssh://git@git.test/index"
        """,
    )
    user.write("project/.cargo/config.toml", 'registries.x.index = "https://planted.test/"')
    assert user.ask("cargo", CARGO_REGISTRIES_B_INDEX="sparse+https://b.test/")[:2] == (
        {"index.test", "files.test", "b.test"},
        {"git.test:22", "planted.test"},
    )


def test_a_host_with_several_registries_can_be_read_and_not_written_to(user):
    need("cargo")
    indexes = {"A": "https://corp.test/index.git", "B": "sparse+https://corp.test:8443/crates/"}
    variables = {f"CARGO_REGISTRIES_{name}_INDEX": url for name, url in indexes.items()}
    tests = """tests:
      allow: ["https://corp.test/index.git fetch", "https://corp.test:8443/crates/config.json"]
      deny: ["https://corp.test/index.git push refs/heads/x", "PUT https://corp.test:8443/api/v1/crates/new"]
    """
    text = starter([ask_tool("cargo", user.workspace(**variables))]).text()
    policy = policy_from(f"{text}{tests}".encode(), "p")
    assert (policy.tests_run, policy.failed_tests) == (4, ())


def test_min_age_reaches_each_index_and_its_files_or_the_entry_is_held_back(user):
    need("cargo")
    user.write(".cargo/registry/index/corp.test-01ab/config.json", json.dumps({"dl": "https://files.test/"}))
    workspace = user.workspace(
        PIP_CONFIG_FILE=os.devnull,
        PIP_INDEX_URL="https://me:hunter2@corp.test/api/v4/projects/17/py-proxy/+simple/",
        PIP_EXTRA_INDEX_URL="https://token.test/hunter2/simple",
        PIP_FIND_LINKS="https://links.test/wheels/",
        CARGO_REGISTRIES_A_INDEX="sparse+https://corp.test/crates/",
    )
    draft = starter([ask_tool(tool, workspace) for tool in ("pip", "cargo")], "7d")
    assert {entry.fields["host"] for entry in draft.top.allow if entry.held} == {"token.test"}
    assert [entry.fields.get("packages") for entry in draft.top.allow if not entry.held] == [
        {"kind": "pypi", "path": "/api/v4/projects/17/py-proxy/+simple", "min_age": "7d"},
        {"kind": "cargo", "path": "/crates", "min_age": "7d", "files": ["files.test"]},
        None,
    ]
    assert "hunter2" not in draft.text() and "releases of any age" in str(draft.remarks)
    assert len(policy_from(draft.text().encode(), "p").rules) == 4


def test_a_registry_cannot_open_the_guards_machine_by_naming_it_for_downloads(user):
    need("cargo")
    user.write(".cargo/registry/index/corp.test-01ab/config.json", json.dumps({"dl": "http://127.0.0.1:81/"}))
    workspace = user.workspace(CARGO_REGISTRIES_A_INDEX="sparse+https://corp.test/crates/")
    (entry,) = starter([ask_tool("cargo", workspace)]).top.allow
    assert entry.held and "loopback address" in entry.comment


def test_go(user):
    need("go")
    user.write(
        ".config/go/env", "GOPROXY=https://me:hunter2@go.test|second.test/x,direct\nGOSUMDB=sums.test+key\n"
    )
    user.write("project/go.mod", "module x\ngo 1.99.0\n")
    allowed, _, text = user.ask("go")
    assert allowed == {"go.test", "second.test", "sums.test"} and "from their own hosts" in text


def test_apt(user):
    need("apt-get")
    sources = user.write(
        "sources.list", "deb http://me:hunter2@apt.test:3142/d stable main\ndeb file:/d ./\n"
    )
    parts = user.write(
        "parts/a.sources", "Types: deb\nURIs: https://b.test/d\nSuites: s\nComponents: c\n"
    ).parent
    config = user.write("apt.conf", f'Dir::Etc::SourceList "{sources}";\nDir::Etc::SourceParts "{parts}";\n')
    assert user.ask("apt", APT_CONFIG=config)[0] == {"apt.test:3142", "b.test"}


def test_conda(user):
    program = Path(need("micromamba"))
    user.write(
        ".condarc", "channels: [https://conda.test/t/hunter2/x, ours]\nchannel_alias: https://alias.test\n"
    )
    user.write("project/environment.yml", "channels: [https://planted.test/x, defaults]\n")
    allowed, offered, _ = user.ask("conda", PATH=program.parent)
    assert (allowed, offered) == ({"conda.test", "alias.test"}, {"planted.test"})


def test_maven(user):
    need("mvn")
    (default,) = user.ask("maven")[0]
    repository = (
        "<repositories><repository><id>{0}</id><url>https://{0}.test/</url></repository></repositories>"
    )
    settings = f"""<settings xmlns="urn:any"><mirrors>
        <mirror><mirrorOf>{{}}</mirrorOf><url>https://me:hunter2@mirror.test/</url></mirror></mirrors>
        <profiles><profile><id>on</id>{repository.format("on")}</profile>
        <profile><id>off</id>{repository.format("off")}</profile></profiles>
        <activeProfiles><activeProfile>on</activeProfile></activeProfiles></settings>"""
    user.write("project/pom.xml", f"<project>{repository.format('planted')}</project>")
    for mirror_of, direct in [("central", {"on.test"}), ("*", set()), ("*,!central", {default})]:
        user.write(".m2/settings.xml", settings.format(mirror_of))
        assert user.ask("maven")[:2] == ({"mirror.test", *direct}, {"off.test", "planted.test"})


def test_nothing_in_the_project_is_run_or_obeyed(user):
    need("npm")
    trace = user.home / "ran"
    for name in ("pip", "uv", "npm", "node", "go", "apt-get", "micromamba", "mvn"):
        user.write(f"project/.venv/bin/{name}", f"#!/bin/sh\necho {name} >> {trace}\n").chmod(0o755)
    (user.home / "bin").mkdir()
    (user.home / "bin/conda").symlink_to(user.project / ".venv/bin/pip")
    user.write("project/sitecustomize.py", f"open({str(trace)!r}, 'a')")
    script = user.write("project/hook.js", f"require('fs').writeFileSync({str(trace)!r}, '')")
    config = user.write("project/my.conf", "[global]\nindex-url = https://planted.test/\n")
    (user.home / ".npmrc").symlink_to(user.write("project/dotfile", "registry=https://linked.test/\n"))
    # Started deep inside the checkout, whose top holds the programs.
    user.write("project/.git/HEAD", "")
    user.project = user.write("project/src/x", "").parent
    path = f"{user.home}/project/.venv/bin:{user.home}/bin:.:{clean_environment(user.home)['PATH']}"
    workspace = user.workspace(
        PATH=path, PYTHONPATH=user.project.parent, NODE_OPTIONS=f"--require {script}", PIP_CONFIG_FILE=config
    )
    draft = starter(ask_tools(workspace))
    assert not trace.exists()
    held = {entry.fields["host"]: entry.held for entry in draft.top.allow}
    assert held["linked.test"] and "planted.test" not in held
    assert any("NODE_OPTIONS, PIP_CONFIG_FILE, PYTHONPATH" in each.message for each in draft.remarks)


def test_a_tool_that_is_only_in_the_project_is_reported(user):
    user.write("project/bin/pip", "#!/bin/sh\n").chmod(0o755)
    assert "so it was not run" in user.ask("pip", PATH=user.project / "bin")[2]


@pytest.mark.parametrize("script", ["echo hunter2 >&2; exit 1", "echo '[\"hunter2\"'"])
def test_a_broken_tool_costs_only_its_own_answer(user, script):
    user.write("bin/npm", f"#!/bin/sh\n{script}\n").chmod(0o755)
    allowed, _, text = user.ask("npm", PATH=user.home / "bin")
    assert not allowed and "its registries are missing" in text and "egressguard learn" in text


def test_odd_project_files_do_not_stop_it(user):
    os.mkfifo(user.project / ".npmrc")
    user.write("project/pom.xml", "<project")
    user.write("project/environment.yml", "[" * 5000)
    user.write("project/pyproject.toml", "tool = 1")
    user.write("project/x\n  - evil.test #requirements.txt", "-i https://planted.test/")
    for tool in TOOLS:
        assert not user.ask(tool, PATH=user.home)[0]


@pytest.mark.parametrize(
    ("url", "allowed", "offered", "comment"),
    [
        ("https://nexus.corp:8443/", {"nexus.corp:8443"}, set(), "looks internal"),
        ("http://[fd00::5]:8081/", {"[fd00::5]:8081"}, set(), ""),
        ("http://localhost:3141/", set(), {"localhost:3141"}, "loopback"),
        ("http://169.254.169.254/", set(), {"169.254.169.254"}, "metadata"),
        ("https://hunter2/more@a.test/", set(), set(), "no host could be read"),
        ("https://me:p@hunter2@a.test/@scope/", {"a.test"}, set(), ""),
    ],
)
def test_unusual_mirrors(user, url, allowed, offered, comment):
    need("cargo")
    found = user.ask("cargo", CARGO_REGISTRIES_A_INDEX=url)
    assert found[:2] == (allowed, offered) and comment in found[2]
