import csv
import gzip
import io
import json
import os
import pty
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from egressguard.log.concern import alarming_class
from egressguard.log.parsing import DecisionRecord, stamp
from egressguard.tools.review.summary import Summary
from tests.lab import wire
from tests.lab.guard import BIN, clean_environment
from tests.review.logs import (
    SAMPLE,
    allowed,
    attempt,
    close,
    hostile_records,
    invoke,
    is_plain,
    lines,
    refusal,
    write_log,
)


def report(log, *flags):
    result = invoke("log", "--log", log, "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def counts(log, *flags):
    return {group["host"]: group["count"] for group in report(log, *flags)["hosts"]}


def test_refusals_are_grouped_by_host_with_the_alarming_ones_on_top():
    found = report(SAMPLE)
    assert found["decisions"] == {"allow": 6, "deny": 9, "would_deny": 3, "error": 1}
    assert [(group["host"], group["address_class"]) for group in found["hosts"][:2]] == [
        ("169.254.169.254", "metadata"),
        ("wiki.docs.example.org", "private"),
    ]
    assert found["hosts"][2] == {
        "host": "cdn.example.org",
        "decision": "deny",
        "count": 3,
        "ports": [443],
        "reasons": ["host_not_allowed"],
        "clients": ["builder"],
        "address_class": None,
        "first_seen": "2026-12-25T06:30:37.719Z",
        "last_seen": "2026-12-25T06:30:37.732Z",
        "sandboxes": [],
    }
    text = invoke("log", "--log", SAMPLE).stdout
    assert text.index("169.254.169.254") < text.index("wiki.docs") < text.index("cdn.example.org")
    assert "llm.example.com" not in text
    assert "180.9 KB" in invoke("log", "--log", SAMPLE, "--all").stdout


def test_filters():
    assert counts(SAMPLE, "--client", "builder") == {"cdn.example.org": 3}
    assert counts(SAMPLE, "--reason", "METHOD_NOT_ALLOWED") == {"code.example.com": 1}
    assert counts(SAMPLE, "--host", "Example.NET") == {"paste.example.net": 1}
    assert counts(SAMPLE, "--host", "ample.net") == {}
    assert counts(SAMPLE, "--since", "2026-12-25T07:30:38.2+01:00") == {"queue.example.com": 2}
    assert counts(SAMPLE, "--all", "--host", "llm.example.com") == {"llm.example.com": 1}


def test_since_a_duration(tmp_path):
    ages = {"old.test": 120, "new.test": 5}
    now = datetime.now(UTC)
    log = write_log(
        tmp_path, [refusal(host, time=stamp(now - timedelta(minutes=age))) for host, age in ages.items()]
    )
    assert counts(log, "--since", "1h") == {"new.test": 1}


def test_bytes_go_to_the_host_of_their_tunnel(tmp_path):
    records = [allowed("a.test", id="1"), allowed("b.test", id="2"), allowed("a.test", id="1", path="/")]
    records += [
        close("2", 7, 70),
        close("1", 100, 1),
        allowed("b.test", id="3"),
        close("3", 2),
        close("4", 1),
    ]
    assert report(write_log(tmp_path, records))["uploads"] == [
        {"host": "a.test", "connections": 1, "bytes_up": 100, "bytes_down": 1},
        {"host": "b.test", "connections": 2, "bytes_up": 9, "bytes_down": 70},
        {"host": None, "connections": 1, "bytes_up": 1, "bytes_down": 0},
    ]


def test_what_counts_as_an_attempt(tmp_path):
    mirror = {"addresses": ["10.0.0.5"], "address_class": "private"}
    records = [refusal("mirror.test", reason="sni_mismatch", **mirror)] * 3
    records += [refusal("metadata.google.internal", 80), attempt("10.0.0.1", "private")]
    assert list(counts(write_log(tmp_path, records))) == [
        "metadata.google.internal",
        "10.0.0.1",
        "mirror.test",
    ]


@pytest.mark.parametrize("reason", ["too_many_connections", "client_not_allowed", "invalid_request"])
def test_a_refusal_at_a_mirror_whose_address_passed_is_no_attempt(reason):
    assert alarming_class("deny", reason, "mirror.test", "private") is None
    assert alarming_class("deny", "address_not_allowed", "mirror.test", "private") == "private"
    for address in ("10.0.0.5", "fd00::a"):
        assert alarming_class("deny", reason, address, "private") == "private"


FLOODS = {
    "subdomains": lambda n: {"host": f"x{n}.flood.test", "port": 443},
    "domains": lambda n: {"host": f"www.x{n}.test", "port": 443},
    "private addresses": lambda n: {
        "host": f"10.0.{n >> 8}.{n & 255}",
        "port": 80,
        "address_class": "private",
    },
    "ports of metadata": lambda n: {"host": "168.63.129.16", "port": n + 1, "address_class": "metadata"},
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_bounded_and_hides_neither_metadata_nor_a_frequent_host(flood):
    def record(**fields):
        return DecisionRecord(datetime(2026, 1, 1, tzinfo=UTC), "deny", reason="host_not_allowed", **fields)

    summary = Summary()
    summary.add([record(host="169.254.169.254", port=80, address_class="metadata"), record(host="once.test")])
    summary.add([record(host="often.test")] * 5)
    summary.add(record(**FLOODS[flood](number)) for number in range(30_000))
    summary.add([record(host="late.test")])
    rows = {row.host: row.count for row in summary.rows()}
    assert (rows["169.254.169.254"], rows["once.test"], rows["often.test"], rows["late.test"]) == (1, 1, 5, 1)
    assert summary.overflowed
    assert len(list(summary.rows())) < 12_000
    assert summary.totals()["deny"] == 30_008
    assert "169.254.169.254" in [row.host for row in summary.metadata.top_rows(200)]


def test_the_timeline_stays_small_and_keeps_its_total():
    summary, start = Summary(), datetime(2026, 1, 1, tzinfo=UTC)
    summary.add(DecisionRecord(start + timedelta(seconds=100 * step), "deny") for step in range(25_000))
    chart = summary.timeline.chart(start.timestamp(), None)
    assert len(summary.timeline.slots) <= 10_000
    assert chart["bars"] <= 74
    assert sum(point[-1] for point in chart["points"]) == 25_000


@pytest.mark.parametrize(
    "flags", ["", "--all", "--records --all", "--json --all", "--records --json", "--csv"]
)
def test_hostile_text_cannot_act_on_a_terminal(tmp_path, flags):
    result = invoke("log", "--log", write_log(tmp_path, hostile_records()), *flags.split())
    assert "window.pwned" in result.stdout
    assert is_plain(result.output)


@pytest.mark.parametrize("flags", ["--all", "--records --all"])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_is_a_formula(tmp_path, flags, separator):
    text = invoke("log", "--log", write_log(tmp_path, hostile_records()), "--csv", *flags.split()).stdout
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
    assert any("=cmd" in cell for cell in cells)
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_records_as_json_are_the_logs_own():
    printed = invoke("log", "--log", SAMPLE, "--records", "--all", "--json").stdout.splitlines()
    logged = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    newer = dict.fromkeys(("sandbox", "http_version", "stream"))
    assert list(map(json.loads, printed)) == [each | newer for each in logged if each["event"] == "decision"]


def test_standard_input_and_bad_lines():
    result = invoke("log", "--log", "-", "--json", input=gzip.compress(b"junk\n" + SAMPLE.read_bytes()))
    assert json.loads(result.stdout) == report(SAMPLE) | {"bad_lines": 1}
    assert "1 bad line" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--log missing.jsonl", "No such file"),
        ("--since soon", "neither a duration nor a time"),
        ("--reason host_not_alowed", "Did you mean `host_not_allowed`"),
        ("--json --csv", "only one"),
        ("--follow --html page.html", "live page"),
        ("--html no/such/folder.html", "cannot write"),
    ],
)
def test_wrong_usage_names_its_cause(flags, cause):
    result = invoke("log", "--log", SAMPLE, *flags.split())
    assert result.exit_code == 2
    assert cause in result.stderr


def test_html_never_overwrites_a_log(tmp_path):
    log = write_log(tmp_path, [refusal("a.test")])
    assert invoke("log", "--log", SAMPLE, "--html", log).exit_code == 2
    assert counts(log) == {"a.test": 1}


def test_follow_prints_the_latest_and_then_goes_on_across_a_rotation(tmp_path):
    log, output = (
        write_log(tmp_path, [refusal(f"h{number}.test") for number in range(30)]),
        tmp_path / "output",
    )
    with output.open("wb") as file:
        process = subprocess.Popen(
            [BIN / "egressguard", "log", "--log", log, "--follow", "--json"], stdout=file
        )
    try:
        wire.wait_for(lambda: "h29.test" in output.read_text(), 60)
        log.rename(tmp_path / "decisions.jsonl.1")
        write_log(tmp_path, [allowed("quiet.test"), refusal("next.test")])
        wire.wait_for(lambda: "next.test" in output.read_text())
    finally:
        process.kill()
        process.wait()
    hosts = [json.loads(line)["host"] for line in output.read_text().splitlines()]
    assert hosts == [*(f"h{number}.test" for number in range(20, 30)), "next.test"]


def test_a_terminal_gets_a_progress_bar_while_the_log_is_slow_to_read(tmp_path):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    command, shown = [BIN / "egressguard", "log", "--log", "-", "--json"], bytearray()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal, "bufsize": 0}
    with subprocess.Popen(command, env=clean_environment(tmp_path, TERM="xterm"), **pipes) as process:

        def feed():
            process.stdin.write(lines([refusal("a.test")]))
            with suppress(BlockingIOError):
                shown.extend(os.read(screen, 4096))
            return b"Reading the log" in shown

        wire.wait_for(feed, 60)
        assert json.loads(process.communicate()[0])["hosts"][0]["host"] == "a.test"
    os.close(screen)
    os.close(terminal)


def test_one_run_can_be_chosen(tmp_path):
    log = write_log(tmp_path, [refusal("a.test", run="one"), refusal("b.test", run="two"), refusal("c.test")])
    (tmp_path / "policy.yaml").write_text("allow: []")
    for command in (["log"], ["log", "--records"], ["learn", "--policy", tmp_path / "policy.yaml"]):
        output = invoke(*command, "--log", log, "--run", "two").stdout
        assert [host for host in ("a.test", "b.test", "c.test") if host in output] == ["b.test"]


def test_only_the_runs_name_sets_the_attempts_of_verify_apart(tmp_path):
    tried = attempt("169.254.169.254", "metadata")
    log = write_log(tmp_path, [tried | {"run": "verify-0123abcd"}])
    assert "169.254" not in (output := invoke("log", "--log", log).stdout)
    assert "1 refusal that `egressguard verify` asked for" in output
    assert "169.254" in invoke("log", "--log", log, "--all").stdout
    write_log(tmp_path, [tried | {"run": "verify-build", "path": "/verify-0123abcd"}])
    assert "Attempts on cloud metadata" in invoke("log", "--log", log).stdout


@pytest.mark.parametrize("plant", ["symlink_to", "hardlink_to"])
def test_the_page_is_not_written_through_a_planted_link(tmp_path, monkeypatch, plant):
    log, policy = write_log(tmp_path, [refusal("a.test")]), tmp_path / "policy.yaml"
    policy.write_text("allow: []")
    getattr(tmp_path / "review.html", plant)(policy)
    (tmp_path / "out").symlink_to(".")
    monkeypatch.chdir(tmp_path)
    assert invoke("log", "--log", log, "--html", "review.html").exit_code == 0
    assert "a.test" in (tmp_path / "review.html").read_text()
    assert "out is a link" in invoke("log", "--log", log, "--html", "out/policy.yaml").stderr
    assert policy.read_text() == "allow: []"
