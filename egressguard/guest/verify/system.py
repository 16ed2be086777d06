"""What the kernel says of this process: its rights, and what it runs in."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

MICROVM, VM, GVISOR, CONTAINER, NOTHING = "a microVM", "a virtual machine", "gVisor", "a container", "nothing"

# In the order of their bits in linux/capability.h.
_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT
    SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ
    PERFMON BPF CHECKPOINT_RESTORE
"""
# The kernel gives its first namespaces these inode numbers.
_FIRST_NAMESPACES = {"pid": 0xEFFFFFFC, "user": 0xEFFFFFFD}
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")
_HYPERVISORS = ("qemu", "kvm", "vmware", "virtual", "xen", "parallels", "google compute", "cloud hypervisor")


class Isolation(NamedTuple):
    kind: str
    sign: str

    @property
    def shares_kernel(self) -> bool:
        return self.kind in (CONTAINER, NOTHING)

    @property
    def is_machine(self) -> bool:
        return self.kind in (MICROVM, VM)


def read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def read_if_there(path: str) -> str:
    try:
        return read(path)
    except OSError:
        return ""


def status(field: str) -> str:
    fields = (line.partition(":") for line in read("/proc/self/status").split("\n"))
    return next((value.strip() for name, _, value in fields if name == field), "0")


def capabilities() -> list[str]:
    """The permitted set, as a process may make any of it effective."""
    bits = int(status("CapPrm"), 16)
    return [name for bit, name in enumerate(_CAPABILITIES.split()) if bits >> bit & 1]


def has_own_namespace(kind: str) -> bool:
    with suppress(OSError):
        return os.stat(f"/proc/self/ns/{kind}").st_ino != _FIRST_NAMESPACES[kind]
    return False


def isolation() -> Isolation:
    """The innermost boundary: a container in a cloud machine shares that machine's kernel."""
    version = read_if_there("/proc/version")
    if "gvisor" in version.lower() or "4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016" in version:
        return Isolation(GVISOR, "by its kernel version")
    if " kataShared " in read_if_there("/proc/self/mountinfo"):
        return Isolation(MICROVM, "by Kata's shared folder")
    if read_if_there("/proc/1/comm").strip() == "bwrap":
        return Isolation(CONTAINER, "bubblewrap is process 1")
    for path in filter(os.path.exists, _CONTAINER_FILES):
        return Isolation(CONTAINER, f"{path} exists")
    for kind in filter(has_own_namespace, _FIRST_NAMESPACES):
        return Isolation(CONTAINER, f"it has its own {kind} namespace")
    maker = " ".join(read_if_there(f"/sys/class/dmi/id/{name}") for name in ("sys_vendor", "product_name"))
    maker = " ".join(maker.split())
    emulated = "hypervisor" in read_if_there("/proc/cpuinfo").split()
    if not maker and (emulated or os.path.isdir("/sys/bus/virtio/devices/virtio0")):
        return Isolation(MICROVM, "a hypervisor, and no PC firmware")
    if emulated or any(name in maker.lower() for name in _HYPERVISORS):
        return Isolation(VM, maker)
    return Isolation(NOTHING, "no sign of a container or a hypervisor")
