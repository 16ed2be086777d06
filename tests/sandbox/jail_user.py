"""Runs a command as an ordinary user: python jail_user.py FOLDER... -- COMMAND...

Each FOLDER stays within reach, even below one that only root may enter. LAB_GROUPS lists more group ids.
"""

import os
import subprocess
import sys
from pathlib import Path

# Not 65534, whom root's files seem to belong to in the jail.
USER = 4321


def can_switch_users():
    """Not where the lab itself is a user namespace, made by an ordinary user."""
    return int(Path("/proc/self/uid_map").read_text().split()[2]) > USER


def _open_the_way(folders):
    os.unshare(os.CLONE_NEWNS)
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, handle in handles.items():
        if closed := next(
            (p for p in reversed(folder.parents) if p.exists() and not p.stat().st_mode & 1), None
        ):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "open", closed], check=True)
        if not folder.exists():
            folder.mkdir(parents=True)
            bind = ["mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{handle}", folder]
            subprocess.run(bind, check=True, pass_fds=[handle])


def main(folders, command):
    if can_switch_users():
        work = os.getcwd()
        os.umask(0o022)
        _open_the_way({Path(folder).resolve() for folder in folders})
        os.chdir(work)
        os.setgroups(list(map(int, os.environ.pop("LAB_GROUPS", "").split())))
        os.setgid(USER)
        os.setuid(USER)
    else:
        os.unshare(os.CLONE_NEWUSER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{USER} 0 1"), ("gid_map", f"{USER} 0 1")):
            Path("/proc/self", name).write_text(text)
    os.execv(command[0], command)


if __name__ == "__main__":
    split = sys.argv.index("--")
    main(sys.argv[1:split], sys.argv[split + 1 :])
