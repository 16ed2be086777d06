"""What `log --packages`, `learn` and the page make of requests to registries."""

import json

import yaml

from egressguard.policy_file.loading import policy_from
from egressguard.tools.review.policy_panel import rule_lines
from tests.review.logs import TIME, allowed, close, invoke, refusal, write_log

POLICY = "allow: [{host: index.test, packages: {kind: npm, min_age: 7d, deny: [bad]}}]\n"


def download(name, record_id, make=allowed, **fields):
    asked = {"method": "GET", "package": name, "package_version": "1.0.0", "download": True}
    return make("index.test", id=record_id, rule="index.test", **asked | fields)


def response(record_id, status, stream=None):
    return {"v": 1, "time": TIME, "event": "response", "id": record_id, "stream": stream, "status": status}


def test_only_files_that_the_registry_gave_are_listed(tmp_path):
    records = [
        *(download("in-tunnel", "a"), response("a", 200), download("missing", "a"), response("a", 404)),
        *(download("metadata", "a", download=False), response("a", 200)),
        *(download("unanswered", "a"), allowed("index.test", id="a"), response("a", 200)),
        *(download("first", "b", stream=1), download("gone", "b", stream=3)),
        *(response("b", 410, 3), response("b", 200, 1)),
        *(download("plain", "c"), close("c") | {"status": 200}),
        download("young", "d", refusal, reason="operation_not_allowed"),
        download(None, "e", first_time=TIME, count=5),
    ]
    log = ("log", "--packages", "--log", write_log(tmp_path, records))
    report = json.loads(invoke(*log, "--json").stdout)
    assert [each["package"] for each in report["packages"]] == ["first", "in-tunnel", "plain"]
    shown = invoke(*log)
    assert "3 releases downloaded" in shown.stdout and "left 5 requests without a record" in shown.stderr
    assert invoke(*log, "--csv").stdout.splitlines()[1].startswith("first,1.0.0,index.test,1,default,")
    assert "No download matches" in invoke(*log, "--client", "other").stdout


def test_learn_proposes_no_entry_while_it_could_be_a_way_round_min_age(tmp_path):
    def learn(*records, policy=POLICY):
        (tmp_path / "policy.yaml").write_text(policy)
        log = write_log(tmp_path, [refusal("other.test"), *records])
        return invoke("learn", "--policy", tmp_path / "policy.yaml", "--log", log).stdout

    index = allowed("index.test", method="GET", path="/a", package="a", rule="index.test")
    file = download("a", "a", path="/a/-/a-1.0.0.tgz")
    for said in (learn(index), learn(index, file, response("a", 302))):
        assert not (yaml.safe_load(said) or {}).get("allow") and "list it under `files`" in said
    with_files = POLICY.replace("kind: npm", "kind: npm, files: [files.test]")
    for said in (learn(), learn(index, file, response("a", 200)), learn(index, policy=with_files)):
        assert yaml.safe_load(said) == {"allow": ["other.test"]}
    assert "young==1.0.0" in learn(download("young", "a", refusal, reason="operation_not_allowed"))


def test_the_page_shows_the_terms_of_a_registry():
    (line,) = rule_lines(policy_from(POLICY.encode(), "p"))
    assert line["terms"] == "packages, npm at /, min_age 7d, deny bad"
