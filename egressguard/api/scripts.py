"""The shell scripts through which a `Sandbox` does its work, the same in the jail and in any image.

They run inside the sandbox, with its rights. So no link or path can lead them to a file of the host's.
"""

import errno
import os
import shlex
from collections.abc import Mapping, Sequence

SHELL = ("/bin/sh", "-c")

# Each command is marked with a number, as its hard limit on file locks. Linux no longer enforces that limit,
# and every descendant inherits it, even one that starts a session of its own or clears its variables.
# Shells differ in the limit's letter.
# The folder and the variables come as the first line of input, since every user of the machine can read
# a command's arguments.
_START = """
ulimit -x "$1" 2>/dev/null || ulimit -w "$1" || exit 125
shift
IFS= read -r egressguard_line && set -- '
' "$@" && eval "$egressguard_line" && shift || exit 125
exec "$@"
"""

# Kills each process that has the mark, and looks again until it finds no new one.
END = """
killed=' ' again=yes
while [ "$again" ]; do
    again=
    for folder in /proc/[0-9]*; do
        pid=${folder#/proc/}
        case $killed in *" $pid "*) continue ;; esac
        while read -r _ first second _ hard _; do
            if [ "$first $second $hard" = "file locks $1" ]; then
                kill -s KILL "$pid"
                killed="$killed$pid " again=yes
            fi
        done <"$folder/limits"
    done
done
exit 0
"""

# The system's programs come first, and report their errors in English.
_PLAIN = "export PATH=/usr/bin:/bin:$PATH LC_ALL=C; "
# Of a folder, BusyBox's `head` says only "I/O error".
READ = _PLAIN + '[ -d "$1" ] && exec cat "$1"; exec head -c "$2" -- "$1"'
WRITE = _PLAIN + 'mkdir -p -- "$2" && exec cat >"$1"'


def start(mark: int, command: Sequence[str]) -> list[str]:
    return [*SHELL, _START, "sh", str(mark), *command]


def first_line(cwd: str | None, env: Mapping[str, str]) -> bytes:
    """What `start` reads before the command's own input. Raises ValueError."""
    steps = [f"cd -P {shlex.quote(as_argument(cwd))}"] if cwd else []
    for name, value in env.items():
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"{name!r} is not a variable's name")
        steps.append(f"export {name}={shlex.quote(value)}")
    # A line break can only be inside single quotes. The script keeps one in $1.
    line = " && ".join(steps).replace("\n", "'\"$1\"'")
    if "\0" in line:
        raise ValueError("embedded null byte")
    return os.fsencode(line) + b"\n"


def as_argument(path: str) -> str:
    """So that no name is taken for an option, or for standard input."""
    return os.path.join(".", path)


def failure(said: bytes, path: str) -> OSError:
    """The error that READ or WRITE reported, of the class that `open` would raise."""
    text = said.decode(errors="replace").strip()
    code = next((each for each in errno.errorcode if text.endswith(f": {os.strerror(each)}")), None)
    return OSError(code, os.strerror(code), path) if code else OSError(errno.EIO, ascii(text[-200:]), path)
