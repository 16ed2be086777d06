"""`egressguard run --image`, started in the network of the sealed world, so that its guard has no way out."""

import os
import subprocess

import pytest

from tests.docker import world
from tests.docker.engine import docker, inspect
from tests.lab.programs import need
from tests.sandbox.jail_lab import Jail


class Runs(Jail):
    """A user's home and project. The user is not root, but may use Docker."""

    def __init__(self, folder, engine, outside):
        if os.geteuid() != 0:
            pytest.skip("entering the network of the sealed world needs root")
        super().__init__(folder, user="user")
        self._enter = [need("nsenter"), f"--net=/proc/{inspect(outside.name)['State']['Pid']}/ns/net"]
        self.environment |= {
            "LAB_GROUPS": str(os.stat("/var/run/docker.sock").st_gid),
            "EGRESSGUARD_RELAY_IMAGE": engine.base,
            "EGRESSGUARD_DNS": world.DNS,
        }
        (folder / "root.pem").write_bytes(outside.root.read_bytes())
        self.environment["EGRESSGUARD_UPSTREAM_CA"] = str(folder / "root.pem")

    def as_user(self, *command):
        return [*self._enter, *super().as_user(*command)]

    def open(self, *flags, **options):
        """As for the jail, but the image needs only a shell."""
        return self.launch(*flags, "--", "sh", **options)

    def sh(self, script):
        """Its standard error is part of its output."""
        self.process.stdin.write(f'(\n{script}\n) </dev/null 2>&1; printf "\\nstatus=%s\\n" $?\n')
        self.process.stdin.flush()
        output = ""
        while not (line := self.process.stdout.readline()).startswith("status="):
            assert line, f"the container has ended:\n{self.messages}"
            output += line
        return subprocess.CompletedProcess(script, int(line.removeprefix("status=")), output, "")

    def containers(self):
        """The names of those whose runs have not cleaned up."""
        folders = self.log.parent.glob("container-*")
        return [f"egressguard-{folder.name.removeprefix('container-')}" for folder in folders]


def existing(*names):
    listed = docker("ps", "--all", "--format={{.Names}}").stdout.split()
    return [each for each in listed if each.startswith(names)]
