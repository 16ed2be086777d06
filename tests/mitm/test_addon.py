"""The addon under a stock mitmdump never leaves an open proxy."""

import os
import shutil
import time

import pytest

from tests.lab import wire
from tests.lab.guard import ROOT
from tests.lab.lab import HELLO

POLICY = "allow: [a.test]"
LATE_OPTION = """
from mitmproxy import ctx, exceptions

def request(flow):
    option = flow.request.path[1:]
    try:
        ctx.options.update(**{option: True})
    except exceptions.OptionsError as error:
        print(error)
    print(option, "is", getattr(ctx.options, option))
"""


def test_the_guard_outlives_its_script_and_makes_no_ca(start_guard, lab, tmp_path):
    script = tmp_path / "guard.py"
    shutil.copy(ROOT / "addons" / "guard.py", script)
    guard = start_guard(POLICY, "mitmdump", script=script)
    tunnel = guard.tls("a.test:443")

    def edit(text):
        script.write_text(text)
        os.utime(script, (time.time(), script.stat().st_mtime + guard.output.count("Loading script")))

    steps = [
        (lambda: edit(script.read_text() + "\n"), lambda: guard.output.count("Loading script") == 2),
        (lambda: edit("def broken(:"), lambda: "SyntaxError" in guard.output),
        (script.unlink, lambda: "Un-loading script" in guard.output),
    ]
    for change, noticed in steps:
        change()
        wire.wait_for(noticed)
        assert (
            guard.fetch("http://bad.test/").reason
            == guard.fetch("https://bad.test/").reason
            == "host_not_allowed"
        )
        assert wire.ask(tunnel, "GET", "/", "a.test").body == HELLO
    assert not list(guard.folder.rglob("*.pem"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--mode", "regular", "--mode", "reverse:http://a.test@1080"], "the mode reverse"),
        (["--mode", "upstream:https://a.test"], "does not start with http://"),
        (
            ["--ignore-hosts", ".*", "--proxyauth", "a:b", "--ssl-insecure", "--set", "egressguard_polcy=x"],
            "ignore_hosts cannot be used with the guard; the option proxyauth cannot be used with the guard; "
            "the option ssl_insecure cannot be used with the guard; there is no option egressguard_polcy",
        ),
        (["--emudhra"], "the option emudhra cannot be used with the guard"),
        (["--set", "emudhra_old=true"], "the option emudhra_old cannot be used with the guard"),
        (["--set", "egressguard_limit=heads=1"], "Did you mean"),
        (["--set", "egressguard_dns=ns.test"], "egressguard_dns: "),
    ],
)
def test_what_cannot_be_enforced_stops_start_up_before_it_listens(start_guard, arguments, cause):
    guard = start_guard(POLICY, "mitmdump", extra=arguments, start=False).launch()
    assert guard.process.wait(60) == 2
    assert cause in guard.output and "listening" not in guard.output


def test_the_compromised_ca_cannot_be_switched_on_later(start_guard, tmp_path):
    (tmp_path / "late.py").write_text(LATE_OPTION)
    guard = start_guard(POLICY, "mitmdump", extra=["-s", tmp_path / "late.py"])
    for option in ("emudhra", "emudhra_old"):
        assert guard.fetch(f"http://a.test/{option}").body == HELLO
        wire.wait_for(lambda option=option: f"{option} is False" in guard.output)
        assert f"the option {option} cannot be used with the guard" in guard.output


def test_a_bad_policy_stops_start_up(start_guard):
    guard = start_guard("alow: []", "mitmdump", start=False).launch()
    assert guard.process.wait(60) == 2
    assert "policy.yaml:1" in guard.output and "listening" not in guard.output


def test_an_addon_that_cannot_be_imported_opens_no_listener(start_guard, tmp_path):
    (tmp_path / "egressguard.py").write_text("raise ImportError('broken installation')")
    guard = start_guard(POLICY, "mitmdump", env={"PYTHONPATH": tmp_path}, start=False).launch()
    assert guard.process.wait(60) == 1
    assert "broken installation" in guard.output and "listening" not in guard.output
