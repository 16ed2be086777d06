import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from egressguard.cli.allow import command
from egressguard.policy_file.loading import load_policy
from egressguard.tools.authoring.editing import saving
from tests.lab import wire
from tests.lab.lab import HELLO

START = "# Ours.\nallow:\n  - a.test  # kept\n  - {host: r.test, methods: [GET]}\ndeny: [no.test]\n"


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text(START)
    return tmp_path / "policy.yaml"


def allow(policy, *arguments):
    return CliRunner().invoke(command, ["--policy", str(policy), *arguments], catch_exceptions=False)


def test_a_grant_applies_ends_by_itself_and_takes_its_connections_with_it(start_guard):
    guard = start_guard(START)
    assert guard.fetch("https://new.test/").outcome == (403, "host_not_allowed")
    guard.after_load(lambda: allow(guard.policy_file, "new.test", "--for", "1h"))
    granted, other = guard.tls("new.test:443"), guard.tls("a.test:443")
    assert wire.ask(granted, "GET", "/", "new.test").body == HELLO

    # Shortened only once the connection is open, so that a slow machine cannot miss the window.
    assert allow(guard.policy_file, "new.test", "--for", "1s").stdout.startswith("Renewed")
    saved = guard.policy_file.read_text()
    assert wire.read_to_end(granted) == b""
    assert guard.fetch("https://new.test/").outcome == (403, "host_not_allowed")
    assert wire.ask(other, "GET", "/", "a.test").body == HELLO
    assert guard.policy_file.read_text() == saved and saved.count("new.test") == 1


def test_it_says_what_it_wrote_and_until_when(policy):
    before = time.time()
    result = allow(policy, "new.test:22", "--protocol", "tcp", "--for", "10m", "--note", "deploy key")
    rule = load_policy(policy).rules[-1]
    assert (rule.label, rule.ports, rule.raw_tcp, rule.note) == ("new.test", {22}, True, "deploy key")
    assert before + 600 <= rule.expires <= time.time() + 601
    assert result.stdout.startswith(f"Added at {policy}:5, until 20")


def test_a_denied_url_defeats_a_grant_on_any_port(policy):
    policy.write_text("deny: [https://no.test]")
    assert allow(policy, "no.test:8080").exit_code == 1


def test_an_allowed_host_is_not_added_again(policy):
    result = allow(policy, "A.test", "--for", "1h")
    assert (result.exit_code, policy.read_text()) == (0, START)
    assert f"Already allowed, with no end, by a.test at {policy}:3" in result.stdout


@pytest.mark.parametrize("flags", [(), ("--for", "1h")])
def test_an_ended_grant_of_private_addresses_is_not_revived(policy, flags):
    policy.write_text(text := "allow: [{host: a.test, addresses: [10.1.2.0/24], expires: 2020-01-01}]")
    result = allow(policy, "a.test", *flags)
    assert (result.exit_code, policy.read_text()) == (2, text) and "`addresses`" in result.stderr


def test_a_risky_host_is_added_with_a_warning(policy):
    result = allow(policy, "pastebin.com")
    assert result.exit_code == 0 and "a paste or file-drop service" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["x.no.test"], 1, "`deny no.test`"),
        (["r.test"], 2, "add --override"),
        (["*"], 2, "would match every host"),
        (["a.test\n  - b.test"], 2, "not a valid host"),
        (["https://user:hunter2@b.test"], 2, "user name or password"),
        (["b.test", "no.test"], 1, "`deny no.test`"),
        (["--remove", "a.test", "b.test"], 2, "no entry for b.test"),
        (["--remove", "r.test"], 2, "is restricted"),
        (["--remove", "a.test", "--for", "1h"], 2, "takes only"),
        (["010.0.0.1"], 2, "8.0.0.1"),
        (["b.test", "--for", "soon"], 2, "not a duration"),
        (["b.test", "--for", "0s"], 2, "not between"),
        (["b.test", "--for", "99999999d"], 2, "not between"),
        (["b.test", "--protocol", "tcp"], 2, "needs a port"),
        (["b.test", "--note", "x\n  - c.test"], 2, "line break"),
        (["b.test", "--client", "ci"], 2, "no client 'ci'"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(policy, arguments, status, message):
    result = allow(policy, *arguments)
    assert (result.exit_code, policy.read_text()) == (status, START)
    assert message in result.stderr and "hunter2" not in result.output


def test_an_invalid_or_missing_policy_is_left_as_it_is(policy):
    policy.write_text("alow: []\n")
    assert "Did you mean `allow`?" in allow(policy, "b.test").stderr
    assert policy.read_text() == "alow: []\n"
    missing = allow(policy.parent / "no" / "policy.yaml", "b.test")
    assert missing.exit_code == 2 and "egressguard init" in missing.stderr


def test_the_file_is_replaced_whole_behind_its_link_with_its_mode_and_owner(policy):
    link = policy.with_name("link.yaml")
    link.symlink_to(policy.name)
    policy.chmod(0o640)
    # Only real root can give a file away.
    with contextlib.suppress(OSError):
        os.chown(policy, 1234, 5678)
    before = policy.stat()
    with policy.open() as reader:
        assert allow(link, "b.test").exit_code == 0
        assert reader.read() == START
    after = policy.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert link.is_symlink() and "b.test" in policy.read_text()
    assert sorted(os.listdir(policy.parent)) == ["link.yaml", "policy.yaml"]


def test_grants_made_at_once_are_all_kept(policy):
    hosts = [f"h{number}.test" for number in range(12)]
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(
            pool.map(lambda host: command.main([host, "--policy", str(policy)], standalone_mode=False), hosts)
        )
    assert {rule.label for rule in load_policy(policy).rules} == {"a.test", "r.test", *hosts}


def test_an_editors_save_in_the_meantime_is_not_overwritten(policy):
    with pytest.raises(OSError, match="someone else has just saved it"):
        saving.replace(policy, b"what we had read", b"allow: []")
    assert (policy.read_text(), os.listdir(policy.parent)) == (START, ["policy.yaml"])


def test_several_hosts_and_a_pasted_url(policy):
    result = allow(policy, "b.test", "https://docs.test/guide?key=hunter2#top", "127.0.0.1:11434")
    assert "  - b.test\n  - docs.test:443\n  - 127.0.0.1:11434\n" in policy.read_text()
    assert "all of docs.test is allowed" in result.stderr and "hunter2" not in result.output
    assert "run --forward 11434" in result.stderr
    assert "means the guard's own machine" in allow(policy, "0.0.0.0:8000").stderr


@pytest.mark.parametrize(
    "text",
    [
        START,
        START.replace("\n", "\r\n"),
        "allow: []  # none yet\n",
        "allow: [a.test]\n",
        '{"allow": ["a.test"]}',
        "allow:\n- host: a.test\n  note: kept\n",
    ],
)
def test_removing_gives_back_the_file_as_it_was(policy, text):
    policy.write_bytes(text.encode())
    assert allow(policy, "b.test", "b.test:8080", "c.test", "--for", "1h").exit_code == 0
    assert allow(policy, "--remove", "b.test", "c.test").stdout.count("Removed") == 3
    assert policy.read_bytes() == text.encode()


def test_an_entry_that_other_clients_share_is_not_removed(policy):
    text = "clients:\n  a: {from: [10.0.0.1], allow: &list [x.test]}\n  b: {from: [10.0.0.2], allow: *list}\n"
    policy.write_text(text)
    result = allow(policy, "--remove", "x.test", "--client", "a")
    assert "by hand" in result.stderr and policy.read_text() == text
