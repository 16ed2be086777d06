"""`serve` under the restrictions that a service manager may set."""

import sys

import pytest

from tests.lab.guard import CARRIERS
from tests.lab.programs import need

# What systemd's RestrictAddressFamilies does, before it executes the command.
WITHOUT_NETLINK = """
import ctypes, errno, os, socket, sys
from egressguard.jail.seccomp import _ALLOW, _EQUAL, _ERRNO, _Condition
library = ctypes.CDLL("libseccomp.so.2")
library.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
call, netlink = library.seccomp_syscall_resolve_name(b"socket"), _Condition(0, _EQUAL, socket.AF_NETLINK)
library.seccomp_rule_add_array(context, _ERRNO | errno.EAFNOSUPPORT, call, 1, ctypes.byref(netlink))
library.seccomp_load(context)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("carrier", CARRIERS)
def test_without_netlink_the_guard_says_what_it_needs(start_guard, carrier):
    guard = start_guard("allow: []", carrier, start=False, wrapper=[sys.executable, "-c", WITHOUT_NETLINK])
    assert guard.launch().process.wait(60) == 1
    assert "add AF_NETLINK to RestrictAddressFamilies" in guard.output
    assert "Traceback" not in guard.output


def test_it_serves_and_restarts_on_condas_python_with_no_temporary_folder(start_guard, tmp_path):
    # conda-forge's Python is built against a C library that lacks the function.
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    (tmp_path / "own").mkdir()
    # The working directory is tempfile's last resort. The mounts below /tmp stay writable.
    script = f"""
        mount --bind {tmp_path}/own {tmp_path}/own
        for folder in /tmp /var/tmp; do mount --rbind $folder $folder; mount -o remount,bind,ro $folder; done
        cd /tmp; exec "$@"
    """
    guard = start_guard(
        "allow: [a.test]",
        wrapper=[need("unshare"), "--mount", "sh", "-ec", script, "sh"],
        env={"PYTHONPATH": tmp_path},
        log=tmp_path / "own/decisions.jsonl",
        state=tmp_path / "own/state",
        workers=1,
    )
    guard.restart()
    assert guard.fetch("http://a.test/").status == 200
