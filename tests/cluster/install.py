"""A copy of docker/kubernetes, installed by the steps of docs/kubernetes.md."""

import hashlib
import json
import secrets
import shutil
import subprocess
import textwrap
import time

import yaml

from tests.lab import wire
from tests.lab.guard import BIN, ROOT, clean_environment

HOME = "egressguard"
GUARDS = "--selector=app.kubernetes.io/name=egressguard"


class Agent:
    """A pod made from agent.yaml."""

    def __init__(self, cluster, namespace, name):
        self.cluster, self.namespace, self.name = cluster, namespace, name

    def run(self, *command, container="agent", **options):
        place = [f"--namespace={self.namespace}", f"--container={container}", self.name]
        return self.cluster.kubectl("exec", *place, "--", *command, check=False, **options)

    def curl(self, *arguments):
        """With nothing but the variables of the manifest, and the lab's root."""
        return self.run("curl", "-sS", "--max-time", "30", "--cacert", "/tmp/root.pem", *arguments)

    def trust(self, file):
        assert self.run("sh", "-c", 'echo "$0" >>/tmp/root.pem', file.read_text()).returncode == 0

    def proxy_url(self, address, client):
        return f"http://pod:{self.token(client)}@{address}"

    def token(self, client):
        """Another token of this pod's service account, for requests that go round the relay."""
        arguments = [f"--namespace={self.namespace}", f"--audience=egressguard:{client}"]
        return self.cluster.kubectl("create", "token", self.name, *arguments).stdout.strip()


class Install:
    def __init__(self, cluster, outside, policy):
        self.cluster, self.outside = cluster, outside
        self.folder = cluster.folder / "manifests"
        shutil.copytree(ROOT / "docker" / "kubernetes", self.folder)
        (self.folder / "policy.yaml").write_text(textwrap.dedent(policy))
        keys = cluster.kubectl("get", "--raw", "/openid/v1/jwks").stdout
        (self.folder / "cluster.jwks").write_text(keys)
        files = ["policy.yaml", "cluster.jwks"]
        self.edit("kustomization.yaml", lambda file: file["configMapGenerator"][0].update(files=files))
        self.apply()
        self.address = f"{cluster.get(HOME, 'service/guard')['spec']['clusterIP']}:3128"

    def edit(self, name, change):
        content = yaml.safe_load((self.folder / name).read_text())
        change(content)
        (self.folder / name).write_text(yaml.safe_dump(content))

    def apply(self):
        self.cluster.kubectl("apply", "--kustomize", self.folder)

    def add_components(self):
        """The store and the shared CA. Returns the CA's public folder."""
        self.kubectl("create", "secret", "generic", "store", f"--from-literal=password={secrets.token_hex()}")
        self._add_volume()
        state = self._make_ca()
        self.kubectl("create", "secret", "generic", "ca", f"--from-file={state}/ca-key.pem")
        shutil.copy(self.outside.pki.file, self.folder / "root.pem")
        variable = {"name": "EGRESSGUARD_UPSTREAM_CA", "value": "/etc/egressguard/root.pem"}
        patch = [{"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": variable}]

        def change(file):
            file["components"] = ["store", "decryption"]
            file["configMapGenerator"][0]["files"].append("root.pem")
            file["patches"] = [
                {"target": {"kind": "Deployment", "name": "guard"}, "patch": json.dumps(patch)}
            ]

        self.edit("kustomization.yaml", change)
        self.apply()
        address = self.cluster.get(HOME, "service/store")["spec"]["clusterIP"]
        self.outside.dns.records[f"store.{HOME}.svc.cluster.local"] = [address]
        self.kubectl("rollout", "status", "deployment/store", "--timeout=240s")
        self.wait_for_guards()
        return state / "public"

    def _add_volume(self):
        """Other clusters have a storage class that makes one."""
        (path := self.cluster.folder / "volume").mkdir()
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec}
        self.kubectl("apply", "--filename=-", input=json.dumps(volume))

    def _make_ca(self):
        state = self.cluster.folder / "ca"
        command = [BIN / "egressguard", "serve", f"--policy={self.folder}/policy.yaml", f"--state={state}"]
        with self.cluster.inside():
            guard = subprocess.Popen(command, env=clean_environment(self.cluster.folder))
        with guard:
            try:
                wire.wait_for((state / "public" / "ca.pem").exists, 120, "the CA")
            finally:
                guard.terminate()
        return state

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={HOME}", *arguments, **options)

    def guards(self):
        """Maps the name of each guard's pod, including one that is stopping, to its address."""
        pods = self.cluster.get(HOME, "pods", GUARDS)["items"]
        return {pod["metadata"]["name"]: pod["status"].get("podIP") for pod in pods}

    def wait_for_guards(self):
        self.kubectl("rollout", "status", "deployment/guard", "--timeout=240s")
        patiently(lambda: len(self.guards()) == 2, "the old guards to go")

    def records(self, event="decision", **wanted):
        lines = self.kubectl("logs", GUARDS, "--tail=-1").stdout.splitlines()
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if (wanted | {"event": event}).items() <= record.items()]

    def set_policy(self, text):
        text = textwrap.dedent(text)
        (self.folder / "policy.yaml").write_text(text)
        self.apply()
        loaded = {"result": "loaded", "file_sha256": hashlib.sha256(text.encode()).hexdigest()}
        patiently(lambda: len(self.records("policy", **loaded)) >= 2, "both guards to load the policy")

    def add_namespace(self, name):
        self.edit("agents/kustomization.yaml", lambda file: file.update(namespace=name))
        self.cluster.kubectl("apply", "--kustomize", self.folder / "agents")
        literal = f"--from-literal=address={self.address}"
        self.cluster.kubectl("create", "configmap", "guard", f"--namespace={name}", literal)

    def add_agent(self, namespace, name, client):
        """With a service account of the same name, and a token for `client`."""
        self.cluster.kubectl("create", "serviceaccount", name, f"--namespace={namespace}")
        text = (self.folder / "agent.yaml").read_text()
        pod = yaml.safe_load(text.replace("egressguard:agents", f"egressguard:{client}"))
        pod["metadata"] |= {"name": name, "namespace": namespace}
        pod["spec"]["serviceAccountName"] = name
        self.cluster.kubectl("apply", "--filename=-", input=yaml.safe_dump(pod))
        return Agent(self.cluster, namespace, name)

    def wait_for_agent(self, agent):
        place = [f"--namespace={agent.namespace}", f"pod/{agent.name}"]
        self.cluster.kubectl("wait", *place, "--for=condition=Ready", "--timeout=240s")
        agent.trust(self.outside.pki.file)


def patiently(condition, what):
    """For conditions that start a kubectl, which would take a core if they were asked without a pause."""
    return wire.wait_for(lambda: condition() or time.sleep(1), 180, what)
