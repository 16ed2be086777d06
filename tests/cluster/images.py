"""An image for each name in the manifests, built on Docker from docker/Dockerfile and a Debian base."""

from tests.cluster.cluster import CACHE
from tests.docker import engine as docker_engine
from tests.lab.guard import ROOT


def build(engine):
    """Maps each name in the cluster to an image in Docker."""
    wheels = {"/wheels": docker_engine.CACHE / "wheels"}
    base = engine.derive("python", wheels, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")
    guard = f"{engine.name}:guard"
    docker_engine.docker(
        *("build", "--network=none", "--force-rm", f"--file={ROOT}/docker/Dockerfile"),
        *(f"--build-arg=BASE={base}", f"--tag={guard}", ROOT),
        timeout=900,
    )
    valkey = engine.derive("valkey", {"/opt/valkey": CACHE / "valkey"}, "ENV PATH=/opt/valkey/bin:/usr/bin")
    return {
        "registry.example.com/egressguard:0.1.0": guard,
        "docker.io/library/python:3.13-slim": engine.base,
        "docker.io/valkey/valkey:9.1": valkey,
        "lab.test/pause:1": engine.derive("pause", {}, 'CMD ["sleep", "infinity"]'),
    }
