"""`run --verify` with the run's own guard."""

import re
import socket
from urllib.request import ProxyHandler, build_opener

from tests.lab import network
from tests.sandbox.jail_lab import Jail

METADATA = "169.254.169.254"


def metadata_refusals(port):
    metrics = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    return sum(
        map(
            float, re.findall(r'(?m)^egressguard_decisions_total\{address_class="metadata".* (\S+)$', metrics)
        )
    )


def test_the_probes_raise_no_alert_or_question_but_the_commands_own_do(lab, tmp_path, egressguard):
    port = network.free_port()
    with Jail(tmp_path) as jail:
        jail.open("--verify", "--ask", "--name=checked", f"--admin=127.0.0.1:{port}")
        assert "No recent refusals" in jail.output("egressguard why")
        (verified,) = jail.records(event="verify")
        assert (verified["run"], verified["result"], verified["failed"]) == ("checked", "passed", [])
        assert "isolation" in verified["warned"]
        probes = jail.records(decision="deny")
        assert all(each["probe"] for each in probes)
        assert jail.records(address_class="metadata")
        assert (metadata_refusals(port), jail.records(event="question")) == (0, [])

        # It sends just what verify sent.
        refusal = jail.output(f"curl -s --user-agent egressguard-verify http://{METADATA}/")
        assert "metadata service" in refusal
        assert "ask your operator" not in refusal
        assert "probe" not in jail.records(decision="deny")[-1]
        assert metadata_refusals(port) == 1
        assert jail.finish() == 0
    assert "refused 1 request " in jail.messages
    assert egressguard("log", "--verify", "--log", jail.log, "--state", jail.log.parent).returncode == 0


def test_a_failure_is_recorded_and_the_command_never_starts(lab, tmp_path):
    with Jail(tmp_path) as jail, socket.socket(socket.AF_UNIX) as decoy:
        decoy.bind(str(path := tmp_path / "docker.sock"))
        assert jail.run("touch ran", "--verify", "--no-overlay", f"--mount={path}") == 125
    assert "host sockets: can run commands on the host" in jail.messages
    assert not (jail.work / "ran").exists()
    assert jail.records(event="verify")[0]["failed"] == ["host sockets"]
