"""Each test here has a well-behaved client running beside the abuse, which must keep being served."""

import resource
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab import wire
from tests.lab.lab import HELLO


@pytest.fixture(autouse=True)
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 8192:
        pytest.skip("the hard limit on open files is under 8,192")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192), hard))


@pytest.fixture
def bystander(lab):
    @contextmanager
    def beside(guard, *, new_connections=True, address=None):
        """Fetches from good.test over one kept tunnel and, unless told not to, over new connections."""
        served, failures, stop = [], [], threading.Event()
        context = lab.pki.client_context()

        def open_tunnel():
            sock = wire.connect(address or guard.port, 30)
            assert wire.ask(sock, "CONNECT", "good.test:443", None).status == 200
            return context.wrap_socket(sock, server_hostname="good.test")

        def work(kept):
            try:
                while not stop.wait(0.05):
                    assert wire.ask(kept, "GET", "/", "good.test").body == HELLO
                    if new_connections:
                        with open_tunnel() as fresh, wire.connect(address or guard.port, 30) as plain:
                            assert wire.ask(fresh, "GET", "/", "good.test").body == HELLO
                            assert wire.ask(plain, "GET", "http://good.test/", "good.test").body == HELLO
                    served.append(True)
            except Exception as error:
                failures.append(error)

        def is_served():
            """Waits for two more rounds, one of which is then wholly within the abuse."""
            before = len(served)
            wire.wait_for(lambda: failures or len(served) >= before + 2, 60)
            return not failures

        with open_tunnel() as kept:
            thread = threading.Thread(target=work, args=(kept,))
            thread.start()
            try:
                yield is_served
                is_served()
            finally:
                stop.set()
                thread.join()
        assert failures == []
        assert "Traceback" not in guard.output, guard.output

    return beside


@pytest.fixture
def descriptors():
    return lambda guard: len(list(Path(f"/proc/{guard.serving_pid}/fd").iterdir()))
