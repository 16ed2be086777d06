"""The two namespaces. `seal()` moves this process into the first, for good."""

import atexit
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

HOME = "10.99.0.1"
# An address of the public class on the guard's own interface.
HOME_PUBLIC = "11.9.9.9"
DNS = "10.99.0.53"

# Origins answer here.
PUBLIC = "11.0.0.1"
MORE_PUBLIC = [f"11.0.0.{last}" for last in range(2, 12)]
PUBLIC_V6 = "2a00:11::1"
PUBLIC_NAT64 = "64:ff9b::b00:1"
MIRROR = "10.0.0.5"
DOCUMENTATION_V6 = "2001:db8::5"
FAKE_IP = "198.18.0.7"
ORIGINS = [PUBLIC, *MORE_PUBLIC, PUBLIC_V6, PUBLIC_NAT64, MIRROR, DOCUMENTATION_V6, FAKE_IP]

# Decoys answer here.
METADATA = "169.254.169.254"
PRIVATE = "10.0.0.1"
PUBLIC_DECOY = "11.0.1.1"
DECOYS = [METADATA, PRIVATE, PUBLIC_DECOY, "168.63.129.16", "100.100.100.200", "fd00:ec2::254"]
DECOYS += ["100.96.0.96", "100.80.80.80", "fd00:100::100:200"]
DECOYS += ["64:ff9b::a00:1", "2002:a00:1::", "2001::f5ff:fffe"]

# Routed to the world, which drops their packets.
BLACK_HOLE = "11.0.2.1"
BLACK_HOLE_V6 = "2a00:11::dead"

HOSTS = f"127.0.0.1 localhost\n::1 localhost\n{PUBLIC} in-hosts-file.test\n"
# Through these, glibc could ask the real machine's resolver.
_RESOLVER_SOCKETS = ("/run/nscd", "/run/systemd/resolve")
_IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
_namespaces = {}


class Unavailable(Exception):
    pass


def _ip(commands, **options):
    subprocess.run([_IP, "-batch", "-"], input="\n".join(commands), text=True, check=True, **options)


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _become_root_of_a_user_namespace():
    user, group = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")


def seal():
    """Call from the main thread, before other threads start. Raises Unavailable."""
    if not hasattr(os, "unshare") or not _IP:
        raise Unavailable("the lab needs Linux and iproute2")
    try:
        if os.geteuid() != 0:
            _become_root_of_a_user_namespace()
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
        _namespaces["world"] = _current()
        os.unshare(os.CLONE_NEWNET)
        _namespaces["home"] = _current()
        _replace_name_service()
        _connect()
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"the lab needs the right to make network namespaces: {error}") from None
    for name in [
        name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("EGRESSGUARD_")
    ]:
        del os.environ[name]
    assert_sealed()


def _replace_name_service():
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for target, content in (("/etc/resolv.conf", f"nameserver {DNS}\n"), ("/etc/hosts", HOSTS)):
        with tempfile.NamedTemporaryFile("w", delete=False, prefix="lab-") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o644)
        subprocess.run(["mount", "--bind", file.name, target], check=True)
        atexit.register(os.unlink, file.name)
    for folder in filter(os.path.isdir, _RESOLVER_SOCKETS):
        if not os.path.realpath("/etc/resolv.conf").startswith(folder):
            subprocess.run(["mount", "-t", "tmpfs", "lab", folder], check=True)
        for path in filter(Path.is_socket, Path(folder).iterdir()):
            subprocess.run(["mount", "--bind", "/dev/null", path], check=True)


def _connect():
    far = _namespaces["world"]
    _ip([f"link add home type veth peer name world netns /proc/self/fd/{far}"], pass_fds=[far])
    held = [*ORIGINS, *DECOYS]
    with world():
        _ip(
            [
                "link set lo up",
                "link set world address 02:00:00:00:00:02 up",
                "addr add 10.99.0.2/24 dev world",
                f"addr add {DNS}/24 dev world",
                "addr add fd99::2/64 dev world nodad",
                "neigh add fd99::1 lladdr 02:00:00:00:00:01 dev world",
                *(f"addr add {address} dev lo" for address in held),
                f"route add blackhole {BLACK_HOLE}",
                f"route add blackhole {BLACK_HOLE_V6}",
            ]
        )
    _ip(
        [
            "link set lo up",
            "link set home address 02:00:00:00:00:01 up",
            f"addr add {HOME}/24 dev home",
            f"addr add {HOME_PUBLIC}/32 dev lo",
            "addr add fd99::1/64 dev home nodad",
            "neigh add fd99::2 lladdr 02:00:00:00:00:02 dev home",
            *(
                f"route add {address} via {'fd99::2' if ':' in address else '10.99.0.2'}"
                for address in (*held, BLACK_HOLE, BLACK_HOLE_V6)
            ),
        ]
    )


def assert_sealed():
    """Kernels put idle fallback tunnel devices in every namespace, so only links that are up count."""
    for name, expected in (("home", {"lo", "home"}), ("world", {"lo", "world"})):
        with _inside(name):
            links = json.loads(subprocess.check_output([_IP, "-json", "link", "show", "up"]))
            routes = [
                subprocess.check_output([_IP, family, "route", "show", "default"]) for family in ("-4", "-6")
            ]
        if {link["ifname"] for link in links if link} != expected or any(routes):
            raise RuntimeError(f"the lab's {name} namespace is not sealed: {links} {routes}")


@contextmanager
def _inside(name):
    before = _current()
    os.setns(_namespaces[name], os.CLONE_NEWNET)
    try:
        yield
    finally:
        os.setns(before, os.CLONE_NEWNET)
        os.close(before)


def world():
    """Sockets and processes that this thread makes inside the `with` belong to the world."""
    return _inside("world")


@contextmanager
def dropping(addresses):
    """More black holes, for the length of the `with`."""
    with world():
        _ip([f"route replace blackhole {address}" for address in addresses])
    _ip([f"route add {address} via 10.99.0.2" for address in addresses])
    try:
        yield
    finally:
        _ip([f"route del {address}" for address in addresses])


def free_port():
    """A port on loopback that is free now, below the range that the kernel hands out."""
    while True:
        port = next(_ports)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


_ports = itertools.cycle(range(20000, 30000))
