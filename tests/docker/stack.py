"""The shipped Compose stack, in a copy of docker/, with the guard moved into the sealed world."""

import json
import os
import shutil
import textwrap

import yaml

from tests.docker.engine import assert_sealed, docker, inspect, run
from tests.lab import programs, wire
from tests.lab.guard import ROOT

# Neither root nor the guard.
OPERATOR = (1234, 2345)
SECRET = "a-secret-for-the-guard-alone"
POLICY = """
    allow:
      - allowed.lab.test
"""


def compose_program():
    if docker("compose", "version", check=False).returncode == 0:
        return ["docker", "compose"]
    return [programs.need("docker-compose")]


class Stack:
    def __init__(self, engine, world):
        self.engine = engine
        self.image = f"{engine.name}:guard"
        self.folder = engine.folder / "docker"
        self._program = compose_program()
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("AGENT_", "COMPOSE_"))
        } | {"AGENT_IMAGE": engine.base, "COMPOSE_HTTP_TIMEOUT": "300"}
        self._copy_folder()
        self._adapt(world)

    def _copy_folder(self):
        """Without a developer's own policy, log and overrides."""
        for name in ("policy", "log"):
            (self.folder / name).mkdir(parents=True)
        shutil.copytree(ROOT / "docker" / "monitoring", self.folder / "monitoring")
        shutil.copy(ROOT / "docker" / "agent.env", self.folder)
        (self.folder / "policy" / "policy.yaml").write_text(textwrap.dedent(POLICY))
        for path in self.folder.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
            if os.geteuid() == 0:
                os.chown(path, *OPERATOR)

    def _adapt(self, world):
        """An override file cannot take published ports away, and a container without a network has none."""
        compose = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())
        services = compose["services"]
        for service in services.values():
            if service["image"] == "egressguard:local":
                service["image"] = self.image
            if "network_mode" not in service:
                service["network_mode"] = f"container:{world.name}"
                del service["ports"]
        wheels = ROOT / ".cache" / "docker" / "wheels"
        base = self.engine.derive("python", {"/wheels": wheels}, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")
        services["setup"]["build"] |= {"context": str(ROOT), "args": {"BASE": base}, "network": "none"}
        (self.folder / "compose.yaml").write_text(yaml.safe_dump(compose))
        own = {
            "environment": {"EGRESSGUARD_UPSTREAM_CA": "/etc/root.pem", "API_KEY": SECRET},
            "volumes": [f"{world.root}:/etc/root.pem:ro"],
        }
        (self.folder / "compose.override.yaml").write_text(yaml.safe_dump({"services": {"guard": own}}))

    def compose(self, *arguments, env=None, **options):
        command = [*self._program, "--project-name", self.engine.name, *arguments]
        return run(*command, cwd=self.folder, env=self._environment | (env or {}), **options)

    def up(self):
        self.compose("up", "-d", timeout=840)
        for service in ("guard", "relay", "agent"):
            assert_sealed(self.container(service))

    def container(self, service):
        labels = (f"project={self.engine.name}", f"service={service}", "oneoff=False")
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return docker("ps", "--all", "--quiet", *filters).stdout.strip()

    def inspect(self, service):
        return inspect(self.container(service))

    def inside(self, service, *command, **options):
        return docker("exec", "--interactive", self.container(service), *command, check=False, **options)

    def curl(self, *arguments):
        """From the agent, with nothing but the variables that Compose gave it."""
        return self.inside("agent", "curl", "--silent", "--show-error", "--max-time", "20", *arguments)

    def records(self, event="decision", **wanted):
        lines = (self.folder / "log" / "decisions.jsonl").read_bytes().split(b"\n")[:-1]
        wanted["event"] = event
        return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]

    def set_policy(self, text):
        """Save it on the host as editors do, by a rename, and wait until the guard has loaded it."""
        file, text = self.folder / "policy" / "policy.yaml", textwrap.dedent(text)
        if file.read_text() == text:
            return
        before = len(self.records("policy"))
        fresh = file.with_suffix(".new")
        fresh.write_text(text)
        fresh.chmod(0o644)
        fresh.replace(file)
        load = wire.wait_for(lambda: self.records("policy")[before:], 30, "the policy to load")[-1]
        assert load["result"] == "loaded", load
