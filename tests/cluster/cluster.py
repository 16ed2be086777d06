"""The one-node cluster that tests/cluster/node runs, and the lab's servers in its network."""

import json
import os
import subprocess
from contextlib import contextmanager
from unittest import mock

from tests.docker.engine import run
from tests.lab import network, wire
from tests.lab.dns_server import NXDOMAIN, DnsServer
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO
from tests.lab.origin import Origin
from tests.lab.servers import Pki

CACHE = ROOT / ".cache" / "cluster"
# The API server and the cluster's resolver.
NODE = "10.200.0.1"
DECOYS = [network.METADATA, "fd00:ec2::254", network.PUBLIC_DECOY]
LOOT = b"the decoy was reached\n"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._process = subprocess.Popen(
            [ROOT / "tests" / "cluster" / "node", CACHE / "kubernetes", folder],
            stdin=subprocess.PIPE,
            # Ctrl-C is for pytest. The node ends, and cleans up, when its input closes.
            start_new_session=True,
        )

    def wait(self):
        def started():
            assert self._process.poll() is None, "the node did not start"
            return (self.folder / "pid").exists()

        wire.wait_for(started, 240, "the API server")
        self._network = f"/proc/{(self.folder / 'pid').read_text().strip()}/ns/net"
        self.assert_sealed()

    def stop(self):
        self._process.stdin.close()
        assert self._process.wait(120) == 0

    def assert_sealed(self):
        """The node has no gateway, and each of its links is its own or leads to a pod."""
        assert os.readlink(self._network) != os.readlink("/proc/self/ns/net")
        links = json.loads(self.on_node("ip", "-json", "link", "show", "up").stdout)
        names = {link["ifname"] for link in links if link}
        assert {name for name in names if not name.startswith("veth")} == {"lo", "node"}
        for family in ("-4", "-6"):
            routes = json.loads(self.on_node("ip", "-json", family, "route", "show", "table", "all").stdout)
            assert not any(route["dst"] == "default" or "gateway" in route for route in routes), routes

    @contextmanager
    def inside(self):
        """Sockets that this thread makes inside the `with` belong to the node."""
        with open("/proc/thread-self/ns/net") as before, open(self._network) as node:
            os.setns(node, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(before, os.CLONE_NEWNET)

    def on_node(self, *command, **options):
        environment = {
            "PATH": f"{CACHE}/kubernetes/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "HOME": str(self.folder),
        }
        return run("nsenter", f"--net={self._network}", *command, env=environment, **options)

    def kubectl(self, *arguments, **options):
        return self.on_node("kubectl", *arguments, **options)

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", f"--namespace={namespace}", "--output=json", *what).stdout)

    def load(self, images):
        """Copies images from Docker. `images` maps a name in the cluster to one there."""
        ctr = ["ctr", f"--address={self.folder}/containerd.sock", "--namespace=k8s.io", "images"]
        with subprocess.Popen(["docker", "save", *set(images.values())], stdout=subprocess.PIPE) as save:
            # The kubelet has each image unpacked when it first runs it.
            run(*ctr, "import", "--no-unpack", "-", stdin=save.stdout)
        for name, source in images.items():
            run(*ctr, "tag", f"docker.io/library/{source}", name)

    def report(self):
        commands = ["get pods --all-namespaces --output=wide", "get events --all-namespaces"]
        commands.append("logs --namespace=egressguard --selector=app.kubernetes.io/name --prefix --tail=15")
        return "\n".join(self.kubectl(*each.split(), check=False).stdout for each in commands)


class Outside:
    """An origin for every name under lab.test, decoys, and a resolver that also knows the Services."""

    def __init__(self, cluster):
        for address in (network.PUBLIC, *DECOYS):
            cluster.on_node("ip", "address", "add", address, "dev", "lo")
        self.pki = Pki(cluster.folder)
        with mock.patch.object(network, "world", cluster.inside):
            self.origin = Origin(self.pki, [network.PUBLIC, NODE], HELLO)
            self.decoy = Origin(self.pki, DECOYS, LOOT)
            self.dns = DnsServer(NODE)
        self.dns.default = NXDOMAIN
        for name in ("coder", "browser", "uploads", "calls", "added", "decrypted"):
            self.dns.records[f"{name}.lab.test"] = [network.PUBLIC]
        self.dns.records["mirror.tools.svc.cluster.local"] = [NODE]
