"""The recipe in deploy/ for shipping the log, with a real rsyslog at each end."""

import subprocess

import pytest
import trustme

from egressguard.log.reader import LogReader
from egressguard.log.rotation import rotated_files
from tests.lab import network, wire
from tests.lab.guard import ROOT
from tests.lab.programs import need, run


@pytest.fixture
def rsyslog(tmp_path):
    """Starts one end with the shipped file, in which only the places differ."""
    authority, port, processes = trustme.CA(), network.free_port(), []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("guard", "logs"):
        issued = authority.issue_cert(f"{name}.example.com")
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")

    def start(end, log):
        text = (ROOT / "deploy" / f"rsyslog-{end}.conf").read_text()
        for shipped, here in {
            "/etc/rsyslog.d/tls": tmp_path,
            'target="logs.example.com"': 'target="127.0.0.1"',
            "2514": port,
            "/var/log/egressguard/": f"{log.parent}/",
            "/var/log/egressguard-copy/decisions.jsonl": log,
        }.items():
            text = text.replace(shipped, str(here))
        (work := tmp_path / end).mkdir()
        (work / "rsyslog.conf").write_text(f'global(workDirectory="{work}")\n{text}')
        command = [need("rsyslogd"), "-n", "-f", work / "rsyslog.conf", "-i", work / "pid"]
        processes.append(subprocess.Popen(command))
        return work

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_the_copy_is_whole_and_verifies_after_rotations_and_an_absent_receiver(
    start_guard, rsyslog, egressguard, tmp_path
):
    guard, copy = start_guard("allow: []", log_rotate="20KB", workers=1), tmp_path / "copy.jsonl"
    spool = rsyslog("sender", guard.log_file)

    def spooled():
        return b"".join(path.read_bytes() for path in spool.glob("egressguard.0*"))

    def copied():
        return copy.read_bytes() if copy.exists() else b""

    def refuse_until_rotated(shipped):
        before = len(rotated_files(guard.log_file))
        while len(rotated_files(guard.log_file)) == before:
            assert guard.fetch("http://a.test/a%20%22b").status == 403
        # rsyslog must see each file, which at this size could come and go within milliseconds.
        last = guard.fetch("http://a.test/").id.encode()
        wire.wait_for(lambda: last in shipped(), 60, "the new file to be read")
        guard.close_sockets()

    wire.wait_for(spooled, 60, "the sender to start")
    refuse_until_rotated(spooled)
    rsyslog("receiver", copy)
    wire.wait_for(copied, 60, "the receiver to start")
    for _ in range(3):
        refuse_until_rotated(copied)
    guard.process.terminate()
    guard.process.wait(60)

    written = {line for _, _, line in LogReader(guard.log_file).lines() if line}
    wire.wait_for(lambda: set(copied().splitlines()) == written, 60, "the last records")
    # After an outage a line may arrive twice.
    once = run(need("awk"), "!seen[$0]++", copy, env={}).stdout
    key = guard.folder / "state" / "log.key.pub"
    result = egressguard("log", "--log", "-", "--verify", "--key", key, input=once)
    assert result.returncode == 0, result.stdout
