"""Running a credential's `from_command`."""

import asyncio

import pytest

from egressguard.core.policy.secrets import Source
from egressguard.decrypt.secrets import store as secret_store
from egressguard.decrypt.secrets.reading import MissingSecret
from egressguard.decrypt.secrets.store import SecretStore

COUNTING = ("sh", "-c", "echo x >> runs; wc -l < runs")


@pytest.mark.parametrize(("ttl", "later", "known"), [(3600, b"1", (b"1",)), (0, b"2", (b"2", b"1"))])
def test_requests_share_a_run_until_its_ttl_is_over(tmp_path, ttl, later, known):
    store, source = SecretStore(tmp_path), Source(from_command=COUNTING, ttl=ttl)

    async def fetch():
        return [
            *await asyncio.gather(*(store.current(source) for _ in range(5))),
            await store.current(source),
        ]

    assert asyncio.run(fetch()) == [b"1"] * 5 + [later]
    assert store.known(source) == known


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("no-such-program",), "cannot be started"),
        (("true",), "not one line"),
        (("printf", "hunter2\\nmore"), "not one line"),
        (("yes", "hunter2"), "not one line"),
        (("sleep", "60"), "did not finish"),
    ],
)
def test_a_failure_names_its_cause_and_no_output(tmp_path, monkeypatch, command, cause):
    monkeypatch.setattr(secret_store, "_COMMAND_SECONDS", 0.1 if command[0] == "sleep" else 30)
    with pytest.raises(MissingSecret, match=cause) as caught:
        asyncio.run(SecretStore(tmp_path).current(Source(from_command=command)))
    assert "hunter2" not in str(caught.value)


def test_a_relative_folder_on_path_does_not_supply_the_command(tmp_path, monkeypatch):
    (tmp_path / "echo").write_text("#!/bin/sh\necho planted\n")
    (tmp_path / "echo").chmod(0o755)
    monkeypatch.setenv("PATH", ".::/usr/bin:/bin")
    assert asyncio.run(SecretStore(tmp_path).current(Source(from_command=("echo", "real")))) == b"real"
