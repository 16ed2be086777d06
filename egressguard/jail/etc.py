"""The files of /etc that must differ in the jail, since its network and its users do."""

import grp
import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from egressguard.guest.relay.local import own_entries
from egressguard.guest.relay.text import RESOLVER
from egressguard.jail.paths import homes, real
from egressguard.jail.view import View

_SSH_CONFIG = Path("/etc/ssh/ssh_config")


def own_etc(view: View) -> dict[Path, bytes]:
    """What to put in each file's place."""
    files = {
        # No search domain: every name gets an answer, so the first one tried would win.
        "/etc/resolv.conf": f"nameserver {RESOLVER}\n".encode(),
        "/etc/hosts": _hosts(),
        "/etc/nsswitch.conf": re.sub(rb"(?m)^hosts:.*", b"hosts: files dns", _read("/etc/nsswitch.conf")),
        "/etc/passwd": _with_entry("/etc/passwd", os.getuid(), _user()),
        "/etc/group": _with_entry("/etc/group", os.getgid(), _group()),
    }
    # Root's files belong to nobody in the jail, and ssh refuses to include those. Copies are the user's.
    files |= {name: _read(name) for name in _ssh_includes(_SSH_CONFIG, set())}
    found = {}
    for name, content in files.items():
        path = real(Path(name))
        shared = any(map(path.is_relative_to, view.asked_places()))
        if content and not shared and (path.is_file() or (os.path.islink(name) and not view.visible(path))):
            view.keep_links(Path(name))
            found[path] = content
    return found


def _read(name: str | Path) -> bytes:
    """Only what every user may read."""
    with suppress(OSError):
        if os.stat(name).st_mode & 0o004:
            return Path(name).read_bytes()
    return b""


def _hosts() -> bytes:
    """Only the names of this machine. With its entry, another name would reach the guard as an address."""
    entries = dict.fromkeys(own_entries(os.fsdecode(_read("/etc/hosts"))))
    return os.fsencode("".join(f"{address} {name}\n" for address, name in entries))


def _user() -> str:
    name, shell = f"user{os.getuid()}", "/bin/sh"
    with suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        name, shell = account.pw_name, account.pw_shell
    return f"{name}:x:{os.getuid()}:{os.getgid()}::{homes()[0]}:{shell}\n"


def _group() -> str:
    name = f"group{os.getgid()}"
    with suppress(KeyError):
        name = grp.getgrgid(os.getgid()).gr_name
    return f"{name}:x:{os.getgid()}:\n"


def _with_entry(name: str, number: int, entry: str) -> bytes:
    """An account from LDAP or systemd cannot be looked up inside, and ssh does not start without one."""
    others = re.sub(rb"(?m)^[^:\n]*:[^:\n]*:%d:.*\n?" % number, b"", _read(name))
    return os.fsencode(entry) + others


def _ssh_includes(config: Path, seen: set[str]) -> Iterator[str]:
    for patterns in re.findall(r"(?im)^[ \t]*include[ \t=]+(.*)", os.fsdecode(_read(config))):
        for pattern in patterns.replace('"', "").split():
            for name in set(glob(str(_SSH_CONFIG.parent / pattern))) - seen:
                seen.add(name)
                yield name
                yield from _ssh_includes(Path(name), seen)
