"""Running git as a reader of its own formats. It is never run in a folder that the jail could write to."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from errno import EINVAL, ENOENT
from functools import partial
from pathlib import Path

type Settings = dict[str, list[str]]

_COMPLAINT = re.compile(rb"error: |Ignoring path")
_INDEX_OPTIONS = (
    # Or git would take /bin/sh for a sign that a skipped bin/sh is checked out.
    *("-c", "sparse.expectFilesOutsideOfPatterns=true"),
    # Or it would pass over a name such as `git~1`, which the index can hold all the same.
    *("-c", "core.protectNTFS=false", "-c", "core.protectHFS=false"),
)


def _parse_settings(listing: bytes) -> Settings:
    found: Settings = {}
    for line in os.fsdecode(listing).split("\0")[:-1]:
        key, has_value, value = line.partition("\n")
        found.setdefault(key, []).append(value if has_value else "true")
    return found


def _with_objects(folder: Path) -> dict[str, str]:
    """In quotes, as a colon would end the path."""
    return {"GIT_ALTERNATE_OBJECT_DIRECTORIES": '"' + re.sub(r'["\\]', r"\\\g<0>", str(folder)) + '"'}


class Git:
    """Each method raises OSError."""

    def __init__(self, program: str | None) -> None:
        self._program = program

    def _run(
        self, *arguments: str, given: bytes = b"", variables: Mapping[str, str] = {}, strict: bool = False
    ) -> bytes:
        """If `strict`, it has failed also where git reports an error and carries on."""
        if not self._program:
            raise OSError(ENOENT, "git is not installed outside the jail")
        command = [self._program, "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null", *arguments]
        variables = {
            "GIT_ALLOW_PROTOCOL": "",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_CONFIG_NOSYSTEM": "1",
            **variables,
        }
        done = subprocess.run(
            command, input=given, capture_output=True, cwd="/", env=variables, process_group=0
        )
        if done.returncode or (strict and _COMPLAINT.search(done.stderr)):
            raise OSError(EINVAL, f"git says: {' '.join(done.stderr.decode(errors='replace').split())}")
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
        variables |= _with_objects(objects) if objects else {}
        given = b"\0".join([*lines, b""])
        return self._run(*_INDEX_OPTIONS, *command, given=given, variables=variables, strict=True)

    def staged(self, repository: Path, index: Path, objects: Path | None = None) -> set[bytes]:
        """A line for each entry: the mode, the hash, the stage and the path."""
        listing = self._on_index(repository, index, "ls-files", "--stage", "-z", objects=objects)
        return set(listing.split(b"\0")[:-1])

    def committed(self, repository: Path) -> set[bytes]:
        """What HEAD holds, in the lines of `staged`. Not if it names a tree, which nothing has checked."""
        listing = self._run("ls-tree", "-r", "-z", "HEAD^{commit}", variables={"GIT_DIR": str(repository)})
        return {re.sub(rb" \w+ (\w+)", rb" \1 0", line, count=1) for line in listing.split(b"\0")[:-1]}

    def unstage(self, repository: Path, index: Path, paths: Iterable[bytes]) -> None:
        """Also drops past conflicts, which `staged` omits and `git checkout -m` brings back."""
        options = ("--clear-resolve-undo", "--force-remove", "-z", "--stdin")
        self._on_index(repository, index, "update-index", *options, lines=paths)

    def stage(self, repository: Path, lines: list[bytes]) -> None:
        self._on_index(repository, repository / "index", "update-index", "-z", "--index-info", lines=lines)

    def rewrite_tables(self, repository: Path) -> None:
        run = partial(self._run, variables={"GIT_DIR": str(repository)})
        # Git leaves a single table as it is, so this adds to it first.
        run("symbolic-ref", name := f"refs/{os.urandom(8).hex()}", "refs/none")
        run("symbolic-ref", "--delete", name)
        run("pack-refs")

    def set_refs(self, repository: Path, objects: Path, wanted: Mapping[str, str | None]) -> None:
        run = partial(self._run, variables={"GIT_DIR": str(repository), "GIT_OBJECT_DIRECTORY": str(objects)})
        lines = ""
        for name, new in wanted.items():
            if new and new.startswith("ref: "):
                run("symbolic-ref", "--", name, new.removeprefix("ref: "))
            else:
                lines += f"update {name} {new}\n" if new else f"delete {name}\n"
        if lines:
            run("update-ref", "--no-deref", "--stdin", given=os.fsencode(lines))

    def content(self, repository: Path, objects: Path, name: str, most: int) -> bytes | None:
        """None if it has more bytes than `most`."""
        variables = {"GIT_DIR": str(repository), **_with_objects(objects)}
        show = partial(self._run, "--no-replace-objects", "cat-file", variables=variables)
        return show("blob", name) if int(show("-s", name)) <= most else None

    def kinds(self, repository: Path, digests: list[str]) -> dict[str, str]:
        """Of each object, or of what a tag leads to: commit, tree, blob or missing."""
        given = "".join(f"{each}^{{}}\n" for each in digests).encode()
        command = ("--no-replace-objects", "cat-file", "--batch-check=%(objecttype)")
        kinds = self._run(*command, given=given, variables={"GIT_DIR": str(repository)}).splitlines()
        return {each: line.split()[-1].decode() for each, line in zip(digests, kinds, strict=True)}

    def new_commits(self, repository: Path, objects: Path) -> list[bytes]:
        """All in `objects` that the repository lacks. Not judged by refs, which the jail can send ahead."""
        command = ("--no-replace-objects", "cat-file", "--batch-check")
        variables = {"GIT_DIR": str(repository)}
        alone = variables | {"GIT_OBJECT_DIRECTORY": str(objects)}
        listing = self._run(*command, "--batch-all-objects", "--unordered", variables=alone, strict=True)
        commits = b"\n".join(re.findall(rb"(\w+) commit ", listing))
        return re.findall(rb"(\w+) missing", self._run(*command, given=commits, variables=variables))

    def changed_by(self, repository: Path, objects: Path, shallow: Path, commits: list[bytes]) -> set[bytes]:
        """Where each differs from all of its parents, in the lines of `staged`. A deletion has the mode 0."""
        variables = {"GIT_DIR": str(repository), "GIT_SHALLOW_FILE": str(shallow), **_with_objects(objects)}
        options = (
            "--stdin",
            "-r",
            "-c",
            "--root",
            "-z",
            "--raw",
            "--no-commit-id",
            "--ignore-submodules=none",
        )
        given = b"\n".join([*commits, b""])
        said = self._run(
            "--no-replace-objects", "diff-tree", *options, given=given, variables=variables, strict=True
        )
        pieces = said.split(b"\0")
        # The modes, the hashes and a status. The commit's own come after those of its parents.
        rows = zip(map(bytes.split, pieces[:-1:2]), pieces[1::2], strict=True)
        return {b"%b %b 0\t%b" % (row[len(row) // 2 - 1], row[-2], path) for row, path in rows}
