import asyncio
import gzip
import json
import multiprocessing
import os
import subprocess
import sys

import pytest

from egressguard.log import rotation
from egressguard.log.keys import name_of
from egressguard.log.reader import LogReader
from egressguard.log.record import encode, event_record
from egressguard.log.verification import verify
from egressguard.log.writer import DecisionLog


def all_records(path):
    """What was written by `write`, without its place in the chain."""
    return [
        {name: value for name, value in record.items() if name not in ("writer", "seq", "prev")}
        for record in with_own_records(path)
        if "signature" not in record
    ]


def with_own_records(path):
    files = [*rotation.rotated_files(path), path]
    contents = (gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files)
    return [json.loads(line) for content in contents for line in content.splitlines() if line]


def test_a_line_is_printable_ascii_whatever_a_client_sent():
    text = "\x1b[2J\x7f\x9b\u202e\n\udcff é"
    for sample in (text, *text):
        line = encode({"asked": sample})
        assert line.decode("ascii").removesuffix("\n").isprintable()
        assert json.loads(line) == {"asked": sample}


@pytest.mark.parametrize("name", [".bashrc", ".bash_aliases", "other.log"])
def test_a_link_to_what_is_no_log_is_not_written_through(tmp_path, name):
    for each in (".bashrc", "other.log"):
        (tmp_path / each).write_text("mine\n")
    (link := tmp_path / "out").symlink_to(name)
    with pytest.raises(OSError, match="which is no log"):
        DecisionLog(link, 10**6, None)
    assert {path.read_text() for path in tmp_path.iterdir() if path != link} == {"mine\n"}


def test_a_link_to_a_log_or_to_standard_output_is_followed(tmp_path):
    DecisionLog(tmp_path / "old", 10**6, None).write({"n": 0})
    for number, name in enumerate(("old", "new.jsonl"), 1):
        (link := tmp_path / f"link{number}").symlink_to(name)
        assert DecisionLog(link, 10**6, None).write({"n": number})
    assert [record["n"] for name in ("old", "new.jsonl") for record in all_records(tmp_path / name)] == [
        0,
        1,
        2,
    ]
    (link := tmp_path / "link").symlink_to("/dev/stdout")
    program = "from egressguard.log.writer import *\n"
    program += f"DecisionLog(Path({str(link)!r}), 10**6, None).write(dict(n=3))"
    with (tmp_path / "output").open("w") as output:
        subprocess.run([sys.executable, "-c", program], stdout=output, check=True)
    assert '"n":3' in (tmp_path / "output").read_text()


def test_a_torn_last_line_does_not_swallow_the_next_record(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b'{"v":1,"ti')
    assert DecisionLog(path, 10**6, None).write({"n": 1})
    torn, start, record = path.read_bytes().splitlines()
    assert (torn, json.loads(start)["event"], json.loads(record)["n"]) == (b'{"v":1,"ti', "start", 1)


def test_records_follow_the_path_when_the_file_is_moved_or_deleted(tmp_path):
    path = tmp_path / "log"
    log = DecisionLog(path, 10**6, None)
    for number, change in enumerate([lambda: path.rename(tmp_path / "log.1"), path.unlink]):
        change()
        log.probe()
        log.write({"n": number})
        assert all_records(path) == [{"n": number}]


def test_past_the_budget_the_oldest_file_goes_and_a_record_says_which(tmp_path):
    path = tmp_path / "log"
    log = DecisionLog(path, 5000, 8000)
    for number in range(400):
        log.write({"n": number, "noise": hash(str(number))})
    oldest = rotation.rotated_files(path)[0].name
    asyncio.run(log.tidy())
    records = with_own_records(path)
    numbers = [record["n"] for record in records if "n" in record]
    assert numbers == list(range(numbers[0], 400)) and numbers[0] > 0
    assert next(record for record in records if "file" in record)["file"] == f"{oldest}.gz"


def on_disk(path):
    return sum(file.stat().st_size for file in (*rotation.rotated_files(path), path))


def fill(log, *idle):
    for _ in range(60):
        for _ in range(20):
            log.write(event_record("test", noise=os.urandom(100).hex()))
        for each in idle:
            each.probe()
        asyncio.run(log.tidy())


@pytest.mark.parametrize("rotate_at", [10_000, 10**8])
def test_the_budget_holds_beside_a_writer_that_has_written_nothing(tmp_path, rotate_at):
    path = tmp_path / "log"
    log, idle = (DecisionLog(path, rotate_at, 60_000, tmp_path / "state") for _ in range(2))
    fill(log, idle)
    assert 20_000 < on_disk(path) <= 60_000
    idle.write(event_record("test"))
    assert verify(LogReader(path), [name_of(log.key.public_key())]).problems == []


def test_the_budget_holds_beside_a_stopped_writer_whose_chain_then_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(rotation, "_LET_GO_SECONDS", 0)
    path = tmp_path / "log"
    log, stopped = (DecisionLog(path, 10_000, 60_000, tmp_path / "state") for _ in range(2))
    stopped.write(event_record("test"))
    fill(log)
    assert on_disk(path) <= 60_000
    stopped.write(event_record("test"))
    assert verify(LogReader(path), [name_of(log.key.public_key())]).problems == []
    log.close()


def write_and_tidy(path, writer):
    log = DecisionLog(path, 20_000, None)
    for number in range(3000):
        assert log.write(event_record("test", guard=writer, n=number))
        if number % 200 == 0:
            asyncio.run(log.tidy())


def test_several_guards_share_a_file_through_rotation_and_lose_nothing(tmp_path):
    path = tmp_path / "log"
    context = multiprocessing.get_context("spawn")
    writers = [context.Process(target=write_and_tidy, args=(path, writer)) for writer in range(3)]
    for process in writers:
        process.start()
    for process in writers:
        process.join()
    assert [process.exitcode for process in writers] == [0, 0, 0]
    assert sorted((r["guard"], r["n"]) for r in all_records(path)) == [
        (w, n) for w in range(3) for n in range(3000)
    ]
    assert any(file.suffix == ".gz" for file in rotation.rotated_files(path))


def test_links_planted_beside_the_log_are_not_followed(tmp_path):
    path, secret = tmp_path / "log", tmp_path / "secret"
    secret.write_text("key")
    (tmp_path / "log.20200101T000000.000000Z").symlink_to(secret)
    (tmp_path / "log.20210101T000000.000000Z").write_text("{}\n")
    (tmp_path / ".log.20210101T000000.000000Z.partial").symlink_to(secret)
    assert rotation.compress(path)
    assert secret.read_text() == "key"
    assert [gzip.decompress(file.read_bytes()) for file in tmp_path.glob("*.gz")] == [b"{}\n"]
