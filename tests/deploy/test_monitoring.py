"""docker/monitoring against a real Prometheus that scrapes a real guard."""

import json
import math
import re
import shutil
import subprocess
import urllib.request
from collections import Counter
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import yaml

from tests.lab import network, programs, wire
from tests.lab.dns_server import NXDOMAIN
from tests.lab.guard import ROOT

FOLDER = ROOT / "docker" / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
# As Grafana fills them in.
VARIABLES = {"$instance": ".*", "$client": ".*", "$__rate_interval": "10m", "$__range": "6h"}
LABELS = ("decision", "reason", "client", "address_class")
POLICY = """
mode: report
allow: ["*.allowed.test", {host: decrypted.test, inspect: true}]
deny: [denied.test]
"""


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def ask(self, path, **parameters):
        with urllib.request.urlopen(f"{self._url}/{path}?{urlencode(parameters)}", timeout=20) as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        found = self.ask("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def wait_for(self, expression):
        def answer():
            with suppress(OSError):
                return self.query(expression)

        return wire.wait_for(answer, 60, expression)


def make_traffic(guard, label):
    """One decision of each kind. The label makes the names new to the DNS cache."""
    guard.lab.dns.records[f"gone-{label}.allowed.test"] = NXDOMAIN
    for url, status in (
        (f"https://{label}.allowed.test/", 200),
        (f"http://{label}.unlisted.test/", 200),
        ("https://denied.test/", 403),
        (f"http://{network.METADATA}/", 403),
        (f"https://gone-{label}.allowed.test/", 502),
    ):
        assert guard.fetch(url).status == status, url
    assert guard.send(b"GET\r\n\r\n").status == 400
    guard.close_sockets()


@pytest.fixture(scope="module")
def guard(start_module_guard):
    return start_module_guard(POLICY)


@pytest.fixture(scope="module")
def prometheus(guard, tmp_path_factory):
    """With the shipped configuration, but for the target and the pace. It has seen two rounds of traffic."""
    folder = tmp_path_factory.mktemp("prometheus")
    configuration = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    configuration["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    configuration["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{guard.admin_port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    shutil.copy(FOLDER / "alerts.yml", folder)
    port = network.free_port()
    command = [
        programs.need("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:
        try:
            server = Prometheus(port)
            for label in ("first", "second"):
                make_traffic(guard, label)
                server.wait_for(f"sum(egressguard_decisions_total) == {len(guard.records())}")
            yield server
        finally:
            process.kill()


def promtool(*arguments, **options):
    result = programs.run(programs.need("promtool"), *arguments, env={}, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_configuration_and_its_rules_are_valid():
    assert "9 rules found" in promtool("check", "config", FOLDER / "prometheus.yml")


def test_each_alert_has_unit_tests_that_pass():
    promtool("test", "rules", FOLDER / "alerts.test.yml")
    rules = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
    cases = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    tried = {(step["alertname"], "exp_alerts" in step) for case in cases for step in case["alert_rule_test"]}
    assert tried == {(rule["alert"], fires) for rule in rules for fires in (True, False)}


def test_promtool_finds_nothing_wrong_with_the_metrics(guard, prometheus):
    assert promtool("check", "metrics", input=guard.admin("/metrics")[1]) == ""


def test_the_scraped_counters_equal_the_log(guard, prometheus):
    def scraped(metric, *labels):
        return {tuple(map(series.get, labels)): value for series, value in prometheus.query(f"{metric} > 0")}

    records = guard.records()
    assert {record["decision"] for record in records} == {"allow", "deny", "would_deny", "error"}
    assert scraped("egressguard_decisions_total", *LABELS) == Counter(
        tuple(record[label] or "none" for label in LABELS) for record in records
    )
    assert scraped("egressguard_rule_matches_total", "rule") == Counter(
        (record["rule"],) for record in records if record["rule"]
    )
    wire.wait_for(lambda: guard.metric("egressguard_open_connections") == 0)
    for direction in ("up", "down"):
        logged = sum(record[f"bytes_{direction}"] for record in guard.records("close"))
        prometheus.wait_for(f'sum(egressguard_bytes_total{{direction="{direction}"}}) == {logged} > 0')


@pytest.mark.parametrize("name", QUERIES)
def test_each_query_of_the_dashboard_gets_data(prometheus, name):
    expression = re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], QUERIES[name])
    values = [value for _, value in prometheus.query(expression)]
    assert values and all(map(math.isfinite, values))
    # The only thing that the traffic leaves at nought.
    assert any(values) or "open_connections" in expression


def test_each_variable_of_the_dashboard_has_choices(guard, prometheus):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            choices[variable["name"]] = prometheus.ask(f"label/{label}/values", **{"match[]": metric})
    assert choices["instance"] == [f"127.0.0.1:{guard.admin_port}"]
    assert "default" in choices["client"]


def test_the_alerts_read_metrics_that_exist(prometheus):
    known = set(prometheus.ask("label/__name__/values"))
    assert set(re.findall(r"egressguard_\w+", (FOLDER / "alerts.yml").read_text())) <= known


def test_the_manual_lists_every_metric(guard):
    served = set(re.findall(r"^# TYPE (egressguard_\w+)", guard.admin("/metrics")[1], re.MULTILINE))
    manual = (ROOT / "docs" / "reference.md").read_text()
    listed = set(re.findall(r"^\| `(egressguard_\w+)`", manual, re.MULTILINE))
    assert listed == {name for name in served if not name.endswith("_created")}


def test_real_events_raise_their_alerts(guard, prometheus):
    prometheus.wait_for('ALERTS{alertname="EgressguardMetadataAttempt", alertstate="firing"}')
    assert not prometheus.query('ALERTS{alertname="EgressguardPolicyInvalid"}')
    guard.set_policy("allow: [")
    prometheus.wait_for('ALERTS{alertname="EgressguardPolicyInvalid"}')
    guard.set_policy(POLICY)
