"""What users stored with a release still opens, whole. Each folder here is named for its commit.

The samples are never edited. Their token and their CA's key were made for this test, and protect nothing.
"""

import gzip
import json
import shutil
import ssl
from collections import Counter
from pathlib import Path

import pytest

from tests.lab import wire
from tests.lab.guard import CARRIERS
from tests.lab.lab import HELLO

SAMPLES = Path(__file__).parent / "6736382"
ENV = {"LLM_KEY": "not-a-real-key"}


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "stored")
    (tmp_path / "stored" / "ca-key.pem").chmod(0o600)
    return tmp_path / "stored"


def released_records():
    (rotated,) = SAMPLES.glob("*.gz")
    lines = gzip.decompress(rotated.read_bytes()) + (SAMPLES / "decisions.jsonl").read_bytes()
    return [json.loads(line) for line in lines.splitlines()]


def test_the_policy_decides_its_own_log_as_it_did(egressguard, stored):
    result = egressguard(
        "check", "--policy", stored / "policy.yaml", "--against", stored / "decisions.jsonl", env=ENV
    )
    assert (result.returncode, result.stdout) == (
        0,
        "Replayed 278 decisions: 0 newly refused, 0 newly allowed.\n",
    )


def test_the_log_is_read_whole(egressguard, stored):
    summary = json.loads(egressguard("log", "--log", stored / "decisions.jsonl", "--json").stdout)
    assert +Counter(summary["decisions"]) == Counter(
        r["decision"] for r in released_records() if "decision" in r
    )


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_guard_carries_on_with_the_policy_the_log_and_the_ca(start_guard, stored, carrier):
    files = {"policy_file": stored / "policy.yaml", "log": stored / "decisions.jsonl", "state": stored}
    guard = start_guard(None, carrier, env=ENV, **files)
    trusting = ssl.create_default_context(cafile=SAMPLES / "ca.pem")
    with trusting.wrap_socket(guard.tunnel("ro.wild.test:443"), server_hostname="ro.wild.test") as sock:
        assert wire.ask(sock, "GET", "/pub/x", "ro.wild.test").body == HELLO
        assert wire.ask(sock, "DELETE", "/pub/x", "ro.wild.test").reason == "method_not_allowed"
    wire.wait_for(lambda: guard.records("close", id=guard.records()[-1]["id"]))

    assert (stored / "ca-key.pem").read_bytes() == (SAMPLES / "ca-key.pem").read_bytes()
    assert guard.log_file.read_bytes().startswith((SAMPLES / "decisions.jsonl").read_bytes())
    released = {record["event"]: record for record in released_records()}
    assert guard.records("policy")[-1]["policy"] == released["policy"]["policy"]
    for event, record in released.items():
        assert guard.records(event)[-1].keys() >= record.keys()
