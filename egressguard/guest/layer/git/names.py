"""Which of a git folder's files may leave the jail. What is not named here may not."""

import os
import re
from pathlib import Path

from egressguard.guest.layer import files

_HASH = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
HASH = re.compile(_HASH)
_REF_PART = r"(?!\.)[^\x00-\x20\x7f~^:?*\[\\/]+(?<!\.lock)"
# A replacement would make `git log` show the reviewer another commit than the one that gets pushed.
REF_NAME = re.compile(rf"HEAD|refs/(?!replace/){_REF_PART}(?:/{_REF_PART})*")
REF_VALUE = re.compile(rf"{_HASH}|ref: refs/{_REF_PART}(?:/{_REF_PART})*|ref: refs/heads/\.invalid")
# Named by their content, so one that exists is never replaced. A pack goes by the name of its index.
OBJECT = re.compile(
    r"objects/[0-9a-f]{2}/[0-9a-f]{38,62}|objects/pack/[a-z]+-[0-9a-f]{40,64}\.idx"
    rf"|lfs/objects/[0-9a-f]{{2}}/[0-9a-f]{{2}}/{_HASH}"
)
# A part of a split index. It is never replaced either, and is checked along with the index that names it.
SHARED_INDEX = re.compile(rf"sharedindex\.{_HASH}")
_ANY = re.compile(rb".*", re.DOTALL)
# Each name, and what the file must hold. A folder of logs must not pass for a repository: each line has a
# space and no name has, so a log can be neither a config nor the path in a `commondir`.
_PLAIN = {
    re.compile(rf"logs/(?:{REF_NAME.pattern})"): re.compile(rf"(?:{_HASH} {_HASH} [^\n]*\n)*+".encode()),
    re.compile("MERGE_HEAD"): re.compile(rf"(?:{_HASH}\n)*+".encode()),
    re.compile(r"(?:ORIG|FETCH|CHERRY_PICK|REVERT)_HEAD|MERGE_(?:MSG|MODE)|SQUASH_MSG|shallow"): _ANY,
    re.compile(r"description|info/(?:exclude|sparse-checkout)"): _ANY,
}
# Git makes these again when it needs them.
NEEDLESS = re.compile(
    r".*\.lock|[A-Z_]+_EDITMSG|AUTO_MERGE|REBASE_HEAD|MERGE_RR|gc\.(?:log|pid)|info/refs|(?:rr-cache|lfs)/.*"
    r"|hooks/[\w-]+\.sample"
)
# Each holds a rebase or the like that is in progress. To git it does so even when it is empty.
OPERATIONS = ("rebase-merge", "rebase-apply", "sequencer")
CONFIGS = ("config", "config.worktree")
_LONGEST_HEAD = 4096


def is_repository(folder: Path) -> bool:
    """By names alone, as a link that leads nowhere today may lead somewhere tomorrow."""

    def has(name: str) -> bool:
        return files.status(folder / name) is not None

    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def has_head(folder: Path) -> bool:
    """Whether it is a repository in good order. Nothing leaves one that is not."""
    if (found := files.status(folder / "HEAD")) and found.st_size > _LONGEST_HEAD:
        return False
    head = os.fsdecode(files.read(folder / "HEAD")).rstrip("\n")
    return bool(REF_VALUE.fullmatch(head)) and is_repository(folder)


def content_rule(name: str) -> re.Pattern[bytes] | None:
    return next((content for names, content in _PLAIN.items() if names.fullmatch(name)), None)
