"""What /proc says about a process and its descendants."""

import os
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


def cpu_seconds(pid: int) -> float:
    ticks = 0
    for member in family(pid):
        with suppress(OSError):
            # Its own time, and that of the children that it has reaped.
            ticks += sum(map(int, _stat(member)[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _status_bytes(pid: int, field: str) -> int:
    total = 0
    for member in family(pid):
        with suppress(OSError):
            lines = Path(f"/proc/{member}/status").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
    return total


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS:")


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which misses no spike."""
    return _status_bytes(pid, "VmHWM:")


def reset_peak(pid: int) -> None:
    for member in family(pid):
        Path(f"/proc/{member}/clear_refs").write_text("5")


def open_descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))
