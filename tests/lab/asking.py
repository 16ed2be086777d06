"""A person at another terminal, and requests that a guard with --ask is holding."""

import json

from click.testing import CliRunner

from egressguard.cli.main import egressguard
from tests.lab import wire


def person(guard, *arguments):
    return CliRunner().invoke(egressguard, [*map(str, arguments), "--state", str(guard.flags["state"])])


def questions(guard):
    result = person(guard, "asks", "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def question_about(guard, host, waiting=1):
    def found():
        return [each for each in questions(guard) if each["host"] == host and each["waiting"] >= waiting]

    return wire.wait_for(found, what=f"a question about {host}")[0]


def send_get(guard, host, sock=None):
    """The reply is left to be read."""
    sock = sock or guard.socket()
    sock.sendall(wire.head("GET", f"http://{host}/", host))
    return sock


def held_get(guard, host):
    sock = send_get(guard, host)
    question_about(guard, host.partition(":")[0])
    return sock


def held_tunnel(guard, host, port=80):
    sock = guard.socket()
    sock.sendall(wire.head("CONNECT", f"{host}:{port}", f"{host}:{port}"))
    question_about(guard, host)
    return sock
