"""The review tools say which sandbox asked, and do not give one sandbox's hosts to all."""

import json

import pytest
import yaml

from tests.review.logs import allowed, close, invoke, refusal, write_log

POLICY = """
clients:
  evals: {signed_by: evals.key.pub, may_grant: ["*.tasks.test"]}
  other: {signed_by: evals.key.pub}
  office: {from: [10.0.0.0/8]}
"""


def asks(sandbox, host, **fields):
    return refusal(host, **{"client": "evals", "sandbox": sandbox} | fields)


RECORDS = [
    asks("job-1", "cdn.test"),
    *[asks("job-2", "cdn.test")] * 2,
    asks("job-2", "one.tasks.test"),
    allowed("one.tasks.test", client="evals", sandbox="job-1", id="open"),
    close("open", 5),
    close("began before the log", 7) | {"client": "evals", "host": "two.tasks.test", "sandbox": "job-2"},
]


@pytest.fixture
def review(tmp_path):
    def run(command, *flags, records=RECORDS):
        (tmp_path / "policy.yaml").write_text(POLICY)
        policy = ["--policy", tmp_path / "policy.yaml"] if command == "learn" else []
        result = invoke(command, *policy, "--log", write_log(tmp_path, records), *flags)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_the_summary_names_the_sandboxes_with_the_most_refused_first(review):
    head, cdn, tasks = (line.split() for line in review("log").splitlines()[1:4])
    assert (head[5], cdn[5], tasks[5]) == ("SANDBOX", "job-2,job-1", "job-2")
    assert "SANDBOX" not in review("log", records=[refusal("cdn.test")])
    assert "from evals in sandbox job-1" in review("log", "--records")


def test_a_list_of_sandboxes_that_was_cut_says_so(review):
    records = [asks(f"job-{number}", "cdn.test") for number in range(150)]
    assert "+98 or more" in review("log", records=records)
    assert "job-0" in review("log", "--sandbox", "job-0", records=records)


@pytest.mark.parametrize(
    ("sandbox", "counts", "uploaded"),
    [("job-1", {"deny": 1, "allow": 1}, 5), ("job-2", {"deny": 3, "allow": 0}, 7)],
)
def test_the_filter_keeps_one_sandboxs_decisions_and_uploads(review, sandbox, counts, uploaded):
    report = json.loads(review("log", "--all", "--json", "--sandbox", sandbox))
    assert counts.items() <= report["decisions"].items()
    assert {tuple(host["sandboxes"]) for host in report["hosts"]} == {(sandbox,)}
    assert [each["bytes_up"] for each in report["uploads"]] == [uploaded]


@pytest.mark.parametrize("command", ["log", "learn"])
def test_the_filter_takes_a_runs_name_where_no_token_names_the_sandbox(review, command):
    records = [refusal("own.test", run="app"), refusal("other.test", run="web")]
    shown = review(command, "--sandbox", "app", records=[*records, asks("job-1", "token.test", run="app")])
    assert "own.test" in shown and "other.test" not in shown and "token.test" not in shown


def test_learn_withholds_a_host_of_may_grant_and_warns_that_an_entry_is_for_every_sandbox(review):
    text = review("learn")
    assert yaml.safe_load(text) == {"clients": {"evals": {"allow": ["cdn.test"]}}}
    assert "WARNING: only job-2,job-1 asked, and every sandbox would get it" in text
    assert "not proposed: The `may_grant` of evals" in text
    assert "one.tasks.test:443 from evals in sandbox job-2" in text
    report = json.loads(review("learn", "--json", "--sandbox", "job-1"))
    assert [each["sandboxes"] for each in report["entries"]] == [["job-1"]]
    assert report["warnings"] == []


@pytest.mark.parametrize(
    ("fields", "proposed"),
    [
        ({"decision": "would_deny"}, False),
        ({"port": 8443}, False),
        ({"client": "other"}, False),
        # The entry would go at the top level, which every client has.
        ({"client": "default", "sandbox": None}, False),
        ({"client": "office", "sandbox": None}, True),
    ],
)
def test_a_host_of_may_grant_is_proposed_only_where_no_token_would_gain_it(review, fields, proposed):
    report = json.loads(review("learn", "--json", records=[asks("job-2", "one.tasks.test") | fields]))
    assert (bool(report["entries"]), bool(report["warnings"])) == (proposed, not proposed)
