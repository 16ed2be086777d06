"""deploy/egressguard.service as systemd reads it, and the message that tells systemd of readiness."""

import re
import socket

import pytest

from tests.lab.guard import BIN, ROOT
from tests.lab.programs import need, run

UNIT = ROOT / "deploy" / "egressguard.service"


def test_systemd_accepts_every_line_of_the_unit_and_rates_it_as_confined(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/egressguard/bin", str(BIN)))
    verified = run(need("systemd-analyze"), "verify", unit, env={})
    # It only warns of a key that it does not know.
    assert verified.returncode == 0 and UNIT.name not in verified.stderr, verified.stderr
    rated = run(need("systemd-analyze"), "security", "--offline=true", "--threshold=20", unit, env={})
    assert rated.returncode == 0, rated.stdout


def test_each_variable_of_the_unit_is_a_flag_of_serve(egressguard):
    flags = re.findall(r"--([\w-]+)", egressguard("serve", "--help").stdout)
    variables = re.findall(r"EGRESSGUARD_(\w+)", UNIT.read_text())
    assert variables and set(variables) <= {flag.upper().replace("-", "_") for flag in flags}


@pytest.mark.parametrize(("workers", "abstract"), [(0, False), (2, True)])
def test_the_main_process_says_that_it_is_ready_once_it_serves(start_guard, tmp_path, workers, abstract):
    address = f"{'@' * abstract}{tmp_path}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.settimeout(60)
        options = {"workers": workers, "quiet": True, "env": {"NOTIFY_SOCKET": address}}
        guard = start_guard("allow: [a.test]", start=False, **options).launch()
        message, [(_, _, sender)], _, _ = manager.recvmsg(100, 100)
    assert message == b"READY=1"
    # By default, systemd takes the message from the main process alone.
    assert memoryview(sender).cast("i")[0] == guard.process.pid
    assert guard.fetch("http://a.test/").status == 200
