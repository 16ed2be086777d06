"""What /proc says about a process and its descendants."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path


def family(pid: int) -> list[int]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(path.name)] = int(_stat(path.name)[1])
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def _stat(pid: int | str) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def kill(pid: int) -> None:
    for member in family(pid):
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


def own_and_kernel_seconds(pid: int) -> tuple[float, float]:
    own = kernel = 0
    for member in family(pid):
        with suppress(OSError):
            # Its own time, and that of the children that it has reaped.
            ticks = list(map(int, _stat(member)[11:15]))
            own, kernel = own + ticks[0] + ticks[2], kernel + ticks[1] + ticks[3]
    return own / os.sysconf("SC_CLK_TCK"), kernel / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    return sum(own_and_kernel_seconds(pid))


def wait_until_quiet(pid: int) -> None:
    """Until they use less than a tenth of a core, or for two seconds."""
    # What clock_getcpuclockid(3) returns. The ticks in /proc are too coarse for so short a look.
    clocks, step, before = [~member << 3 | 2 for member in family(pid)], 0.01, None
    for _ in range(200):
        used = 0.0
        for clock in clocks:
            with suppress(OSError):
                used += time.clock_gettime(clock)
        if before is not None and used - before < step / 10:
            return
        before = used
        time.sleep(step)


def _status_bytes(pid: int, field: str, file: str = "status") -> int:
    total = 0
    for member in family(pid):
        with suppress(OSError):
            lines = Path(f"/proc/{member}/{file}").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
    return total


def file_bytes(pid: int) -> int:
    return _status_bytes(pid, "RssFile:")


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS:")


def proportional_bytes(pid: int) -> int:
    """A page that workers share counts once."""
    return _status_bytes(pid, "Pss:", "smaps_rollup")


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which misses no spike."""
    return _status_bytes(pid, "VmHWM:")


def reset_peak(pid: int) -> None:
    for member in family(pid):
        Path(f"/proc/{member}/clear_refs").write_text("5")


def open_descriptors(pid: int) -> int:
    total = 0
    for member in family(pid):
        with suppress(OSError):
            total += len(os.listdir(f"/proc/{member}/fd"))
    return total
