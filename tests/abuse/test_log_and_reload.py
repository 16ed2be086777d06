"""A guard whose log is not read, whose policy never rests, or whose descriptors and threads are used up."""

import asyncio
import itertools
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from egressguard.config.settings import read_settings
from egressguard.serve.reload import PolicyFile
from tests.lab import wire
from tests.lab.lab import HELLO

POLICY = "allow: [a.test, good.test]"


@contextmanager
def repeating(step, pause):
    def work():
        for number in itertools.count():
            step(number)
            if stop.wait(pause):
                return

    stop = threading.Event()
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture(scope="module")
def shared_guard(start_module_guard):
    return start_module_guard(POLICY)


@pytest.fixture
def guard(shared_guard, lab):
    fresh = f"{os.urandom(4).hex()}.test"
    shared_guard.write_policy(f"allow: [a.test, good.test, {fresh}]")
    wire.wait_for(lambda: shared_guard.connect(f"{fresh}:443").status == 200)
    return shared_guard


def test_with_log_and_messages_unread_the_guard_refuses_revokes_recovers_and_stops(start_guard, tmp_path):
    def stall():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            os.set_blocking(pipe.fileno(), False)
            while pipe.write(b"\n" * 4096):
                pass
        assert guard.connect("good.test:443").outcome == (503, "log_unavailable")

    def recovered():
        with suppress(BlockingIOError):
            os.read(reader, 2**21)
        return guard.admin("/healthz")[0] == 200

    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    wrapper = ["sh", "-c", 'exec "$@" >"$0" 2>&1', tmp_path / "pipe"]
    guard = start_guard(POLICY, log="-", wrapper=wrapper, limit=["drain_timeout=0"])
    kept, revoked = guard.tls("good.test:443"), guard.tls("a.test:443")
    stall()
    assert (guard.admin("/healthz")[0], guard.admin("/livez")[0]) == (503, 200)
    guard.write_policy("allow: [good.test]")
    assert wire.read_to_end(revoked) == b""
    assert wire.ask(kept, "GET", "/", "good.test").body == HELLO

    wire.wait_for(recovered)
    assert guard.fetch("https://good.test/").body == HELLO
    stall()
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    os.close(reader)


@pytest.mark.parametrize("text", ["allow: [good.test, n{}.test]", "allow: [good.test]"])
def test_a_policy_that_is_replaced_again_and_again_loads(guard, text):
    sock = guard.tls("a.test:443")
    with repeating(lambda number: guard.write_policy(text.format(number)), 0.05):
        assert wire.read_to_end(sock) == b""
        assert guard.metric("egressguard_policy_valid") == 1


@pytest.mark.parametrize("unlink", [False, True], ids=["truncated", "made anew"])
def test_a_file_that_is_always_half_written_is_reported_and_never_applied(guard, unlink):
    def write_in_halves(_number):
        if unlink:
            guard.policy_file.unlink()
        with guard.policy_file.open("w") as file:
            file.write('allow: ["*.test"]\n')
            file.flush()
            time.sleep(0.03)
            file.write("deny: [c.test]\n")

    before = len(guard.records("policy"))
    with repeating(write_in_halves, 0):
        # A file made anew is finished before it is replaced, so that one may load, whole.
        record = wire.wait_for(lambda: guard.records("policy")[before:])[0]
        assert guard.connect("c.test:443").status == 403
        if not unlink:
            assert "keeps changing" in record["errors"][0]
            assert guard.metric("egressguard_policy_valid") == 0
    wire.wait_for(lambda: guard.connect("d.test:443").status == 200)
    wire.wait_for(lambda: guard.metric("egressguard_policy_valid") == 1)
    assert guard.connect("c.test:443").status == 403


def test_a_reload_needs_no_free_descriptor_and_no_thread_of_the_shared_pool(tmp_path):
    async def reload_starved():
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        policy_file.force()
        await policy_file.changed()
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 9, limits[1])
        )
        try:
            with repeating(take_descriptors, 0.001):
                for number in range(3):
                    (tmp_path / str(number)).replace(tmp_path / "policy")
                    policy = await asyncio.wait_for(policy_file.changed(), 30)
                    assert policy_file.error is None
                    assert [rule.label for rule in policy.rules] == [f"n{number}.test"]
                    assert policy_file.rule_labels == {f"n{number}.test", "deny c.test"}
        finally:
            release.set()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for descriptor in taken:
                os.close(descriptor)

    def take_descriptors(_number):
        loop.call_soon_threadsafe(take_all)

    def take_all():
        with suppress(OSError):
            while not release.is_set():
                taken.append(os.open(os.devnull, os.O_RDONLY))

    for name in ("policy", "0", "1", "2"):
        (tmp_path / name).write_text(f"allow: [n{name}.test]\ndeny: [c.test]")
    policy_file = PolicyFile(read_settings({"policy": tmp_path / "policy"}), lambda _: None)
    policy_file.load()
    release, taken, limits = threading.Event(), [], resource.getrlimit(resource.RLIMIT_NOFILE)
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(reload_starved())
    assert taken
