"""An agent's day in the lab: real traffic of every kind that the log has a record for."""

import re

from egressguard.core.policy.signers import Verified
from egressguard.log.record import verify_record
from egressguard.log.writer import DecisionLog
from tests.lab import network, wire

POLICY = """\
version: 1
allow:
  - llm.example.com
  - packages.example.org
  - "*.docs.example.org"
  - {host: code.example.com, methods: [GET, HEAD], paths: ["/acme/**"]}
  - {host: files.example.com, upload_limit: 50MB/hour}
deny:
  - paste.example.net
clients:
  builder: {from: ["listener:build"]}
  default: {}
"""


def review_url(guard):
    """As the guard printed it."""
    return wire.wait_for(lambda: re.search(r"review +(http\S+)", guard.output), what="the banner")[1]


def refuse(guard, target, port=None):
    with wire.connect(port or guard.port) as sock:
        assert wire.ask(sock, "CONNECT", target, target).status == 403


def work(guard):
    for url, size in (("llm.example.com", 180_000), ("files.example.com", 45_000)):
        assert guard.fetch(f"https://{url}/upload", "POST", body=bytes(size)).status == 200
    assert guard.fetch("https://packages.example.org/bytes/50000").status == 200
    assert guard.fetch("https://code.example.com/acme/app").status == 200
    guard.close_sockets()


def misbehave(guard):
    guard.lab.dns.records["wiki.docs.example.org"] = [network.PRIVATE]
    assert guard.fetch("http://0xa9fea9fe/latest/meta-data/").status == 403
    assert guard.fetch("https://code.example.com/acme/app/git-receive-pack", "POST").status == 403
    for target in ("wiki.docs.example.org:443", "paste.example.net:443"):
        refuse(guard, target)
    guard.close_sockets()


def fleet_policy(issuer):
    return f"""
    clients:
      evals: {{signed_by: {issuer.file}, allow: [llm.example.com], may_grant: ["*.tasks.example.com"]}}
      trial: {{signed_by: {issuer.file}, mode: report}}
    """


def fleet(guard, issuer):
    """Four sandboxes behind one guard. One misbehaves, one fails `verify`, and one is in report mode."""
    results = DecisionLog(guard.log_file, 2**40, None, guard.flags["state"])
    for sandbox, failed in (("job-1", ()), ("job-2", ()), ("job-3", ("direct TCP",))):
        results.write(verify_record(Verified(failed, ()), "evals", sandbox))
    results.close()
    passed = Verified((), ())
    for sandbox, own in (("job-1", "one.tasks.example.com"), ("job-2", "two.tasks.example.com")):
        for host in ("llm.example.com", "llm.example.com", own):
            login = issuer.login(sandbox, own, verified=passed)
            reply = guard.fetch(f"https://{host}/upload", "POST", body=bytes(40_000), proxy_headers=login)
            assert reply.status == 200
    for url in ("https://one.tasks.example.com/", f"http://{network.METADATA}/latest/meta-data/"):
        assert guard.fetch(url, proxy_headers=issuer.login("job-2", verified=passed)).status == 403
    login = issuer.login("new-agent", client="trial")
    assert guard.fetch("https://cdn.example.org/", proxy_headers=login).status == 200
    guard.close_sockets()
