import bz2
import gzip
import lzma
import os
import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressguard.log import rotation
from egressguard.log.parsing import CloseRecord, DecisionRecord, LoadRecord, Parser
from egressguard.log.reader import LogError, LogReader
from egressguard.log.record import encode
from egressguard.log.writer import DecisionLog
from tests.review.logs import SAMPLE, close, lines, refusal


def named(*hosts):
    return lines(refusal(host) for host in hosts)


def hosts_of(batches):
    return [record.host for batch in batches for record in batch]


def news(batches):
    """What a follower has before it would wait."""
    return hosts_of(iter(lambda: next(batches), []))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "decisions.jsonl"


def read(log, content=None):
    if content is not None:
        log.write_bytes(content)
    reader = LogReader(log)
    return hosts_of(reader.read()), reader.bad_lines


def test_the_log_of_the_first_release_opens():
    reader = LogReader(SAMPLE)
    records = [record for batch in reader.read() for record in batch]
    kinds = [type(record) for record in records]
    assert [kinds.count(kind) for kind in (DecisionRecord, CloseRecord, LoadRecord)] == [19, 7, 3]
    assert (reader.bad_lines, reader.done) == (0, reader.total)


@pytest.mark.parametrize(
    "line",
    [
        b"not json",
        b"[1]",
        b"null",
        b'{"event": []}',
        b"{}",
        b"\xff\xfe\x00",
        b"[" * 100_000,
        b"x" * 3_000_000,
        encode(refusal("x"))[:-30],
        encode(refusal(5)),
        encode(refusal("x", "443")),
        encode(refusal("x", True)),
        encode(refusal("x", 70000)),
        encode(refusal("x", addresses=[{}])),
        encode(refusal("x", decision=None)),
        encode(refusal("x", time="yesterday")),
        encode(refusal("x", time=5)),
        encode(close("1", -1)),
        encode(close("1", 10**400)),
    ],
    ids=lambda line: ascii(line[-30:]),
)
def test_a_bad_line_is_counted_and_its_neighbours_are_read(log, line):
    assert read(log, named("a") + line.rstrip() + b"\n" + named("b")) == (["a", "b"], 1)


@pytest.mark.parametrize(
    "wreck", [named("torn")[:cut] for cut in (1, 4, 5, 60, -2)] + [bytes(2_000_000)], ids=len
)
def test_a_whole_record_behind_a_torn_one_is_kept(log, wreck):
    assert read(log, named("a") + wreck + named("b")) == (["a", "b"], 1)


def test_a_client_cannot_plant_a_record_in_a_line_that_is_then_torn(log):
    planted = encode(refusal("x", path=named("forged").decode().strip()))[:-3]
    assert read(log, planted + named("b")) == (["b"], 1)


def test_unknown_fields_and_events_are_passed_over(log):
    later = [refusal("a", v=2, colour={"x": [1]}), {"v": 2, "event": "weather", "host": 5}]
    assert read(log, lines(later)) == (["a"], 0)


def test_odd_text_does_not_hide_a_record(log):
    assert read(log, lines([refusal("a", detail="\udc80"), refusal("b", method="M" * 70_000)])) == (
        ["a", "b"],
        0,
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\r\n\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"".join(b"guard-1  | " + line for line in data.splitlines(True)),
        gzip.compress,
        bz2.compress,
        lzma.compress,
    ],
)
def test_a_log_as_other_tools_save_it(log, save):
    assert read(log, save(named("a", "b"))) == (["a", "b"], 0)


@settings(max_examples=150)
@given(st.integers(0, 400), st.integers(0, 20), st.binary(max_size=8))
def test_no_mutation_crashes_the_parser_or_costs_the_next_record(at, removed, added):
    line = SAMPLE.read_bytes().splitlines()[1]
    records = Parser().parse(line[:at] + added + line[at + removed :] + b"\n" + named("next"))
    assert records[-1].host == "next"


def test_rotated_files_are_read_oldest_first_and_once(log):
    for suffix, content in {
        ".10.gz": gzip.compress(named("a")),
        ".2.xz": lzma.compress(named("b")),
        ".1": named("c"),
        "-20260101.gz": gzip.compress(named("d")),
        ".20260201T000000.000000Z.gz": gzip.compress(named("e")),
        ".20260202T000000.000000Z": named("f"),
        ".20260202T000000.000000Z.gz": gzip.compress(named("f")),
        ".bak": named("unrelated"),
    }.items():
        log.with_name(log.name + suffix).write_bytes(content)
    assert read(log) == (list("abcdef"), 0)
    assert read(log, named("g")) == (list("abcdefg"), 0)


def test_a_file_that_is_compressed_while_we_read_is_not_lost(log):
    rotation.rotated_name(log).write_bytes(named("a"))
    log.write_bytes(named("b"))
    reader = LogReader(log)
    log.rename(rotation.rotated_name(log))
    rotation.compress(log)
    assert hosts_of(reader.read()) == ["a", "b"]


def test_a_cut_archive_gives_what_it_holds_and_is_reported(log):
    names = [f"host{number}" for number in range(5000)]
    packed = gzip.compress(named(*names))
    log.with_name(f"{log.name}.1.gz").write_bytes(packed[: len(packed) // 2])
    log.with_name(f"{log.name}.2.zst").write_bytes(b"\x28\xb5\x2f\xfd....")
    log.write_bytes(named("last"))
    reader = LogReader(log)
    *found, last = hosts_of(reader.read())
    assert (found, last) == (names[: len(found)], "last")
    assert len(found) > 1000
    assert "zstdcat" in reader.damaged.pop(f"{log.name}.2.zst")
    assert list(reader.damaged) == [f"{log.name}.1.gz"]


def test_files_from_before_since_are_not_opened(log):
    old = log.with_name(f"{log.name}.1")
    old.write_bytes(named("old"))
    os.utime(old, (0, 0))
    log.write_bytes(named("new"))
    assert hosts_of(LogReader(log, datetime(2020, 1, 1, tzinfo=UTC).timestamp()).read()) == ["new"]


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), (".", "Is a directory")])
def test_no_log_is_an_error_that_names_the_cause(tmp_path, name, cause):
    with pytest.raises(LogError, match=cause):
        LogReader(tmp_path / name)


def test_following_waits_for_the_rest_of_a_line(log):
    line = named("b")
    log.write_bytes(named("a") + line[:50])
    reader = LogReader(log)
    batches = reader.follow()
    assert news(batches) == ["a"]
    with log.open("ab") as file:
        file.write(line[50:])
    assert (news(batches), news(batches), reader.bad_lines) == (["b"], [], 0)


@pytest.mark.parametrize("between_looks", [1, 7, 300])
def test_following_the_real_writer_loses_and_repeats_nothing(log, between_looks):
    writer = DecisionLog(log, 5000, None)
    batches, seen = LogReader(log).follow(), []
    names = [f"host{number}" for number in range(600)]
    for number, name in enumerate(names):
        writer.write(refusal(name))
        if number % between_looks == 0:
            rotation.compress(log)
            seen += news(batches)
    writer.close()
    assert seen + news(batches) == names
    assert len(rotation.rotated_files(log)) > 10


@pytest.mark.parametrize("move_aside", [shutil.move, shutil.copy], ids=["create", "copytruncate"])
def test_following_logrotate(log, move_aside):
    log.write_bytes(named("a"))
    batches = LogReader(log).follow()
    assert news(batches) == ["a"]
    move_aside(log, log.with_name(f"{log.name}.1"))
    assert news(batches) == []
    log.write_bytes(named("b", "c"))
    assert news(batches) == ["b", "c"]
