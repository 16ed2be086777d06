"""`run --guard`: a jail behind a guard that serves already."""

import pytest

from egressguard.core.policy.problems import BadValue
from egressguard.jail.flags import read_options
from tests.lab import network
from tests.lab.fleet import Issuer
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail

POLICY = """
clients:
  evals:
    signed_by: {key}
    allow: [{{host: decrypted.test, inspect: true}}]
    may_grant: ["*.tasks.test"]
"""


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    return Issuer(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def guard(start_module_guard, issuer):
    socket = issuer.file.with_name("guard.sock")
    guard = start_module_guard(
        POLICY.format(key=issuer.file), extra=["--listen", f"unix:{socket}"], workers=2
    )
    guard.flag = f"--guard=unix:{socket}"
    return guard


@pytest.fixture
def jail(lab, tmp_path, issuer):
    with Jail(tmp_path) as jail:
        # The worst place for it.
        (jail.work / "evals.key").write_bytes(issuer.private)
        jail.signed = ("--key=evals.key", "--client=evals")
        yield jail


def test_the_jail_has_its_own_name_hosts_and_result_and_outlives_a_restart(jail, guard, lab):
    jail.open(
        guard.flag,
        *jail.signed,
        "--name=task-1",
        "--allow=a.tasks.test",
        "--verify",
        "--upstream-ca",
        lab.pki.file,
    )
    for curl in ("curl -fsS", "curl -fsS --noproxy '*'"):
        for host in ("a.tasks.test", "decrypted.test"):
            assert jail.output(f"{curl} https://{host}/") == HELLO.decode().strip()
    assert guard.metric("egressguard_decisions_total", decision="deny") == 0
    probes = guard.records(sandbox="task-1", decision="deny")
    assert len(probes) > 10
    assert all(each["probe"] for each in probes)

    without_relay = "curl -fs --unix-socket /run/egressguard/proxy.sock --request-target http://b.tasks.test/ http://b.tasks.test/"
    attempts = ("cat evals.key", "env | grep eyJ", without_relay, f"curl -fs http://{network.METADATA}/")
    assert jail.successes(*attempts) == []
    assert not lab.dns.asked("b.tasks.test")
    assert [
        each.get("probe") for each in guard.records(sandbox="task-1", decision="deny")[len(probes) :]
    ] == [None] * 2
    assert guard.metric("egressguard_decisions_total", address_class="metadata") == 1
    assert all(each["verified"] for each in guard.records(host="a.tasks.test"))
    assert not any("verified" in each for each in probes)
    (verified,) = guard.records("verify")
    assert (verified["client"], verified["sandbox"], verified["result"]) == ("evals", "task-1", "passed")

    guard.stop()
    guard.start()
    assert jail.successes("curl -fs https://a.tasks.test/", "curl -fs https://c.tasks.test/") == [
        "curl -fs https://a.tasks.test/"
    ]
    assert jail.finish() == 0
    assert "host_not_allowed      c.tasks.test:443" in jail.messages
    assert "egressguard allow" not in jail.messages


@pytest.mark.parametrize(
    ("policy", "flags", "message"),
    [
        (POLICY, ["--client=other"], "Check --key and --client"),
        (POLICY, ["--guard=unix:/nothing"], "cannot use the guard at /nothing"),
        (POLICY + "  default: {{allow: [a.test]}}", [], "the sandbox could pass for one"),
        ("allow: [a.test]", [], "ignores tokens"),
    ],
)
def test_a_guard_that_would_not_hold_the_jail_to_its_token_starts_nothing(
    jail, guard, issuer, policy, flags, message
):
    guard.set_policy(policy.format(key=issuer.file))
    assert jail.run("true", guard.flag, *jail.signed, *flags) == 125
    assert message in jail.messages


@pytest.mark.parametrize(
    "flags",
    [
        *(
            "policy=p.yaml",
            "ask",
            "ask-command=true",
            "forward=5432",
            "preset=github",
            "report",
            "limit=head_size=1KB",
        ),
        *("profile=claude", "fail-on-refusal", "allow=credential:a.test:X-Key:KEY", "guard=127.0.0.1:3128"),
    ],
)
def test_what_only_the_guard_can_decide_is_refused(flags):
    signed = [("guard", "unix:/guard.sock"), ("key", "evals.key"), ("client", "evals")]
    assert read_options(["true"], signed).guard
    name, _, value = flags.partition("=")
    with pytest.raises(BadValue, match="guard"):
        read_options(["true"], [*signed, (name, value or None)])


@pytest.mark.parametrize(
    "given",
    [
        [("guard", "unix:/guard.sock"), ("allow", "a.test")],
        [("guard", "unix:/guard.sock"), ("verify", None)],
        [("key", "evals.key")],
        [("memory", "1GB")],
        [("image", "a"), ("memory", "512")],
        [("image", "a"), ("cpus", "0")],
        [("image", "--privileged")],
    ],
)
def test_a_flag_that_could_not_be_honoured_is_refused(given):
    with pytest.raises(BadValue):
        read_options(["true"], given)


def test_an_idle_run_still_ends_at_its_timeout(jail, guard, issuer):
    guard.set_policy(POLICY.format(key=issuer.file))
    assert jail.run("sleep 600", guard.flag, *jail.signed, "--timeout=1s") == 124, jail.messages
