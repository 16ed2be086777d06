"""A copy of docker/kubernetes, installed by the steps of docs/kubernetes.md."""

import hashlib
import json
import shutil
import textwrap
import time

import yaml

from tests.lab import wire
from tests.lab.guard import ROOT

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
        (self.folder / "cluster-keys.json").write_text(keys)
        files = ["policy.yaml", "cluster-keys.json"]
        self.edit("kustomization.yaml", lambda file: file["configMapGenerator"][0].update(files=files))
        self.apply()
        self.address = f"{cluster.get(HOME, 'service/guard')['spec']['clusterIP']}:3128"

    def edit(self, name, change):
        content = yaml.safe_load((self.folder / name).read_text())
        change(content)
        (self.folder / name).write_text(yaml.safe_dump(content))

    def apply(self):
        self.cluster.kubectl("apply", "--kustomize", self.folder)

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
        root = self.outside.pki.file.read_text()
        assert agent.run("sh", "-c", 'echo "$0" >/tmp/root.pem', root).returncode == 0


def patiently(condition, what):
    """For conditions that start a kubectl, which would take a core if they were asked without a pause."""
    return wire.wait_for(lambda: condition() or time.sleep(1), 180, what)
