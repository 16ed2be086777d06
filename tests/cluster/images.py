"""An image for each name in the manifests, built on Docker from docker/Dockerfile and a Debian base."""

from concurrent.futures import ThreadPoolExecutor

from tests.cluster.cluster import CACHE
from tests.docker import engine as docker_engine
from tests.lab.guard import ROOT


def build(engine):
    """Maps each name in the cluster to an image in Docker."""
    with ThreadPoolExecutor() as pool:
        guard, valkey = pool.map(lambda make: make(engine), (_guard, _valkey))
    return {
        "registry.example.com/egressguard:0.3.0": guard,
        "docker.io/library/python:3.13-slim": engine.base,
        "docker.io/valkey/valkey:9.1": valkey,
        "lab.test/pause:1": valkey,
    }


def _guard(engine):
    wheels = {"/wheels": docker_engine.CACHE / "wheels"}
    # To compile takes minutes, and tests/docker already tries the compiled image.
    base = engine.derive("python", wheels, "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels")
    tag = f"{engine.name}:guard"
    docker_engine.docker(
        *("build", "--network=none", "--force-rm", f"--file={ROOT}/docker/Dockerfile"),
        *(f"--build-arg=BASE={base}", "--build-arg=COMPILE=0", f"--tag={tag}", ROOT),
        timeout=900,
    )
    return tag


def _valkey(engine):
    """Its own command sleeps, so it also serves to hold each pod's namespaces."""
    settings = ["ENV PATH=/opt/valkey/bin:/usr/bin", 'CMD ["sleep", "infinity"]']
    return engine.derive("valkey", {"/opt/valkey": CACHE / "valkey"}, *settings)
