"""All that runs in the lab's world."""

from tests.lab import network
from tests.lab.dns_server import DnsServer
from tests.lab.origin import Origin
from tests.lab.servers import Pki, TcpServer

HELLO = b"hello from the origin\n"
LOOT = b"the decoy was reached\n"


class Lab:
    def __init__(self, folder):
        network.assert_sealed()
        self.pki = Pki(folder)
        self.dns = DnsServer()
        self.origin = Origin(self.pki, network.ORIGINS, HELLO)
        self.decoy = Origin(self.pki, network.DECOYS, LOOT)
        self._servers = []

    def serve(self, handle, address=network.PUBLIC, port=0):
        """A TCP server in the world, until the test ends."""
        self._servers.append(TcpServer(handle, address, port))
        return self._servers[-1]

    def reset(self):
        while self._servers:
            self._servers.pop().close()
        self.origin.reset()
        self.decoy.reset()
        self.dns.records.clear()
        self.dns.queries.clear()
        self.dns.ttl = 60
