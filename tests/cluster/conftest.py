import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster import images
from tests.cluster.cluster import CACHE, Cluster, Outside
from tests.docker.engine import Engine


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("docker"))
    if not (CACHE / "valkey").is_dir():
        pytest.fail("run tests/cluster/prepare first, as `make test-cluster` does")
    # Finalizers run last to first, whatever fails.
    request.addfinalizer(engine.clean_up)
    # A socket's path must be short.
    folder = Path(tempfile.mkdtemp(prefix="cluster-"))
    request.addfinalizer(lambda: shutil.rmtree(folder))
    cluster = Cluster(folder)
    request.addfinalizer(cluster.stop)
    engine.import_base()
    built = images.build(engine)
    cluster.wait()
    cluster.load(built)
    yield cluster
    if request.session.testsfailed:
        print(cluster.report())
    cluster.assert_sealed()


@pytest.fixture(scope="session")
def outside(cluster):
    return Outside(cluster)
