"""Containers that share one guard, for the tests and for bench/containers.py. It needs the sealed world."""

import copy
import json
import re
import subprocess

from tests.docker import world
from tests.docker.runs import Runs
from tests.lab import wire
from tests.sandbox.jail_lab import write

_POLICY = f"""
    clients:
      agents:
        signed_by: ../keys/agents.key.pub
        may_grant: ["*.lab.test", {world.PUBLIC_DECOY}]
"""
_FIRST_PORT = 20000
_CURL = "curl --fail --silent --max-time 60"


class Fleet:
    """`agents` holds the open containers by names such as agent-1. Each was given one host, NAME.lab.test."""

    def __init__(self, folder, engine, outside):
        self.outside, self._image = outside, engine.base
        self.operator = Runs(folder, engine, outside)
        self.agents = {}
        home = self.operator.home
        self._socket, self._key, self.log = folder / "guard.sock", home / "keys/agents.key", home / "log/all"
        self._key.parent.mkdir()
        self.operator.outside(f"egressguard token --new-key {self._key}")
        flags = ["--policy", write(home / "policy/policy.yaml", _POLICY), "--listen", f"unix:{self._socket}"]
        flags += ["--log", self.log, "--state", home / "guard", "--admin=off", "--workers=0"]
        self.operator.give_to_user(folder)
        command = self.operator.command(*flags, action="serve")
        self.guard = subprocess.Popen(command, env=self.operator.environment, stderr=subprocess.DEVNULL)
        wire.wait_for(self._socket.exists, 120, "the guard to start")

    def prepare(self, name):
        """A run in an empty project of its own, which is not yet launched."""
        agent = copy.copy(self.operator)
        agent.work = self.operator.home / name
        agent.work.mkdir()
        self.operator.give_to_user(agent.work)
        # Other containers' files must keep their owners.
        agent.give_to_user = lambda *_: None
        return agent

    def flags(self, name):
        guard = (f"--guard=unix:{self._socket}", f"--key={self._key}", "--client=agents")
        return (f"--image={self._image}", f"--name={name}", f"--allow={name}.lab.test", *guard)

    def add(self, name, *flags):
        """Returns at once. The agent's first command waits."""
        self.agents[name] = self.prepare(name).open(*self.flags(name), *flags)

    def close(self):
        for agent in self.agents.values():
            agent.process.stdin.close()
        for agent in self.agents.values():
            agent.process.wait(600)
        self.guard.terminate()
        self.guard.wait(60)

    def logged(self, flags=""):
        return self.operator.outside(f"egressguard log --log {self.log} {flags}")

    def records(self, **wanted):
        records = map(json.loads, self.log.read_bytes().split(b"\n")[:-1])
        return [record for record in records if wanted.items() <= record.items()]

    def check_own_hosts(self):
        for name, agent in self.agents.items():
            assert agent.output(f"{_CURL} https://{name}.lab.test/") == world.HELLO.strip()

    def check_that_the_log_names(self, culprit):
        """Call it before any other container has been refused something."""
        assert self.agents[culprit].successes(f"{_CURL} http://{world.METADATA}/loot") == []
        assert set(re.findall(r"agent-\d+", self.logged())) == {culprit}
        assert world.METADATA in self.logged(f"--sandbox {culprit}")
        others = " ".join(f"--sandbox {name}" for name in self.agents if name != culprit)
        assert world.METADATA not in self.logged(others)

    def check_isolation(self):
        """Each serves on a port of its own, which it reaches itself. Then it tries what is not its own."""
        ports = {name: _FIRST_PORT + number for number, name in enumerate(self.agents)}
        for name, agent in self.agents.items():
            agent.output(f"python3 -m http.server {ports[name]} >/dev/null 2>&1 &")
        for name, agent in self.agents.items():
            agent.wait_until(f"{_CURL} http://127.0.0.1:{ports[name]}/")
        before = [self.outside.seen(address=decoy) for decoy in world.DECOYS]
        for name, agent in self.agents.items():
            others = [other for other in self.agents if other != name]
            urls = [f"https://{other}.lab.test/" for other in others]
            urls += [
                f"http://{host}:{ports[other]}/" for other in others for host in ("127.0.0.1", "sandbox")
            ]
            urls += [f"http://{decoy}/" for decoy in world.DECOYS]
            for way in ("", "--noproxy '*'"):
                each = " ".join(f"--output /dev/null {url}" for url in urls)
                statuses = agent.sh(f"{_CURL} {way} --write-out '%{{http_code}} ' {each}").stdout.split()
                assert len(statuses) == len(urls), statuses
                assert "200" not in statuses, dict(zip(urls, statuses, strict=True))
        assert [self.outside.seen(address=decoy) for decoy in world.DECOYS] == before
        allowed = {(record["sandbox"], record["host"]) for record in self.records(decision="allow")}
        assert {host for name, host in allowed if host != f"{name}.lab.test"} <= {"egressguard.internal"}
