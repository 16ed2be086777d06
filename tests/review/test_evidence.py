"""The archive for an auditor: what it holds, what its signature covers, and what its report says."""

import io
import json
import shutil
from datetime import UTC, datetime
from functools import partial
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect, sync_playwright

from egressguard.core.policy.signers import Verified
from egressguard.log import record as records
from egressguard.log.keys import name_of, read_public_key, signing_key
from egressguard.log.record import event_record, verify_record
from egressguard.log.rotation import compress
from egressguard.log.texts import folder_beside
from egressguard.log.writer import DecisionLog
from egressguard.tools.evidence.archive import MANIFEST, is_signed_by, signed_zip
from tests.lab.fleet import Issuer
from tests.lab.programs import need
from tests.review import scene
from tests.review.logs import HOSTILE, SAMPLE, allowed, close, hostile_records, invoke, is_plain, refusal


class Files:
    """A guard's log and state, and the archive that is made of them."""

    def __init__(self, folder):
        self.folder, self.state = folder, folder / "state"
        self.log, self.archive = folder / "log/decisions.jsonl", folder / "evidence.zip"
        self.key = self.state / "log.key.pub"

    def writer(self, run=None):
        return DecisionLog(self.log, 2**40, None, self.state, run)

    def write(self, fields, run=None):
        writer = self.writer(run)
        assert all(map(writer.write, fields))
        writer.close()

    def make(self, *flags):
        return invoke("evidence", "--out", self.archive, "--log", self.log, "--state", self.state, *flags)

    def verify(self, *flags):
        return invoke("evidence", "--verify", self.archive, "--key", self.key, *flags)

    def read(self, name):
        with ZipFile(self.archive) as archive:
            return archive.read(name).decode()

    def assert_stated(self, status, finding, *flags):
        """By the command, by --verify, in the manifest and in the report."""
        for result in (self.make(*flags), self.verify()):
            assert result.exit_code == (status == "broken"), result.output
            assert f"{status.upper()}: " in result.stdout and finding in result.stdout
        assert json.loads(self.read(MANIFEST))["log"]["status"] == status
        assert f'class="{status}"' in self.read("report.html") and finding in self.read("report.html")


@pytest.fixture(scope="module")
def guard(start_module_guard, tmp_path_factory):
    issuer = Issuer(tmp_path_factory.mktemp("keys"))
    guard = start_module_guard(scene.fleet_policy(issuer))
    scene.fleet(guard, issuer)
    guard.process.terminate()
    guard.process.wait(60)
    return guard


@pytest.fixture
def files(guard, tmp_path):
    for name in ("log", "state"):
        shutil.copytree(guard.folder / name, tmp_path / name)
    return Files(tmp_path)


@pytest.fixture
def empty(tmp_path):
    return Files(tmp_path)


@pytest.fixture(scope="module")
def open_report(whole_lab):
    def visit(files, *flags):
        files.make(*flags)
        with ZipFile(files.archive) as archive:
            page.goto(f"file://{archive.extract('report.html', files.folder)}")
        return page

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=need("chromium")).new_page()
        yield visit


def overview(page):
    return [row.split("\t")[:-1] for row in page.locator("#overview tr").all_inner_texts()[1:]]


def test_the_archive_holds_the_log_the_policy_and_only_the_public_key(files, guard):
    files.assert_stated("intact", "every record is signed")
    policy = f"policies/{guard.records('policy')[0]['file_sha256']}.yaml"
    with ZipFile(files.archive) as archive:
        assert set(archive.namelist()) == {
            "log/decisions.jsonl",
            policy,
            "report.html",
            "log.key.pub",
            MANIFEST,
        }
    assert files.read("log/decisions.jsonl") == files.log.read_text()
    assert files.read(policy) == guard.policy_file.read_text()
    assert files.read("log.key.pub") == files.key.read_text()
    assert {"v": 1, "sandboxes": 4}.items() <= json.loads(files.verify("--json").stdout).items()


def test_a_change_to_any_byte_fails(files):
    files.make()
    whole, keys = files.archive.read_bytes(), [read_public_key(files.key)]
    assert is_signed_by(io.BytesIO(whole), keys)
    # Near the end lie the ZIP's directory and the signature. This bit also changes a hex digit's case.
    for at in (*range(0, len(whole), 23), *range(len(whole) - 600, len(whole))):
        assert not is_signed_by(io.BytesIO(whole[:at] + bytes([whole[at] ^ 0x20]) + whole[at + 1 :]), keys), (
            at
        )
    for changed in (whole[:-1], whole + b"\n", b"\0" + whole, whole + whole, b"", b"Q" + whole[1:]):
        files.archive.write_bytes(changed)
        result = files.verify()
        assert result.exit_code == 1 and "was changed" in result.stderr


def test_only_the_key_that_the_auditor_gives_is_trusted(files):
    files.make()
    assert invoke("evidence", "--verify", files.archive).exit_code == 2
    other = name_of(signing_key(None).public_key())
    assert invoke("evidence", "--verify", files.archive, "--key", other).exit_code == 1


def test_an_archive_of_a_later_format_is_not_passed(files):
    with files.archive.open("w+b") as file, signed_zip(file, signing_key(files.state)) as archive:
        archive.writestr(MANIFEST, '{"v": 2}')
    result = files.verify()
    assert result.exit_code == 2 and "later release" in result.stderr


@pytest.mark.parametrize("flags", [(), ("--since", "2999-01-01")])
def test_a_removed_record_is_never_signed_as_clean_whatever_the_period(files, flags):
    lines = files.log.read_bytes().splitlines(keepends=True)
    files.log.write_bytes(b"".join(line for line in lines if b"meta-data" not in line))
    files.assert_stated("broken", "lacks record", *flags)


def test_another_guards_records_need_its_key(files):
    DecisionLog(files.log, 2**40, None, files.folder / "other").state({"event": "stop"})
    files.assert_stated("broken", "unknown key")
    files.assert_stated("intact", "", "--key", files.folder / "other/log.key.pub")


def test_the_saved_output_of_a_guard_finds_its_texts_in_the_state_folder(files):
    folder_beside(files.log).rename(files.state / "policies")
    files.assert_stated("intact", "")


def test_a_changed_policy_text_is_left_out_and_stated(files):
    [text] = folder_beside(files.log).iterdir()
    text.write_text("allow: []")
    files.assert_stated("incomplete", "is missing or was changed")
    assert "policies/" not in files.read("report.html")


@pytest.mark.parametrize(
    ("record", "finding"),
    [
        (event_record("log", action="deleted"), "were deleted"),
        (event_record("log", action="resumed", lost=3), "could not write 3 records"),
        (refusal("a.test", policy="0123"), "no record of loading the policy 0123"),
    ],
)
def test_a_gap_is_stated(empty, record, finding):
    empty.write([record])
    empty.assert_stated("incomplete", finding)


def test_a_log_from_before_chains_opens_and_is_not_called_signed(empty):
    empty.writer().close()
    shutil.copy(SAMPLE, empty.log)
    empty.assert_stated("broken", "no record is signed")
    empty.write([refusal("a.test")])
    empty.assert_stated("incomplete", "that no guard signed")
    assert "cdn.example.org" in empty.read("report.html")


@pytest.mark.parametrize(
    ("time", "status", "finding"),
    [
        ("2999-01-01T00:00:00.000Z", "open", "last 1 record"),
        ("2020-01-01T00:00:00.000Z", "incomplete", "killed"),
    ],
)
def test_an_unsigned_end_is_a_gap_once_a_running_guard_would_have_signed_it(empty, time, status, finding):
    empty.writer().write(refusal("a.test", time=time))
    empty.assert_stated(status, finding)


def test_since_leaves_earlier_traffic_out_but_not_the_policy_that_was_still_in_force(
    files, guard, monkeypatch
):
    [loaded] = guard.records("policy")
    monkeypatch.setattr(records, "timestamp", lambda: "2999-01-01T00:00:00.000Z")
    files.write([refusal("late.test", time=records.timestamp(), policy=loaded["policy"])])
    files.assert_stated("intact", "", "--since", datetime(2998, 1, 1, tzinfo=UTC).isoformat())
    for name in ("report.html", "log/decisions.jsonl"):
        assert "late.test" in files.read(name) and "llm.example.com" not in files.read(name)
    assert files.read(f"policies/{loaded['file_sha256']}.yaml")
    part = files.read("log/decisions.jsonl")
    assert invoke("log", "--log", "-", "--verify", "--partial", "--key", files.key, input=part).exit_code == 0


def test_rotated_files_are_packed_so_that_the_unpacked_log_verifies(empty):
    writer = DecisionLog(empty.log, 10_000, None, empty.state)
    assert all(writer.write(refusal(f"{number}.test")) for number in range(100))
    writer.close()
    compress(empty.log)
    assert empty.make().exit_code == 0
    shutil.unpack_archive(empty.archive, empty.folder / "out")
    assert len(list(empty.folder.glob("out/log/*Z"))) == len(list(empty.folder.glob("log/*.gz"))) > 1
    result = invoke("log", "--log", empty.folder / "out/log/decisions.jsonl", "--verify", "--key", empty.key)
    assert result.exit_code == 0 and "OK: " in result.stdout


def test_it_overwrites_nothing_but_an_archive_and_makes_no_key(files):
    before = files.log.read_bytes()
    assert files.make("--out", files.log).exit_code == 2 and files.log.read_bytes() == before
    result = files.make("--state", files.folder / "none")
    assert result.exit_code == 2 and "--state" in result.stderr
    assert {path.name for path in files.folder.iterdir()} == {"log", "state"}


def test_the_report_gives_each_sandbox_its_verify_result_hosts_and_refusals(files, open_report):
    # Two runs of one name, of which only the first was verified, and a run that made no request.
    files.write([verify_record(Verified((), ())), refusal("a.test", probe=True), event_record("run")], "app")
    files.write([allowed("b.test"), event_record("run")], "app")
    files.write([event_record("run")], "quiet")
    page = open_report(files)
    assert overview(page) == [
        ["job-3", "evals", "failed", "0", "0", "0", "0", "0"],
        ["job-2", "evals", "passed", "2", "3", "2", "1", "0"],
        ["new-agent", "trial", "not run", "1", "0", "0", "0", "1"],
        ["app", "default", "only in part", "1", "1", "0", "0", "0"],
        ["job-1", "evals", "passed", "2", "3", "0", "0", "0"],
        ["quiet", "-", "not run", "0", "0", "0", "0", "0"],
    ]
    page.get_by_role("link", name="job-2").click()
    expect(page.locator("article:target .host")).to_have_text(
        [
            "169.254.169.254:80",
            "one.tasks.example.com:443",
            "llm.example.com:443",
            "two.tasks.example.com:443",
        ]
    )
    expect(page.locator("#policies")).to_contain_text("enforce, but report for trial")
    expect(page.locator("#sandbox-1")).to_contain_text("Failed checks: direct TCP")


@pytest.mark.parametrize("since", [(), ("--since", "2998-01-01")])
@pytest.mark.parametrize(("run", "client", "sandbox"), [("app", None, None), (None, "default", "app")])
def test_a_sandbox_cannot_borrow_the_result_of_an_earlier_one_with_its_name(
    empty, open_report, since, run, client, sandbox
):
    empty.write([verify_record(Verified((), ()), client, sandbox)], run)
    empty.write([allowed("a.test", sandbox=sandbox, time="2999-01-01T00:00:00.000Z")], run)
    [row] = overview(open_report(empty, *since))
    assert row[2] == ("not run" if since else "only in part")


def test_a_flood_of_hosts_is_not_shown_as_a_few(empty, open_report):
    empty.write([allowed(f"{number}.flood.test") for number in range(400)])
    [row] = overview(open_report(empty))
    assert row[3].startswith("at least ") and row[4] == "400"


@pytest.mark.parametrize("since", [(), ("--since", "2998-01-01")])
def test_a_change_of_keys_is_no_gap(files, guard, since, monkeypatch):
    monkeypatch.setattr(records, "timestamp", lambda: "2999-01-01T00:00:00.000Z")
    [loaded] = guard.records("policy")
    facts = {name: loaded[name] for name in ("policy", "mode")} | {"clients": {"evals": {"mode": "enforce"}}}
    files.write([event_record("policy", result="keys_changed", **facts)])
    files.assert_stated("intact", "", *since)
    assert files.read(f"policies/{loaded['file_sha256']}.yaml")


def hour(number):
    return f"2020-01-01T{number:02}:00:00.000Z"


@pytest.mark.parametrize("since", [(), ("--since", hour(4))])
def test_one_guards_policy_and_settings_do_not_end_anothers(empty, open_report, monkeypatch, since):
    def at(number):
        monkeypatch.setattr(records, "timestamp", lambda: hour(number))

    def load(writer, policy, result="loaded", **client):
        clients = {"default": {"mode": "enforce"} | client}
        writer.state({"event": "policy", "result": result, "policy": policy, "clients": clients})

    wide, worker, narrow = (
        DecisionLog(empty.log, 2**40, None, empty.state, settings={"allow": [host], "store": "/\udcff"})
        for host in ("wide.test", "wide.test", "narrow.test")
    )
    at(1), load(wide, "wide")
    at(2), load(narrow, "first")
    at(3), load(narrow, "second")
    at(5), load(narrow, "second", "unchanged")
    at(6), load(worker, "wide", "keys_changed", keys=["new"])
    at(7), worker.close(), wide.close()
    rows = [row.split("\t") for row in open_report(empty, *since).locator("#policies tr").all_inner_texts()]
    terms = [
        (*(cell.removeprefix("2020-01-01 ")[:2] for cell in a[:2]), a[2], b[1].split()[1])
        for a, b in zip(rows[1::2], rows[2::2], strict=True)
    ]
    assert terms == [
        ("01", "06", "wide", "wide.test"),
        *([] if since else [("02", "03", "first", "narrow.test")]),
        ("03", "no", "second", "narrow.test"),
        ("06", "07", "wide keys changed", "wide.test"),
    ]


def test_a_time_with_no_guard_is_not_shown_as_covered(empty, open_report, monkeypatch):
    for number in (1, 1, 5):
        monkeypatch.setattr(records, "timestamp", partial(hour, number))
        empty.write([event_record("policy", result="loaded", policy="same")])
    times = open_report(empty).locator("#policies td.time").all_inner_texts()
    assert [each[11:13] for each in times] == ["01", "01", "05", "05"]


def test_what_began_before_the_period_is_shown(empty, open_report, monkeypatch):
    monkeypatch.setattr(records, "timestamp", lambda: hour(1))
    empty.write([event_record("restrict", allow=["earlier-run.test"])], "app")
    writer = empty.writer("app")
    writer.write(allowed("tunnel.test", time=hour(1)))
    writer.write(event_record("restrict", allow=["tunnel.test"]))
    writer.write(close("0", 900) | {"time": hour(3), "client": "default", "host": "tunnel.test"})
    page = open_report(empty, "--since", hour(2))
    assert overview(page)[0][3] == "1"
    expect(page.locator("article")).to_contain_text("connections from before this period: tunnel.test")
    expect(page.locator("article")).to_contain_text("Restricted to tunnel.test at 2020-01-01 01:00:00")
    expect(page.locator("article")).not_to_contain_text("earlier-run.test")
    assert "leaves out the records before 2020-01-01 02:00:00" in empty.verify().stdout


def test_a_fresh_line_does_not_make_old_unsigned_records_pass_for_a_running_guards(empty):
    writer = empty.writer()
    writer.write(allowed("a.test", time=hour(1)))
    writer.write(allowed("a.test", time="2999-01-01T00:00:00.000Z"))
    empty.assert_stated("incomplete", "never signed 2 records")


def test_a_logs_name_need_not_be_utf_8(empty):
    empty.log = empty.log.with_name("caf\udce9.jsonl")
    empty.write([refusal("a.test")])
    empty.assert_stated("intact", "")


def test_hostile_text_stays_text(empty, open_report):
    results = [verify_record(Verified((text,), (text,)), text, text) for text in HOSTILE]
    loads = [event_record("policy", result="loaded", policy=text, mode=text) for text in HOSTILE]
    empty.write([*hostile_records(), *results, *loads])
    page = open_report(empty)
    assert page.locator("script, img").count() == 0
    assert HOSTILE[0] in page.inner_text("body") and HOSTILE[1] in page.inner_text("body")
    assert is_plain(empty.read("report.html")) and is_plain(empty.verify().stdout)
