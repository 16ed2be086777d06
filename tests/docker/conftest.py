import pytest

from tests.docker.engine import Engine, World
from tests.docker.stack import POLICY, Stack


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("docker"))
    try:
        engine.import_base()
        yield engine
    finally:
        engine.clean_up()


@pytest.fixture(scope="session")
def outside(engine):
    """All that lies beyond the guard."""
    return World(engine)


@pytest.fixture(scope="session")
def whole_stack(engine, outside):
    stack = Stack(engine, "stack", outside)
    stack.build()
    stack.up()
    return stack


@pytest.fixture
def stack(whole_stack):
    whole_stack.set_policy(POLICY)
    return whole_stack
