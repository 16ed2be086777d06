"""No real token, and no credential in a query, is in what mitmdump prints, saves or exports."""

import json

from tests.conformance.test_logins import REVOKE_URL, TOKEN_URL, echo, post, refresh, sign_in
from tests.lab import wire
from tests.lab.sign_in import REAL, SignInServer

POLICY = f"""
allow: [auth.test, api.test]
logins: {{lab: {{token_url: "{TOKEN_URL}", revoke_url: "{REVOKE_URL}", hosts: [api.test]}}}}
"""


def test_flows_hold_only_stand_ins(start_guard, lab, tmp_path):
    server, flows, har = SignInServer(lab.origin), tmp_path / "flows", tmp_path / "har"
    lab.origin.routes["/echo"] = echo
    extra = ["-w", flows, "--set", f"hardump={har}", "--flow-detail", "4", "--set", "termlog_verbosity=debug"]
    guard = start_guard(POLICY, "mitmdump", extra=extra)
    tokens = sign_in(guard)
    refresh(guard, tokens)
    guard.fetch("https://api.test/echo", headers={"Authorization": f"Bearer {tokens['access_token']}"})
    assert REAL in lab.origin.echoed
    post(guard, {"token": tokens["refresh_token"]}, REVOKE_URL)
    assert server.events == ["sign-in", "refresh", "sign-out"]

    guard.fetch("http://api.test/last")
    wire.wait_for(lambda: "api.test/last" in guard.output)
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    for written in (guard.output, flows.read_text("latin-1"), json.dumps(json.loads(har.read_bytes()))):
        assert tokens["access_token"] in written and REAL not in written
