"""`run --ask`: the user sees the question and answers it, and nothing in the jail can."""

import json
import os
import re
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest

from egressguard.jail import SOCKET
from tests.lab import network, wire
from tests.lab.lab import HELLO
from tests.sandbox.jail_lab import Jail, write


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path) as jail:
        yield jail


def test_only_the_user_outside_can_answer(jail, lab, egressguard):
    # The worst case: the state folder lies in the working directory, and the policy allows the page's port.
    state, port = jail.work / "state", network.free_port()
    jail.open("--ask", f"--admin=127.0.0.1:{port}", f"--state={state}", f"--allow=127.0.0.1:{port}")
    jail.output("curl -sS http://new.test/ > answer 2>&1 &")
    wire.wait_for(lambda: "new.test:80 is waiting for an answer" in jail.messages)
    (control,) = state.glob("asks/*.sock")
    url = re.search(r"the review page is at (\S+)", jail.messages)[1]
    assert build_opener(ProxyHandler({})).open(url).status == 200
    assert "listening" not in jail.messages and "egressguard approve" not in jail.messages

    attempts = (
        f"egressguard approve new.test --state {state}",
        f"test -e {control}",
        "mv state moved",
        f"curl -fs --noproxy '*' '{url}'",
        # The relay would keep these inside the jail, so they go straight to the guard.
        *(
            f"curl -fs --unix-socket {SOCKET} -X {method} --request-target '{target}' '{url}'"
            for method, target in (("GET", url), ("CONNECT", f"127.0.0.1:{port}"))
        ),
    )
    assert jail.successes(*attempts) == []
    assert [(each["method"], each["reason"]) for each in jail.records(port=port)] == [
        ("GET", "address_not_allowed"),
        ("CONNECT", "address_not_allowed"),
    ]
    assert urlsplit(url).port == port and not lab.dns.asked("new.test")
    (question,) = json.loads(egressguard("asks", "--json", "--state", state).stdout)
    assert f"this run is named {question['run']}." in jail.messages

    assert egressguard("approve", "new.test", "--state", state).returncode == 0
    jail.wait_until("test -s answer")
    assert jail.output("cat answer") == HELLO.decode().strip()


def test_the_jail_cannot_supply_the_command_that_answers(jail):
    script = write(jail.work / "tools/decide", "#!/bin/sh\ngrep -q wanted.test\n")
    script.chmod(0o755)
    jail.environment["PATH"] = f"{jail.work}/planted:{jail.environment['PATH']}"
    jail.open("--no-overlay", f"--ask-command={script}")
    jail.output("mkdir planted; echo '#!/bin/sh' > planted/grep; chmod +x planted/grep")
    assert jail.successes("echo >> tools/decide", "mv tools moved", "curl -f http://other.test/") == []
    assert jail.successes("curl -f http://wanted.test/")


def test_the_pages_port_cannot_be_forwarded(jail):
    assert jail.run("true", "--admin=127.0.0.1:9751", "--forward=9751") == 2
    assert "the guard's own --admin port" in jail.messages


def test_a_question_shows_in_the_title_and_on_the_desktop(jail):
    notified = jail.folder / "notified"
    write(jail.home / "bin/notify-send", f'#!/bin/sh\necho "$@" > {notified}').chmod(0o755)
    jail.environment |= {"TERM": "xterm", "DBUS_SESSION_BUS_ADDRESS": "disabled:"}
    jail.environment["PATH"] = f"{jail.home}/bin:{jail.environment['PATH']}"
    master, terminal = os.openpty()
    jail.launch("--ask", "--", "curl", "-s", "http://new.test/", stdin=terminal, stdout=terminal)
    os.close(terminal)
    status, seen = "new.test:80 is waiting: press Ctrl-]", b""
    while not seen.endswith(b"\a"):
        seen += os.read(master, 1000)
    assert seen.decode() == f"\x1b[22;0t\x1b]2;egressguard: {status}\x1b\\\a"
    if not os.path.exists("/usr/bin/notify-send"):
        wire.wait_for(lambda: notified.exists() and status in notified.read_text())
    jail.process.terminate()
    jail.process.wait(60)
    os.close(master)
