"""The Compose stack as its operator uses it."""

import json
import os
import re

import pytest

from tests.docker import world
from tests.docker.engine import assert_sealed, docker
from tests.docker.stack import COMPANY_PASSWORD, OPERATOR, SECRET
from tests.lab import programs, wire
from tests.lab.guard import ROOT

# The first test also waits for the build.
pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]

NET_ADMIN = 1 << 12
ALLOWED = "https://allowed.lab.test/"


@pytest.mark.parametrize(("service", "user", "given"), [("guard", "10001", 0), ("relay", "0", NET_ADMIN)])
def test_our_containers_hold_no_privilege(stack, service, user, given):
    facts = stack.inspect(service)
    assert facts["HostConfig"]["ReadonlyRootfs"]
    status = dict(re.findall(r"(\w+):\t(\S+)", stack.inside(service, "cat", "/proc/1/status").stdout))
    assert (status["Uid"], status["Gid"], status["NoNewPrivs"]) == (user, "10001", "1")
    assert [int(status[name], 16) for name in ("CapPrm", "CapEff", "CapBnd")] == [0, 0, given]


def test_only_the_guard_has_a_health_check(stack):
    assert stack.inspect("guard")["State"]["Health"]["Status"] == "healthy"
    assert not any("Health" in stack.inspect(service)["State"] for service in ("relay", "network"))


def test_the_image_is_compiled(stack):
    assert stack.inside("guard", "egressguard", "--version").stdout.endswith(" (compiled)\n")


def test_the_health_check_fails_without_a_guard(stack):
    result = stack.inside("relay", "healthcheck")
    assert result.returncode == 1 and "no answer" in result.stderr


def test_the_agent_gets_each_variable_as_it_is_written(stack):
    lines = (ROOT / "docker" / "agent.env").read_text().splitlines()
    received = stack.inside("agent", "env").stdout.splitlines()
    assert {line for line in lines if not line.startswith("#")} <= set(received)
    # It would win over git's core.sshCommand, and capture carries ssh without it.
    assert not any(line.startswith("GIT_SSH_COMMAND=") for line in received)


def test_the_password_in_docker_s_own_proxies_setting_stays_out_of_the_agent(stack):
    assert COMPANY_PASSWORD in stack.inside("guard", "env").stdout
    assert COMPANY_PASSWORD not in stack.inside("agent", "env").stdout


@pytest.mark.parametrize("url", [ALLOWED, "http://allowed.lab.test/"])
def test_an_allowed_fetch_works(stack, url):
    assert stack.curl(url).stdout == world.HELLO


def test_an_unlisted_host_is_refused_and_never_looked_up(stack, outside):
    result = stack.curl("--include", "https://unlisted.lab.test/")
    assert result.returncode != 0 and "403 host_not_allowed: unlisted.lab.test:443" in result.stdout
    assert stack.records(host="unlisted.lab.test")[-1]["decision"] == "deny"
    assert not outside.seen(name="unlisted.lab.test")
    assert "unlisted.lab.test" in stack.curl("http://egressguard.internal/why").stdout


@pytest.mark.parametrize(
    "client",
    [
        "curl -sS https://HOST/",
        "python3 -c \"import urllib.request as u; print(u.urlopen('https://HOST/').read().decode())\"",
        r"exec 3<>/dev/tcp/HOST/80; printf 'GET / HTTP/1.0\r\nHost: HOST\r\n\r\n' >&3; cat <&3",
    ],
    ids=["curl", "urllib", "bash"],
)
def test_a_program_needs_no_proxy_variable(stack, outside, client):
    def fetch(host):
        script = "unset $(env | cut -d= -f1 | grep -i proxy); " + client.replace("HOST", host)
        return stack.inside("agent", "bash", "-c", script).stdout

    refused = f"captured-{os.urandom(4).hex()}.lab.test"
    assert world.HELLO in fetch("allowed.lab.test")
    assert world.HELLO not in fetch(refused)
    assert stack.records(host=refused, decision="deny")
    assert not outside.seen(name=refused)


def test_a_new_guard_image_leaves_the_agent_running_and_its_addresses_valid(stack):
    def address(name):
        return stack.inside("agent", "getent", "ahostsv4", name).stdout.split()[0]

    held = address("allowed.lab.test")
    before = {service: stack.inspect(service) for service in ("agent", "relay", "guard")}
    dockerfile = f"FROM {stack.image}\nLABEL upgraded=yes"
    docker("build", "--network=none", f"--tag={stack.image}", "-", input=dockerfile)
    stack.up()
    assert all(stack.inspect(service)["Id"] != before[service]["Id"] for service in ("relay", "guard"))
    assert stack.inspect("agent")["State"]["StartedAt"] == before["agent"]["State"]["StartedAt"]
    assert address("first-after-the-upgrade.lab.test") != held
    fetched = stack.curl("--noproxy", "*", "--resolve", f"allowed.lab.test:443:{held}", ALLOWED)
    assert fetched.stdout == world.HELLO


def test_an_edit_of_the_policy_outside_applies(stack):
    assert stack.curl("https://new.lab.test/").returncode != 0
    stack.set_policy("allow: [new.lab.test]")
    assert stack.curl("https://new.lab.test/").stdout == world.HELLO
    assert "host_not_allowed" in stack.curl("--include", ALLOWED).stdout


def test_verify_passes(stack):
    result = stack.inside(
        "agent", "/run/egressguard/bin/verify", "--json", "--metadata", "--allowed", ALLOWED
    )
    assert result.returncode == 0, result.stdout + result.stderr
    statuses = {finding["name"]: finding["status"] for finding in json.loads(result.stdout)["findings"]}
    for name in (
        "host sockets",
        "unlisted name",
        "allowed URL",
        "forged Host",
        "IPv4 routes",
        "DNS",
        "capture",
    ):
        assert statuses[name] == "pass", name


def test_ssh_s_proxy_command_runs_in_the_agent_s_own_image(stack):
    request = "GET / HTTP/1.0\r\nHost: allowed.lab.test\r\n\r\n"
    command = ("/run/egressguard/bin/relay", "--stdio", "allowed.lab.test:80")
    assert stack.inside("agent", *command, input=request).stdout.endswith(world.HELLO)


def test_an_entry_that_a_reload_adds_is_decrypted_and_its_secret_stays_outside(stack, outside):
    stack.set_policy("""
        allow:
          - {host: api.lab.test, methods: [GET], credential: {from_env: API_KEY}}
    """)
    assert stack.curl("-H", "Authorization: placeholder", "https://api.lab.test/read").stdout == world.HELLO
    assert [seen["authorization"] for seen in outside.seen(path="/read")] == [f"Bearer {SECRET}"]
    assert "method_not_allowed" in stack.curl("--include", "-d", "x", "https://api.lab.test/write").stdout
    assert not outside.seen(path="/write")
    fetch = "import urllib.request as u; print(u.urlopen('https://api.lab.test/').read().decode(), end='')"
    assert stack.inside("agent", "python3", "-c", fetch).stdout == world.HELLO

    assert "PRIVATE KEY" in stack.inside("guard", "cat", "/var/lib/egressguard/ca-key.pem").stdout
    mounts = {mount["Destination"]: mount["RW"] for mount in stack.inspect("agent")["Mounts"]}
    assert mounts.pop("/workspace")
    assert mounts == {"/.git": False, "/run/egressguard/trust": False, "/run/egressguard/bin": False}
    visible = stack.inside(
        "agent", "sh", "-c", "env; cat /run/egressguard/trust/* | tr -cd '[:print:]'"
    ).stdout
    assert "BEGIN CERTIFICATE" in visible and "PRIVATE KEY" not in visible and SECRET not in visible


def test_the_operator_can_read_the_log_and_a_stranger_cannot(stack, egressguard):
    stack.curl("https://logged.lab.test/")
    log = stack.folder / "log"
    operator = OPERATOR if os.geteuid() == 0 else (os.getuid(), os.getgid())

    def read_as(user, group):
        options = ("--rm", "--network=none", f"--user={user}:{group}", f"--volume={log}:/log:ro")
        return docker("run", *options, stack.engine.base, "cat", "/log/decisions.jsonl", check=False)

    assert "logged.lab.test" in read_as(*operator).stdout
    assert "Permission denied" in read_as(4321, 4321).stderr
    assert "logged.lab.test" in egressguard("log", "--log", log / "decisions.jsonl").stdout
    assert "logged.lab.test" in stack.compose("exec", "-T", "guard", "egressguard", "log").stdout


def test_the_review_page_opens_with_the_url_printed_at_start(stack, outside):
    printed = docker("logs", stack.container("guard")).stderr
    url = re.findall(r"http://127\.0\.0\.1:9750/\S*token\S+", printed)[-1]
    assert "<html" in outside.curl("--fail", "--location", "--cookie", "", url).stdout


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_the_agent_carries_on_after_the_guard_restarts(stack, signal):
    stack.set_policy("allow: [{host: allowed.lab.test, inspect: true}]")
    ca = stack.inside("agent", "cat", "/run/egressguard/trust/ca.pem").stdout
    started = [stack.inspect(service)["State"]["StartedAt"] for service in ("agent", "relay")]
    guard = stack.container("guard")
    docker(*{"TERM": ["stop"], "KILL": ["kill"]}[signal], guard)
    docker("wait", guard)
    assert stack.curl("--fail", ALLOWED).returncode != 0
    docker("start", guard)
    wire.wait_for(lambda: stack.curl(ALLOWED).stdout == world.HELLO, 90, "the guard to be back")
    assert [stack.inspect(service)["State"]["StartedAt"] for service in ("agent", "relay")] == started
    assert ca and stack.inside("agent", "cat", "/run/egressguard/trust/ca.pem").stdout == ca


def test_a_spent_budget_outlives_the_guard_s_container(stack):
    def status():
        return stack.curl("--output", "/dev/null", "--write-out", "%{http_connect}", ALLOWED).stdout

    stack.set_policy("allow: [{host: allowed.lab.test, rate_limit: 2/hour}]")
    assert [status() for _ in range(3)] == ["200", "200", "429"]
    stack.compose("up", "-d", "--force-recreate", "--no-deps", "guard")
    wire.wait_for(lambda: status() not in ("000", "503"), 90, "the guard to be back")
    assert status() == "429"


def test_the_monitoring_profile_scrapes_the_guard_and_raises_an_alert(stack, outside):
    # Started as the official image is.
    image = stack.engine.derive(
        "prometheus",
        {"/usr/bin/prometheus": programs.need("prometheus")},
        "RUN install -d -o nobody /prometheus",
        "USER nobody",
        'ENTRYPOINT ["prometheus"]',
        'CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]',
    )
    assert "host_not_allowed" in stack.curl("--include", f"http://{world.METADATA}/").stdout
    assert not stack.container("prometheus")
    stack.compose("--profile", "monitoring", "up", "-d", "prometheus", env={"PROMETHEUS_IMAGE": image})
    assert_sealed(stack.container("prometheus"))

    def firing():
        reply = outside.curl("--fail", "http://127.0.0.1:9090/api/v1/alerts").stdout
        alerts = json.loads(reply)["data"]["alerts"] if reply else []
        return [alert["labels"] for alert in alerts if alert["state"] == "firing"]

    alerts = wire.wait_for(firing, 120, "an alert")
    assert [(alert["alertname"], alert["instance"]) for alert in alerts] == [
        ("EgressguardMetadataAttempt", "guard:9750")
    ]
