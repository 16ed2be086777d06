"""No real token, credential in a query or AWS key is in what mitmdump prints, saves or exports."""

import json

from tests.conformance.test_logins import REVOKE_URL, TOKEN_URL, echo, post, refresh, sign_in
from tests.lab import wire
from tests.lab.sign_in import REAL, SignInServer

POLICY = f"""
allow:
  - auth.test
  - api.test
  - {{host: query.test, credential: {{query: key, from_env: KEY}}}}
  - {{host: aws.test, credential: {{aws_sigv4: {{service: s3, region: eu-west-1}}}}}}
logins: {{lab: {{token_url: "{TOKEN_URL}", revoke_url: "{REVOKE_URL}", hosts: [api.test]}}}}
"""
ENV = dict.fromkeys(("KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"), REAL) | {"AWS_ACCESS_KEY_ID": "ID"}


def test_flows_hold_only_stand_ins(start_guard, lab, tmp_path):
    server, flows, har = SignInServer(lab.origin), tmp_path / "flows", tmp_path / "har"
    lab.origin.routes["/echo"] = echo
    extra = ["-w", flows, "--set", f"hardump={har}", "--flow-detail", "4", "--set", "termlog_verbosity=debug"]
    guard = start_guard(POLICY, "mitmdump", extra=extra, env=ENV)
    tokens = sign_in(guard)
    refresh(guard, tokens)
    guard.fetch("https://api.test/echo", headers={"Authorization": f"Bearer {tokens['access_token']}"})
    assert REAL in lab.origin.echoed
    for host in ("query.test", "aws.test"):
        assert guard.fetch(f"https://{host}/echo").status == 200
        assert REAL in lab.origin.echoed
    post(guard, {"token": tokens["refresh_token"]}, REVOKE_URL)
    assert server.events == ["sign-in", "refresh", "sign-out"]

    guard.fetch("http://api.test/last")
    wire.wait_for(lambda: "api.test/last" in guard.output)
    guard.process.terminate()
    assert guard.process.wait(30) == 0
    for written in (guard.output, flows.read_text("latin-1"), json.dumps(json.loads(har.read_bytes()))):
        assert tokens["access_token"] in written and REAL not in written
