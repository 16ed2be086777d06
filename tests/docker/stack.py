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
# Docker gives these to every container, unless the Compose file sets them.
COMPANY_PASSWORD = "company-proxy-password"
COMPANY_PROXIES = {
    f"{kind}Proxy": f"http://me:{COMPANY_PASSWORD}@proxy.lab.test:8080"
    for kind in ("http", "https", "ftp", "all")
}


def build_arguments(engine):
    """The image takes the wheel of `make wheel` if that fits its Python, since compiling takes minutes."""
    wheels = ROOT / ".cache" / "docker" / "wheels"
    base = engine.derive("python", {"/wheels": wheels}, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")
    arguments = {"BASE": base, "COMPILE": os.environ.get("EGRESSGUARD_COMPILE", "1")}
    for wheel in (ROOT / "dist").glob("*-cp313-*.whl"):
        arguments["PACKAGE"] = f"/source/dist/{wheel.name}"
    return arguments


class Stack:
    """Without a `world`, the guard keeps its own networks, and none of them has a way out."""

    def __init__(self, engine, name, world=None):
        self.engine = engine
        self.name = f"{engine.name}-{name}"
        self.image = f"{engine.name}:guard"
        self.folder = engine.folder / name
        # Where the commands run, and what they are given before their own arguments.
        self.project, self.options = self.folder, []
        self._program = programs.need(str(ROOT / ".cache" / "clients" / "compose" / "bin" / "docker-compose"))
        self._copy_folder()
        self._adapt(world)
        self.settings = engine.folder / f"{name}-settings"
        self.settings.mkdir()
        (self.settings / "config.json").write_text(json.dumps({"proxies": {"default": COMPANY_PROXIES}}))
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("AGENT_", "COMPOSE_"))
        } | {"AGENT_IMAGE": engine.base, "DOCKER_CONFIG": str(self.settings), "DOCKER_BUILDKIT": "0"}

    def _copy_folder(self):
        """Without a developer's own policy, log and overrides."""
        for name in ("policy", "log", "keys"):
            (self.folder / name).mkdir(parents=True)
        shutil.copytree(ROOT / "docker" / "monitoring", self.folder / "monitoring")
        for name in ("agent.env", "addon.yaml"):
            shutil.copy(ROOT / "docker" / name, self.folder)
        (self.folder / "policy" / "policy.yaml").write_text(textwrap.dedent(POLICY))
        for path in self.folder.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
            if os.geteuid() == 0:
                os.chown(path, *OPERATOR)

    def _adapt(self, world):
        compose = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())
        services = compose["services"]
        for service in services.values():
            if service["image"] == "egressguard:local":
                service["image"] = self.image
            # Neither a container without a network nor an internal network can publish a port.
            service.pop("ports", None)
            if world and "network_mode" not in service:
                service["network_mode"] = f"container:{world.name}"
                service.pop("networks", None)
        compose["networks"]["default"] = compose["networks"]["services"]
        if not world:
            # Old engines pass look-ups to the host's resolver, even from an internal network.
            services["guard"]["dns"] = ["192.0.2.53"]
        services["setup"]["build"] |= {"context": str(ROOT), "network": "none"}
        (self.folder / "compose.yaml").write_text(yaml.safe_dump(compose))
        if world:
            own = {
                "environment": {"EGRESSGUARD_UPSTREAM_CA": "/etc/root.pem", "API_KEY": SECRET},
                "volumes": [f"{world.root}:/etc/root.pem:ro"],
            }
            (self.folder / "compose.override.yaml").write_text(yaml.safe_dump({"services": {"guard": own}}))

    def compose(self, *arguments, env=None, **options):
        command = [self._program, "--project-name", self.name, *self.options, *arguments]
        return run(*command, cwd=self.project, env=self.environment | (env or {}), **options)

    def build(self):
        arguments = [f"--build-arg={name}={value}" for name, value in build_arguments(self.engine).items()]
        self.compose("build", *arguments, timeout=840)

    def up(self):
        self.compose("up", "-d")
        for service in ("relay", "agent"):
            assert_sealed(self.container(service))
        networks = self.inspect("guard")["NetworkSettings"]["Networks"].values()
        for network in networks:
            # Old engines give such a network a default route. It leads to an address that nobody holds.
            bridge = f"br-{network['NetworkID'][:12]}"
            assert inspect(network["NetworkID"])["Internal"]
            assert "inet " not in run("ip", "address", "show", bridge).stdout
        if not networks:
            assert_sealed(self.container("guard"))

    def container(self, service):
        labels = (f"project={self.name}", f"service={service}", "oneoff=False")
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
