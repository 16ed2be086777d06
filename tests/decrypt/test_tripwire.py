"""What the tripwire does for each request must not grow with the hosts that are in use."""

import asyncio

from egressguard.core.policy.hosts import read_host
from egressguard.core.policy.patterns import read_pattern
from egressguard.core.policy.secrets import Secret, Source
from egressguard.decrypt.secrets import tripwire
from egressguard.decrypt.secrets.search import SecretSet
from egressguard.decrypt.secrets.store import SecretStore


def test_one_search_serves_a_hundred_hosts_with_their_own_credentials(tmp_path, monkeypatch):
    built, secrets = [], []
    for number in range(100):
        monkeypatch.setenv(f"KEY{number}", f"credential-number-{number:03}")
        host = read_pattern(f"host{number}.test")[0]
        secrets.append(Secret(Source(f"KEY{number}"), None, (host,), of_credential=True))
    monkeypatch.setattr(tripwire, "SecretSet", lambda values: built.append(1) or SecretSet(values))

    async def use_each_host():
        wire = tripwire.Tripwire(tuple(secrets), SecretStore(tmp_path), None)
        built.clear()
        for number in [*range(100)] * 2:
            await wire.check_name(host := read_host(f"host{number}.test"))
            watched = wire.watched_at(host)
            assert watched.find(b"credential-number-%03d" % number) is None
            assert watched.find(b"credential-number-%03d" % ((number + 1) % 100))

    asyncio.run(use_each_host())
    assert len(built) == 1
