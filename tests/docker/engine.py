"""The Docker engine, and the things that one test run makes on it."""

import json
import os
import secrets
import shutil
from pathlib import Path

import pytest
import trustme

from tests.docker import world
from tests.lab import programs, wire
from tests.lab.guard import ROOT

CACHE = ROOT / ".cache" / "docker"
LABEL = "egressguard.test"


def run(*command, check=True, env=None, timeout=300, **options):
    result = programs.run(*command, env=env or os.environ, timeout=timeout, **options)
    assert not check or result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def docker(*arguments, **options):
    return run("docker", *arguments, **options)


def inspect(name):
    return json.loads(docker("inspect", name).stdout)[0]


def assert_sealed(container):
    """Only loopback is up, and every route is local."""
    links = json.loads(docker("exec", container, "ip", "-json", "link", "show", "up").stdout)
    assert [link["ifname"] for link in links if link] == ["lo"]
    for family in ("-4", "-6"):
        routes = json.loads(
            docker("exec", container, "ip", family, "-json", "route", "show", "table", "all").stdout
        )
        assert all(route["dev"] == "lo" and "gateway" not in route for route in routes), routes


class Engine:
    """Every image descends from `base` and inherits its label, as do their containers."""

    def __init__(self, folder):
        if not shutil.which("docker") or docker("info", check=False).returncode:
            pytest.skip("no Docker engine is running")
        if not (CACHE / "wheels").is_dir():
            pytest.fail("run tests/docker/prepare first, as `make test-docker` does")
        self.folder = folder
        self.name = f"egressguard-test-{secrets.token_hex(4)}"
        self.label = f"{LABEL}={self.name}"
        self.base = f"{self.name}:base"

    def import_base(self):
        path = "ENV PATH=/usr/sbin:/usr/bin"
        changes = [f"--change={change}" for change in (f"LABEL {self.label}", path, 'CMD ["bash"]')]
        docker("import", *changes, CACHE / "base.tar", self.base)

    def derive(self, tag, files, *instructions):
        """An image of the base plus `files`, which maps a path there to a file or folder here."""
        context = self.folder / tag
        context.mkdir()
        lines = [f"FROM {self.base}"]
        for target, source in files.items():
            (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, context / Path(source).name)
            lines.append(f"COPY {Path(source).name} {target}")
        (context / "Dockerfile").write_text("\n".join([*lines, *instructions]))
        docker("build", "--network=none", "--force-rm", f"--tag={self.name}:{tag}", context)
        return f"{self.name}:{tag}"

    def clean_up(self):
        ours = f"--filter=label={self.label}"
        if containers := docker("ps", "--all", "--quiet", ours).stdout.split():
            docker("rm", "--force", "--volumes", *containers)
        if volumes := docker("volume", "ls", "--quiet", f"--filter=name={self.name}").stdout.split():
            docker("volume", "rm", *volumes)
        if networks := docker("network", "ls", "--quiet", f"--filter=name={self.name}").stdout.split():
            docker("network", "rm", *networks)
        docker("image", "prune", "--all", "--force", ours)


class World:
    """The container that runs world.py. `root` is the certificate that its origins chain to."""

    def __init__(self, engine, name="world"):
        self.name = f"{engine.name}-{name}"
        folder = engine.folder / name
        folder.mkdir()
        ca = trustme.CA()
        self.root = folder / "root.pem"
        ca.cert_pem.write_to_path(self.root)
        self.root.chmod(0o644)
        ca.issue_cert("*.lab.test").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        shutil.copy(world.__file__, folder)
        shutil.copy(next((CACHE / "wheels").glob("dnspython-*.whl")), folder / "dnspython.zip")
        docker(
            *("run", "--detach", f"--name={self.name}", "--network=none", "--cap-add=NET_ADMIN"),
            # Containers that share this one's network share its resolv.conf and hosts file too.
            *(f"--dns={world.DNS}", "--dns-search=.", "--add-host=guard:127.0.0.2"),
            *(f"--volume={folder}:/world:ro", "--env=PYTHONPATH=/world/dnspython.zip"),
            *(engine.base, "python3", "/world/world.py"),
        )
        wire.wait_for(lambda: self.seen(kind="ready"), 60, "the world to start")
        assert_sealed(self.name)

    def seen(self, **wanted):
        events = map(json.loads, docker("logs", self.name).stdout.splitlines())
        return [event for event in events if wanted.items() <= event.items()]

    def curl(self, *arguments):
        return docker("exec", self.name, "curl", "--silent", "--max-time", "20", *arguments, check=False)
