"""Which of a git folder's files may leave the jail. What is not named here may not."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from errno import EINVAL, ENOENT
from functools import partial
from pathlib import Path

from egressguard.sandbox.layer import files

type Settings = dict[str, list[str]]

_HASH = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
HASH = re.compile(_HASH)
_REF_PART = r"(?!\.)[^\x00-\x20\x7f~^:?*\[\\/]+(?<!\.lock)"
# A replacement would make `git log` show the reviewer another commit than the one that gets pushed.
REF_NAME = re.compile(rf"HEAD|refs/(?!replace/){_REF_PART}(?:/{_REF_PART})*")
REF_VALUE = re.compile(rf"{_HASH}|ref: refs/{_REF_PART}(?:/{_REF_PART})*|ref: refs/heads/\.invalid")
# Named by their content, so one that exists is never replaced. A pack goes by the name of its index.
OBJECT = re.compile(
    r"objects/[0-9a-f]{2}/[0-9a-f]{38,62}|objects/pack/[a-z]+-[0-9a-f]{40,64}\.idx"
    rf"|lfs/objects/[0-9a-f]{{2}}/[0-9a-f]{{2}}/{_HASH}|sharedindex\.{_HASH}"
)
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
CONFIGS = ("config", "config.worktree")
_LONGEST_HEAD = 4096
_COMPLAINT = re.compile(rb"error: |Ignoring path")
_INDEX_OPTIONS = (
    # Or git would take /bin/sh for a sign that a skipped bin/sh is checked out.
    *("-c", "sparse.expectFilesOutsideOfPatterns=true"),
    # Or it would pass over a name such as `git~1`, which the index can hold all the same.
    *("-c", "core.protectNTFS=false", "-c", "core.protectHFS=false"),
)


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


def _parse_settings(listing: bytes) -> Settings:
    found: Settings = {}
    for line in os.fsdecode(listing).split("\0")[:-1]:
        key, has_value, value = line.partition("\n")
        found.setdefault(key, []).append(value if has_value else "true")
    return found


class Git:
    """Git as a reader of its own formats. It is never run in a folder that the jail could write to."""

    def __init__(self, program: str | None) -> None:
        self._program = program

    def _run(
        self, *arguments: str, given: bytes = b"", variables: Mapping[str, str] = {}, strict: bool = False
    ) -> bytes:
        """If `strict`, it has failed also where git reports an error and carries on."""
        if not self._program:
            raise OSError(ENOENT, "git is not installed outside the jail")
        command = [self._program, "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null", *arguments]
        variables = {"GIT_ALLOW_PROTOCOL": "", "GIT_CONFIG_NOSYSTEM": "1", **variables}
        done = subprocess.run(
            command, input=given, capture_output=True, cwd="/", env=variables, process_group=0
        )
        if done.returncode or (strict and _COMPLAINT.search(done.stderr)):
            raise OSError(EINVAL, f"git says: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def settings(self, config: bytes) -> Settings:
        command = ("config", "--no-includes", "--null", "--list", "--file=-")
        return _parse_settings(self._run(*command, given=config)) if config else {}

    def settings_in_effect(self, repository: Path) -> Settings:
        """With the user's own files, and all that they include."""
        names = os.environ.keys() & {"HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"}
        variables = {name: os.environ[name] for name in names}
        variables |= {"GIT_DIR": str(repository), "GIT_CONFIG_NOSYSTEM": "0"}
        return _parse_settings(self._run("config", "--null", "--list", variables=variables))

    def change_setting(self, file: Path, key: str, old: list[str], new: list[str]) -> None:
        if old:
            self._run("config", f"--file={file}", "--unset-all", "--", key)
        for value in new:
            self._run("config", f"--file={file}", "--add", "--", key, value)

    def index_pack(self, pack: Path, index: Path, algorithm: str) -> None:
        options = (f"--object-format={algorithm}", "-o", str(index))
        self._run("-c", "pack.writeReverseIndex=false", "index-pack", *options, str(pack))

    def _on_index(
        self,
        repository: Path,
        index: Path,
        *command: str,
        lines: Iterable[bytes] = (),
        objects: Path | None = None,
    ) -> bytes:
        """Strict, since git carries on without a path that it dislikes, or a sparse folder that it lacks."""
        variables = {"GIT_DIR": str(repository), "GIT_WORK_TREE": "/", "GIT_INDEX_FILE": str(index)}
        variables |= {"GIT_OBJECT_DIRECTORY": str(objects)} if objects else {}
        given = b"\0".join([*lines, b""])
        return self._run(*_INDEX_OPTIONS, *command, given=given, variables=variables, strict=True)

    def staged(self, repository: Path, index: Path, objects: Path | None = None) -> set[bytes]:
        """A line for each entry: the mode, the hash, the stage and the path."""
        listing = self._on_index(repository, index, "ls-files", "--stage", "-z", objects=objects)
        return set(listing.split(b"\0")[:-1])

    def unstage(self, repository: Path, index: Path, paths: Iterable[bytes]) -> None:
        self._on_index(repository, index, "update-index", "--force-remove", "-z", "--stdin", lines=paths)

    def stage(self, repository: Path, lines: list[bytes]) -> None:
        self._on_index(repository, repository / "index", "update-index", "-z", "--index-info", lines=lines)

    def refs(self, repository: Path) -> dict[str, str]:
        variables = {"GIT_DIR": str(repository)}
        said = self._run("for-each-ref", "--format=%(refname) %(objectname)", variables=variables)
        return dict(line.rpartition(" ")[::2] for line in os.fsdecode(said).split("\n")[:-1])

    def set_refs(self, repository: Path, objects: Path, wanted: Mapping[str, str | None]) -> None:
        lines = (f"update {name} {new}\n" if new else f"delete {name}\n" for name, new in wanted.items())
        if given := os.fsencode("".join(lines)):
            variables = {"GIT_DIR": str(repository), "GIT_OBJECT_DIRECTORY": str(objects)}
            self._run("update-ref", "--no-deref", "--stdin", given=given, variables=variables)

    def paths_in_new_commits(self, repository: Path, objects: Path, tips: Iterable[str]) -> list[bytes]:
        variables = {"GIT_DIR": str(repository), "GIT_OBJECT_DIRECTORY": str(objects)}
        run = partial(self._run, "--no-replace-objects", variables=variables)
        commits = run("rev-list", "--stdin", "--not", "--all", given="\n".join(tips).encode())
        options = ("--stdin", "-r", "-c", "--root", "-z", "--name-only", "--no-commit-id")
        return run("diff-tree", *options, given=commits).split(b"\0")[:-1]
