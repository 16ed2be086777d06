"""Which of git's settings are commands, and which files such a command may run.

A shell command cannot be read exactly. A wrong guess either way has a cost: the jail supplies a script that
git outside then runs, or an ordinary file of the project is held back.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# How the keys end whose values git runs.
_KEY_ENDINGS = (
    *("fsmonitor", "clean", "smudge", "process", "textconv", "driver", "external", "difffilter", "helper"),
    *("program", "editor", "pager", "askpass", "command", "cmd", "gitproxy", "uploadpack", "receivepack"),
    "hook",
)
_MORE_KEYS = re.compile(r"pager\..*|(?:difftool|mergetool|lfs)\..*\.path", re.DOTALL)
# Also within quotes, as after `sh -c`, and after a variable for the top of the tree.
_BETWEEN_WORDS = re.compile(r"""(?:\$\w+|[)}])"?/|[\s'"`;&|<>()=]""")
# As in `--stdin-filename main.py`, which only tells a formatter what language it reads.
_NAME_OF_THE_INPUT = re.compile(
    r"""(\s--?(?:stdin-(?:file-?)?(?:name|path)|(?:assume-)?filename(?:-override)?)[= ]+['"]?)[\w./-]+"""
)
# Not protected, although a command names them: a tool's settings, and a program that loads more than itself.
_PROJECT_FILES = re.compile(r"\.(?:json|toml|ya?ml|lock|cfg|ini|txt|md)\Z|(?:^|/)(?:\.?venv|node_modules)/")
_SCRIPT_SUFFIX = r"(?:ba|z)?sh|py|pl|rb|[cm]?[jt]s|php|lua|awk|sed|jq|tcl|el|exs|go|jar|ps1|[rR]"
# A word with a slash, or with the suffix of a script.
_LIKE_A_PROGRAM = re.compile(
    rf"(?=.{{,255}}\Z)(?!.*\.\.)(?:[\w.~-]*(?:/[\w.-]+)+|[\w.][\w.-]*\.(?:{_SCRIPT_SUFFIX}))"
)
# Interpreters, their short options that take code in place of a script, and those that take another value.
_INTERPRETERS = (
    (r"(?:ba|da|z)?sh", r"[a-z]*c[a-z]*", r"[a-z]*[oO]"),
    (r"python[\d.]*", r"[bBEIOqsSu]*[cm]\S*", r"[WX]"),
    (r"perl|ruby|node", r"[a-z\d]*[eE]", r"[Ir]"),
)
_CALL = "|".join(
    rf"(?:{name})(?: +(?:--[\w=-]*|-{valued} +\S+|-(?!{code} |{valued} )\w\S*))*"
    for name, code, valued in _INTERPRETERS
)
_SCRIPT = re.compile(rf"""(?<![\w.-])(?:{_CALL}) +['"]?([\w.][\w.-]{{,254}})(?![\w./-])""")


def is_command(key: str) -> bool:
    return key.endswith(_KEY_ENDINGS) or bool(_MORE_KEYS.fullmatch(key))


def files_of_command(command: str, start: Path) -> Iterator[Path]:
    """Each word that names a file, or a missing script that the jail could supply."""
    command = _NAME_OF_THE_INPUT.sub(r"\1", command.removeprefix("!"))
    words, scripts = _BETWEEN_WORDS.split(command), _SCRIPT.findall(command)
    with suppress(ValueError):
        words += shlex.split(command)
    for word in dict.fromkeys(words):
        path = start / os.path.expanduser(word)
        is_on_search_path = word == words[0] and "/" not in word
        may_come = word in scripts or (_LIKE_A_PROGRAM.fullmatch(word) and not is_on_search_path)
        is_missing = may_come and not os.path.exists(path)
        if (is_missing or os.path.isfile(path)) and not _PROJECT_FILES.search(word):
            yield path
