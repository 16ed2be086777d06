import subprocess
from functools import cache

import pytest

from tests.clients.programs import JAVA_SOURCE, Clients, variables_for
from tests.lab.programs import need


@pytest.fixture(scope="session")
def java_classes(tmp_path_factory):
    """A function, so that only Java's tests wait for the compiler."""

    @cache
    def compiled():
        folder = tmp_path_factory.mktemp("java")
        (folder / "Fetch.java").write_text(JAVA_SOURCE)
        subprocess.run([need("javac"), "-J-XX:TieredStopAtLevel=1", "Fetch.java"], cwd=folder, check=True)
        return folder

    return compiled


@pytest.fixture(scope="session")
def printed_for():
    return cache(variables_for)


@pytest.fixture
def clients_of(lab, tmp_path_factory, java_classes, printed_for):
    """clients_of(guard) gives real clients in a new home folder, with what `egressguard env` prints."""

    def make(guard, proxy=None):
        return Clients(lab, tmp_path_factory.mktemp("home"), printed_for(guard, proxy), java_classes)

    return make
