"""The jail's home folder: the files that it starts with, and the one that lasts between runs."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from egressguard.jail.paths import homes, real
from egressguard.jail.view import View
from egressguard.workspace import files

# Who commits, and habits. Nothing that names a program, a key or a password.
_GIT_SETTINGS = (
    r"^((user|author|committer)\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|push\.(default|autosetupremote)|core\.(autocrlf|eol)|merge\.conflictstyle|filter\.lfs\.clean)$"
)
# What `git lfs install` sets. Without it, git would commit large files whole.
_LFS = b"""[filter "lfs"]
\tclean = git-lfs clean -- %f
\tsmudge = git-lfs smudge -- %f
\tprocess = git-lfs filter-process
\trequired = true
"""


def git_settings(view: View) -> dict[str, bytes]:
    """As they are in the working directory, since `includeIf` may give a project its own identity."""
    found, home = {}, homes()[0]
    ignore = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git/ignore").absolute()
    if not view.changeable(ignore):
        with suppress(OSError):
            found[".config/git/ignore"] = files.read(real(ignore))
    if git := view.program("git"):
        command = [str(git), "config", "--global", "--includes", "--null", "--get-regexp", _GIT_SETTINGS]
        with suppress(subprocess.TimeoutExpired):
            said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
            found[".gitconfig"] = b"".join(map(_as_config, said.split(b"\0")[:-1]))
    return {name: content for name, content in found.items() if content}


def _as_config(setting: bytes) -> bytes:
    key, has_value, value = setting.partition(b"\n")
    if key == b"filter.lfs.clean":
        return _LFS
    escaped = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
    return b'[%b]\n\t%b = "%b"\n' % (*key.split(b"."), escaped if has_value else b"true")


def project_home_name(name: str, project: Path) -> str:
    """No name that --home accepts has an @, so this one is the project's alone."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", project.name)[:30]
    return f"{name}@{stem}-{_digest(os.fsencode(project))[:16]}"


def file_mode(content: bytes) -> int:
    """A shared skill may have scripts, which the agent runs by their names."""
    return 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644


def lasting_home(state: Path, name: str) -> Path:
    folder = real(state) / "homes" / name
    for each in (real(state), folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def furnish(home: Path, wanted: Mapping[str, bytes]) -> None:
    """Keeps our files in a lasting home up to date, but for those that the jail has changed or replaced."""
    written = _written(home)
    for name in {*written, *wanted}:
        # The jail may have left a link on the way, which `files` refuses to follow.
        with suppress(OSError):
            present = _digest(files.read(home / name)) if files.status(home / name) else None
            if present not in (None, written.get(name)):
                continue
            if name not in wanted:
                files.remove(home / name)
                del written[name]
            elif present != _digest(wanted[name]):
                files.write(home / name, wanted[name])
                files.set_mode(home / name, file_mode(wanted[name]))
                written[name] = _digest(wanted[name])
    with suppress(OSError):
        files.write(record_of(home), json.dumps({"version": 1, "written": written}).encode())


def was_given_another(home: Path, name: str, content: bytes) -> bool:
    """Whether `furnish` last wrote something else under that name."""
    return _written(home).get(name) not in (None, _digest(content))


def record_of(home: Path) -> Path:
    return home.with_name(f".{home.name}.json")


def _written(home: Path) -> dict[str, str]:
    written: dict[str, str] = {}
    with suppress(OSError, ValueError):
        written = json.loads(record_of(home).read_bytes())["written"]
    return written


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
