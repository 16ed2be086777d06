"""What tests of tokens and stores share: a signing key, and a real Valkey or Redis server."""

import base64
import subprocess
from contextlib import suppress
from datetime import timedelta

from egressguard.tokens.keys import new_key_pair
from egressguard.tokens.signing import token
from tests.lab import network, wire
from tests.lab.guard import ROOT

# .ci/install-clients puts them there.
STORE_SERVERS = {
    "valkey": ROOT / ".cache/clients/valkey/bin/valkey-server",
    "redis": ROOT / ".cache/clients/servers/bin/redis-server",
}


def login(password):
    return {"Proxy-Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


class Issuer:
    def __init__(self, folder, name="evals.key.pub"):
        self.private, public = new_key_pair()
        self.file = folder / name
        self.file.write_bytes(public)

    def token(self, sandbox, *allow, client="evals", seconds=3600, **claims):
        lifetime = timedelta(seconds=seconds)
        return token(self.private, client=client, sandbox=sandbox, lifetime=lifetime, allow=allow, **claims)

    def login(self, sandbox, *allow, **more):
        return login(self.token(sandbox, *allow, **more))


class StoreServer:
    """On the lab's loopback. It saves a snapshot only when told to."""

    PASSWORD = "store-password"

    def __init__(self, program, folder):
        self.port = network.free_port()
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}/0"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder]
        self._command += ["--save", "", "--requirepass", self.PASSWORD]
        self.process = None

    def start(self):
        def answers():
            with suppress(OSError):
                return self.ask("PING") == "+PONG"

        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wire.wait_for(answers, 30, "the store to start")
        return self

    def ask(self, command):
        """The first line of the answer."""
        with wire.connect(self.port) as sock, sock.makefile() as lines:
            sock.sendall(f"AUTH {self.PASSWORD}\r\n{command}\r\n".encode())
            lines.readline()
            return lines.readline().strip()

    def kill(self):
        self.process.kill()
        self.process.wait()
