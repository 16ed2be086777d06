"""`log --verify` on logs that the real writer made: untouched, tampered with, and after mishaps."""

import asyncio
import fcntl
import gzip
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from egressguard.cli.main import egressguard
from egressguard.log import rotation, writer
from egressguard.log.chain import Chain
from egressguard.log.reader import LogReader
from egressguard.log.record import encode
from egressguard.log.writer import DecisionLog
from tests.lab import wire
from tests.review.logs import HOSTILE, SAMPLE, refusal

NAME = "decisions.jsonl"
# Written and rotated by release 0.1, before chains. Never remake it.
RELEASED = Path(__file__).with_name("released")


def invoke(folder, *flags, **options):
    arguments = ["log", "--verify", "--log", folder / NAME, "--state", folder / "state", *flags]
    return CliRunner().invoke(egressguard, list(map(str, arguments)), catch_exceptions=False, **options)


def verify(folder, *flags, **options):
    result = invoke(folder, "--json", *flags, **options)
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["ok"])
    return report


def passes(folder, *flags, **options):
    report = verify(folder, *flags, **options)
    assert report["problems"] == []
    return report


def open_log(folder, rotate_at=10**9, budget=None):
    return DecisionLog(folder / NAME, rotate_at, budget, folder / "state")


def write_one_guard(folder, count=3):
    log = open_log(folder)
    for number in range(count):
        log.write(refusal(f"h{number}.test"))
    log.close()


def write_history(folder, seed, budget):
    """Guards come and go, up to three at a time, and seal, rotate and tidy at random."""
    chance, logs = random.Random(seed), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SEAL_SECONDS", 0)
        for number in range(250):
            if not logs or (len(logs) < 3 and chance.random() < 0.05):
                logs.append(open_log(folder, 10_000, budget))
            log, step = chance.choice(logs), chance.random()
            log.write(refusal(f"h{number}.test", detail=chance.choice([*HOSTILE, '{"v":1},"writer":"'])))
            if step < 0.03:
                logs.remove(log)
                log.close()
            elif step < 0.15:
                for each in logs:
                    each.probe()
                asyncio.run(log.tidy())
    for log in logs:
        log.close()


def files_of(folder):
    return [*rotation.rotated_files(folder / NAME), folder / NAME]


def load(folder):
    """Each line, with its file."""
    return [
        (file, line)
        for file in files_of(folder)
        for line in (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()).splitlines()
    ]


def save(folder, lines):
    for file in files_of(folder):
        content = b"".join(line + b"\n" for place, line in lines if place == file)
        file.write_bytes(gzip.compress(content, 1) if file.suffix == ".gz" else content)


@pytest.fixture(scope="module", params=[(1, None), (2, 15_000), (3, 15_000)], ids=str)
def history(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    write_history(folder, *request.param)
    lines, report = load(folder), passes(folder)
    assert report["writers"] > 1 and len(files_of(folder)) > 2 and not report["without_stop"]
    assert any(b'"deleted"' in line for _, line in lines) == bool(request.param[1])
    return folder, lines


@pytest.mark.parametrize("budget", [None, 1, 12_000, 20_000])
@pytest.mark.parametrize("seed", range(10, 13))
def test_an_untouched_log_passes(tmp_path, seed, budget):
    write_history(tmp_path, seed, budget)
    report = passes(tmp_path)
    assert report["records"] == len(load(tmp_path)) and not report["without_stop"]


@settings(max_examples=50)
@given(data=st.data(), how=st.sampled_from(["change", "remove", "copy", "forge", "move"]))
def test_any_tampering_is_found(history, data, how):
    folder, lines = history
    lines = list(lines)
    at, to = (data.draw(st.integers(0, len(lines) - 1)) for _ in range(2))
    file, line = lines[at]
    record = json.loads(line)
    if how == "change":
        column = data.draw(st.integers(0, len(line) - 1))
        byte = data.draw(st.binary(min_size=1, max_size=1).filter(lambda new: new[0] != line[column]))
        lines[at] = file, line[:column] + byte + line[column + 1 :]
    elif how == "remove":
        del lines[at]
    elif how == "copy":
        lines.insert(to, (lines[to][0], line))
    elif how == "forge":
        forged = encode(refusal("forged.test"))
        lines.insert(at + 1, (file, data.draw(st.sampled_from([forged.strip(), Chain().link(forged)]))))
    else:
        passed = lines[min(at, to) : max(at, to) + 1]
        assume(sum(json.loads(each)["writer"] == record["writer"] for _, each in passed) > 1)
        target = lines[to][0]
        del lines[at]
        lines.insert(to, (target, line))
    save(folder, lines)

    report = verify(folder)
    if report["ok"]:
        # A lost `stop` cannot be told from a kill, so it is reported and is no failure.
        assert record["event"] == "stop" and how in ("change", "remove")
        assert [each["writer"] for each in report["without_stop"]] == [record["writer"]]


def test_removing_any_rotated_file_or_any_beginning_is_found(history, tmp_path):
    folder, lines = history
    for file in files_of(folder)[:-1]:
        save(folder, [each for each in lines if each[0] != file])
        assert not verify(folder)["ok"], file.name
    for count in range(1, len(lines) - 1, 19):
        save(folder, lines[count:])
        assert not verify(folder)["ok"], count
        passes(folder, "--partial")


def test_the_report_names_the_file_and_the_line(tmp_path):
    write_one_guard(tmp_path)
    assert invoke(tmp_path).stdout == "OK: 5 records of 1 writer.\n"
    log = tmp_path / NAME
    log.write_bytes(log.read_bytes().replace(b"h1.test", b"ok.test"))
    result = invoke(tmp_path)
    assert result.exit_code == 1 and result.stdout.startswith(f"{NAME}:3: this record was changed")


def rechained(lines):
    """What anyone can do without the key: make every hash fit again."""
    chain, name = Chain(), json.loads(lines[0])["writer"].encode()
    chain.advance(lines[0])
    yield lines[0]
    for line in lines[1:]:
        head, _, tail = line.rpartition(b',"writer":')
        signature = tail[tail.index(b'"prev":"') + 73 :]
        line = b'%b,"writer":"%b","seq":%d,"prev":"%b"%b' % (head, name, chain.seq, chain.prev, signature)
        chain.advance(line)
        yield line


def test_making_the_hashes_fit_again_breaks_the_signature(tmp_path):
    write_one_guard(tmp_path)
    lines = (tmp_path / NAME).read_bytes().splitlines()
    assert list(rechained(lines)) == lines
    del lines[2]
    (tmp_path / NAME).write_bytes(b"\n".join(rechained(lines)))
    assert "signature" in verify(tmp_path)["problems"][0]["message"]
    (tmp_path / NAME).write_bytes(b"\n".join(rechained(lines[:-1])))
    assert [each["unsealed"] for each in passes(tmp_path)["without_stop"]] == [2]


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_the_next_guard_vouches_for_the_end_of_the_last(tmp_path, kept):
    for _ in range(2):
        write_one_guard(tmp_path)
    lines = load(tmp_path)
    save(tmp_path, lines[:kept] + lines[5:])
    assert [each["line"] for each in verify(tmp_path)["problems"]] == [kept + 1]


def test_only_a_given_key_is_trusted(tmp_path):
    write_one_guard(tmp_path)
    (tmp_path / "state").rename(tmp_path / "theirs")
    assert "unknown key" in verify(tmp_path)["problems"][0]["message"]
    passes(tmp_path, "--key", tmp_path / "theirs" / "log.key.pub")
    write_one_guard(tmp_path)
    assert [each["line"] for each in verify(tmp_path)["problems"]] == [1]
    passes(tmp_path, *(f"--key={tmp_path / each / 'log.key.pub'}" for each in ("state", "theirs")))
    assert (tmp_path / "state" / "log.key").stat().st_mode & 0o777 == 0o600
    for wrong in ("state/log.key", "absent", "state"):
        result = invoke(tmp_path, "--key", tmp_path / wrong)
        assert result.exit_code == 2 and "cannot use --key" in result.stderr


@pytest.mark.parametrize("obstacle", ["state", "state/log.key"])
def test_without_a_usable_key_the_guard_says_which_it_uses(tmp_path, caplog, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("something else")
    write_one_guard(tmp_path)
    passes(tmp_path, "--key", caplog.text.split()[-1])
    assert (tmp_path / obstacle).read_text() == "something else"


def test_released_logs_pass_alone_and_when_continued(tmp_path):
    assert passes(tmp_path, "--log", SAMPLE)["before_chains"] == 29
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    assert "Nothing to verify" in invoke(tmp_path).stdout
    write_one_guard(tmp_path)
    report = passes(tmp_path)
    assert (report["before_chains"], report["records"]) == (294, 5)
    write_history(tmp_path, 1, 15_000)
    assert passes(tmp_path)["before_chains"] == 0


def test_a_log_passes_as_container_tools_and_editors_hand_it_over(tmp_path):
    write_history(tmp_path, 4, None)
    lines = [b"egressguard 0.1.0", *(line for _, line in load(tmp_path))]
    text = b"".join(b"guard-1  | " + line + b"\r\n" for line in lines).decode()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert passes(tmp_path, "--log=-", input=text.encode(encoding))["records"] == len(lines) - 1


@pytest.mark.parametrize(
    "disguise",
    [
        lambda line: line.replace(b'"v":1,', b""),
        lambda line: b" " + line.replace(b'{"v"', b'{ "v"'),
        lambda line: line.replace(b",", b",\n"),
        lambda line: b'{"v":1,"ti' + line,
        lambda line: line + b" " * 3_000_000,
    ],
)
def test_what_a_reader_might_take_for_a_record_is_never_passed_over(tmp_path, disguise):
    write_one_guard(tmp_path)
    with (tmp_path / NAME).open("ab") as log:
        log.write(disguise(encode(refusal("forged.test")).strip()) + b"\n")
    assert not verify(tmp_path)["ok"]


def test_a_record_put_first_does_not_pass_for_one_from_before_chains(tmp_path):
    write_one_guard(tmp_path)
    (tmp_path / NAME).write_bytes(encode(refusal("forged.test")) + (tmp_path / NAME).read_bytes())
    assert [each["line"] for each in verify(tmp_path)["problems"]] == [1]


def test_padding_that_passes_hides_no_record_from_the_reader(tmp_path):
    write_one_guard(tmp_path)
    save(tmp_path, [(file, b"\0x " + line + b"\0\t\r ") for file, line in load(tmp_path)])
    passes(tmp_path)
    assert sum(map(len, LogReader(tmp_path / NAME).read())) == 3


def test_a_cut_archive_fails(tmp_path):
    write_history(tmp_path, 5, None)
    oldest = files_of(tmp_path)[0]
    oldest.write_bytes(oldest.read_bytes()[:-4])
    assert [each["file"] for each in verify(tmp_path)["problems"]] == [oldest.name]


def test_a_seal_comes_only_when_it_is_time_and_something_is_new(tmp_path, monkeypatch):
    def events():
        log.probe()
        return [json.loads(line)["event"] for _, line in load(tmp_path)]

    log, now = open_log(tmp_path), 1000.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    log.write(refusal("a.test"))
    now += 9
    assert events() == ["start", "decision"]
    assert passes(tmp_path)["without_stop"][0]["unsealed"] == 1
    for _ in range(2):
        now += 60
        assert events() == ["start", "decision", "seal"]
    assert passes(tmp_path)["without_stop"][0]["unsealed"] == 0


@pytest.mark.parametrize("room", [0, 1, 3, 5, 100, -2, -1])
def test_a_full_disk_leaves_no_gap(tmp_path, room):
    """`room` is how much of the record fits. A second guard writes straight after what did."""
    first, second = open_log(tmp_path), open_log(tmp_path)
    for log in (second, first, first):
        log.write(refusal("a.test"))
    room %= len(load(tmp_path)[-1][1]) + 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / NAME).stat().st_size + room, limits[1]))
    try:
        written = [first.write(refusal("b.test")) for _ in range(2)]
        first.probe()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert written == [False, False]
    for log in (second, first):
        assert log.write(refusal("c.test"))
        log.probe()
        log.close()
    assert not passes(tmp_path)["without_stop"]


def test_a_stalled_pipe_leaves_no_gap(tmp_path):
    os.mkfifo(tmp_path / NAME)
    reader, data = os.open(tmp_path / NAME, os.O_RDONLY | os.O_NONBLOCK), b""
    log = open_log(tmp_path)
    for size in (300, 9000):
        while log.write(refusal("a.test", detail="x" * size)):
            pass
        log.probe()
        data += os.read(reader, 2**21)
        log.probe()
    log.close()
    data += os.read(reader, 2**21)
    os.close(reader)
    assert data.count(b'"resumed"') == 2
    assert not passes(tmp_path, "--log=-", input=data)["without_stop"]


def test_logrotate_and_a_clock_set_back_keep_the_order(tmp_path):
    log = open_log(tmp_path, 3000)
    log.write(refusal("a.test"))
    (tmp_path / NAME).rename(tmp_path / f"{NAME}.1")
    log.probe()
    (tmp_path / NAME).rename(tmp_path / f"{NAME}.29990101T000000.000000Z")
    log.probe()
    for _ in range(50):
        log.write(refusal("a.test"))
    log.close()
    assert len(files_of(tmp_path)) > 4
    passes(tmp_path)


def test_holding_the_folders_lock_only_delays_rotation(tmp_path):
    log, folder = open_log(tmp_path, 3000), os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_SH)
    for _ in range(110):
        assert log.write(refusal("a.test", detail="x" * 100_000))
    os.close(folder)
    assert len(files_of(tmp_path)) == 2


FLOOD = """
import asyncio, sys, time
from pathlib import Path
from egressguard.log.record import event_record
from egressguard.log.writer import DecisionLog

log = DecisionLog(Path(sys.argv[1], "decisions.jsonl"), 50_000, 200_000, Path(sys.argv[1], "state"))
deadline = time.monotonic() + 60
while time.monotonic() < deadline:
    for _ in range(50):
        log.write(event_record("test"))
    asyncio.run(log.tidy())
    print(flush=True)
"""


def test_guards_that_are_killed_at_full_speed_leave_a_log_that_passes(tmp_path):
    floods = [
        subprocess.Popen([sys.executable, "-c", FLOOD, tmp_path], stdout=subprocess.PIPE) for _ in range(3)
    ]
    try:
        for flood in floods:
            assert flood.stdout.readline()
        wire.wait_for(
            lambda: b'"deleted"' in b"".join(line for *_, line in LogReader(tmp_path / NAME).lines()), 60
        )
    finally:
        for flood in floods:
            flood.kill()
    assert [flood.communicate() and flood.returncode for flood in floods] == [-signal.SIGKILL] * 3
    report = passes(tmp_path)
    assert len(report["without_stop"]) == report["writers"] > 0


def test_with_a_key_a_log_stripped_of_its_chains_fails(tmp_path):
    write_one_guard(tmp_path)
    lines = (tmp_path / NAME).read_bytes().splitlines()
    (tmp_path / NAME).write_bytes(b"".join(line.partition(b',"writer"')[0] + b"}\n" for line in lines))
    (problem,) = verify(tmp_path, "--key", tmp_path / "state" / "log.key.pub")["problems"]
    assert "no record is chained" in problem["message"]


def with_lines_added(folder, *added):
    write_one_guard(folder)
    first, *rest = (folder / NAME).read_text().splitlines()
    return "".join(f"{line}\n" for line in (first, *added, *rest))


def test_a_containers_other_output_may_hold_braces(tmp_path):
    others = [
        "egressguard: policy.yaml:3: this is not an entry. Write it like {host: a.test}.",
        '[12:00:00.000] found {"a": 1',
        '    raise KeyError(f"{name}")',
        '{"level": "info", "msg": "ready {}"}',
        'agent-1  | {"step": 3}',
    ]
    (tmp_path / NAME).write_text(with_lines_added(tmp_path, *others))
    assert passes(tmp_path)["other_lines"] == len(others)


@pytest.mark.parametrize(
    "added",
    [
        ['{"event":"decision","host":"a.test"}'],
        ['{ "\\u0065vent": "close" }'],
        ['{"decision":"allow"}'],
        ['guard-1  | { "v":1,"event":"decision"}'],
        ['{"log":"{\\"v\\":1,\\"event\\":\\"decision\\"}"}'],
        ["{", '"event": "decision"', "}"],
        ['{"v":1,"event":"decision","x":', "1e3}"],
        ['{"v":1,"event":"decision","x":', 'true, "host": "{"}'],
        ['{"hidden":'],
    ],
    ids=" ".join,
)
def test_lines_that_some_reader_would_take_for_a_record_fail(tmp_path, added):
    (tmp_path / NAME).write_text(with_lines_added(tmp_path, *added))
    assert "no guard wrote this line" in verify(tmp_path)["problems"][0]["message"]
