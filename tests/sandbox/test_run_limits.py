"""A runaway command leaves the machine usable. Each runaway here also stops by itself."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from tests.sandbox.jail_lab import Jail, write

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
FORKS = """
    import os, resource, subprocess, sys
    _, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (hard, hard))
    started = 0
    try:
        while started < 4500:
            os.posix_spawn("/bin/sleep", ["sleep", "60"], {})
            started += 1
    except BlockingIOError:
        pass
    print(started, flush=True)
    sys.stdin.read()
"""
SIZES = """
    import os
    found = {}
    for line in open("/proc/self/mounts"):
        _, point, kind, *_ = line.split()
        if kind == "tmpfs" and os.path.isdir(point) and not os.statvfs(point).f_flag & os.ST_RDONLY:
            found[os.stat(point).st_dev] = os.statvfs(point)
    print(sum(each.f_blocks * each.f_frsize + each.f_files * 1024 for each in found.values()))
"""


@pytest.fixture
def jail(lab, tmp_path):
    with Jail(tmp_path, "user") as jail:
        yield jail


@pytest.fixture
def small_disk(jail):
    """A folder on a file system of 40 MB."""
    (folder := jail.folder / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40000000,mode=755", "small", folder], check=True)
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.parametrize(("users_limit", "jails_limit"), [(10_000, 4096), (1000, 500)])
def test_endless_forking_stops_and_the_user_can_still_start_programs(jail, users_limit, jails_limit):
    if 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[1] < users_limit:
        pytest.skip(f"this user may not have {users_limit} processes")

    def limit():
        resource.setrlimit(resource.RLIMIT_NPROC, (users_limit, users_limit))

    jail.launch("--", sys.executable, write(jail.work / "forks.py", FORKS), preexec_fn=limit)
    assert jails_limit - 10 < int(jail.process.stdout.readline()) < jails_limit
    with Jail(jail.folder / "other", "user") as other:
        assert other.launch("true", preexec_fn=limit).finish() == 0, other.messages
    assert jail.finish() == 0


@pytest.mark.parametrize("flags", [[], ["--home=kept"], ["--mount=/var:ro"]])
def test_the_folders_in_memory_together_stay_well_under_the_machines_memory(jail, flags):
    assert MEMORY / 4 < int(jail.open(*flags).python(SIZES)) < MEMORY * 0.4
    jail.output("touch /tmp/a /var/tmp/a ~/a /dev/shm/a")
    # The kernel refuses this at once, without taking the memory.
    assert "No space left" in jail.sh(f"fallocate -l {MEMORY // 15} /dev/shm/a").stderr
    assert int(jail.output("df -B1 --output=size /tmp | tail -1")) == pytest.approx(MEMORY / 4, rel=0.01)


@pytest.mark.parametrize("way", ["mount", "home", "output"])
def test_a_command_that_fills_a_disk_is_stopped(jail, small_disk, way):
    flags, target = {
        "mount": (["--mount", small_disk], f"> {small_disk}/big"),
        "home": (["--home=kept", "--state", small_disk / "state"], "> ~/big"),
        "output": ([], ""),
    }[way]
    script = f"head -c 35000000 /dev/zero {target}; sleep 20"
    with (small_disk / "output" if way == "output" else jail.folder / "output").open("w") as output:
        assert jail.launch(*flags, "--", "sh", "-c", script, stdout=output).finish() == 125
    assert f"the command was stopped, because the disk that holds {small_disk}" in jail.messages
    assert shutil.disk_usage(small_disk).free > 0


@pytest.mark.parametrize(("taken", "written"), [(38_000_000, 1_000_000), (40_000_000, 0)])
def test_a_disk_that_was_full_already_does_not_stop_a_run(jail, small_disk, taken, written):
    (small_disk / "old").write_bytes(bytes(taken))
    script = f"head -c {written} /dev/zero > {small_disk}/new; sleep 2.5"
    assert jail.run(script, "--mount", small_disk) == 0, jail.messages


def test_output_that_cannot_be_written_is_an_error(jail, small_disk):
    (small_disk / "old").write_bytes(bytes(40_000_000))
    with (small_disk / "output").open("w") as output:
        assert jail.launch("head", "-c", "1000000", "/dev/zero", stdout=output).finish() == 125
    assert "cannot write to standard output: No space left on device." in jail.messages
