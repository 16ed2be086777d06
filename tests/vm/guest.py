"""A QEMU microvm under software emulation, whose only device is vsock, and its initial file system."""

import lzma
import re
import shutil
import subprocess
from pathlib import Path

from tests.lab import wire
from tests.lab.guard import BIN, ROOT

KERNEL = ROOT / ".cache" / "vm" / "kernel"
PYTHON = Path("/usr/bin/python3")
# In the order of loading. One that is built into the kernel has no file.
MODULES = ("virtio", "virtio_ring", "virtio_mmio", "vsock")
MODULES += ("vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport")
MEMORY = "512M"


def _put(root, name, data, mode=0o755):
    path = root / str(name).lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)


def _output(*command):
    return subprocess.check_output([str(part) for part in command])


def build_initramfs(folder, trusted_root):
    """Busybox, this machine's curl and Python, and the two exported files. No package of ours."""
    root = folder / "root"
    library = Path(_output(PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))").decode().strip())
    unused = shutil.ignore_patterns("test", "config-*", "dist-packages", "sitecustomize.py")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused)
    programs = {
        PYTHON: PYTHON,
        "/usr/bin/curl": shutil.which("curl"),
        "/bin/busybox": shutil.which("busybox"),
    }
    modules = [*library.glob("lib-dynload/_ssl*.so"), *library.glob("lib-dynload/_ctypes.*.so")]
    linked = subprocess.run(["ldd", *programs.values(), *modules], capture_output=True, text=True)
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", linked.stdout)}
    for name, source in (programs | libraries).items():
        _put(root, name, Path(source).read_bytes())
    for number, name in enumerate(MODULES):
        for module in KERNEL.rglob(f"{name}.ko*"):
            data = module.read_bytes()
            _put(root, f"modules/{number}.ko", lzma.decompress(data) if module.suffix == ".xz" else data)

    for name in ("proc", "sys", "dev", "tmp", "usr/local/bin"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "usr/bin/env").symlink_to("/bin/busybox")
    for command in ("relay", "verify"):
        _output(BIN / "egressguard", command, "--export", root / f"usr/local/bin/egressguard-{command}")
    variables = _output(BIN / "egressguard", "env", "--format", "shell")
    variables += b"export SSL_CERT_FILE=/etc/root.pem CURL_CA_BUNDLE=/etc/root.pem\n"
    _put(root, "etc/egressguard.env", variables, 0o644)
    _put(root, "etc/root.pem", trusted_root.read_bytes(), 0o644)
    _put(root, "etc/passwd", b"root:x:0:0::/:/bin/sh\nagent:x:1000:1000::/tmp:/bin/sh\n", 0o644)
    _put(root, "init", Path(__file__).with_name("init").read_bytes())
    with (folder / "initramfs").open("wb") as archive:
        command = "find . | cpio --quiet --create --format newc --owner 0:0"
        subprocess.run(command, shell=True, cwd=root, stdout=archive, check=True)
    return folder / "initramfs"


class Guest:
    """A connection to the host's vsock port P arrives at the Unix socket `{uds_path}_P`."""

    def __init__(self, stack, initramfs, uds_path):
        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen([str(part) for part in command], **options))
            stack.callback(process.kill)
            return process

        control = uds_path.with_name("vhost")
        start("vhost-device-vsock", "--guest-cid", 3, "--socket", control, "--uds-path", uds_path)
        wire.wait_for(control.exists, what="vhost-device-vsock to listen")
        self._qemu = start(
            *("qemu-system-x86_64", "-accel", "tcg", "-machine", "microvm,memory-backend=ram,rtc=on"),
            *("-m", MEMORY, "-object", f"memory-backend-memfd,id=ram,size={MEMORY},share=on"),
            *("-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"),
            *(
                "-chardev",
                f"socket,id=vsock,path={control}",
                "-device",
                "vhost-user-vsock-device,chardev=vsock",
            ),
            *("-kernel", next(KERNEL.glob("boot/vmlinuz-*")), "-initrd", initramfs, "-serial", "stdio"),
            *("-append", "console=ttyS0 loglevel=1 panic=-1 tsc_early_khz=2000000"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self._result()

    def _result(self):
        lines = []
        for line in self._qemu.stdout:
            if end := re.search(r"== (\d+) ==$", line):
                return int(end[1]), "".join(lines).strip()
            lines.append(line)
            print(line, end="")
        raise AssertionError("the guest stopped")

    def run(self, command):
        """The exit status and output of a shell command, run by an ordinary user."""
        print(f"\nguest$ {command}")
        print(command, file=self._qemu.stdin, flush=True)
        return self._result()
