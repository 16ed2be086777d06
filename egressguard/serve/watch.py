"""Telling when the policy file is whole. Half of one can be a valid policy that lacks its `deny`.

A file is whole once two reads in a row find it unchanged. It stays open between them, so that this can be
seen even of a file that has since been replaced by rename.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.policy_file.document import LARGEST_FILE
from egressguard.policy_file.loading import REFUSE_EVERYTHING, read_file

_SPARES = 2
# A file that has since been replaced counts as whole only after this many replacements. After just one, it
# may have been abandoned half written, and its successor is about to settle.
_REPLACEMENTS = 3
_SECONDS_TO_SETTLE = 2.0


@dataclass(frozen=True, slots=True)
class Version:
    # The file's bytes, or why it cannot be read.
    content: bytes | Problem
    inode: int = 0
    # A file that is rewritten again and again can be cut at the same place twice. Its time then differs.
    modified: int = 0
    file: FileIO | None = field(default=None, compare=False)


class Watch:
    def __init__(self, path: Path, absent: bool) -> None:
        self.path = path
        # The default file may be missing until the user writes one. Once seen, it may not vanish.
        self.absent = absent
        self._previous = Version(b"", inode=-1)
        self._replacements = 0
        self._unsettled_since: float | None = None
        self._spares: list[FileIO] = []

    def read(self) -> Version:
        """Blocks. Raises OSError only if the process has no free descriptor."""
        if self.absent and not os.path.exists(self.path):
            return Version(REFUSE_EVERYTHING)
        self.absent = False
        try:
            # A named pipe in the policy's place must not block us.
            file = FileIO(self.path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
        else:
            if version := _version_of(file):
                return version
            file.close()
        return self._explain()

    def read_with_spare(self) -> Version:
        """Call on the serving loop, so that no client's connection can take the descriptor that is freed."""
        if self._spares:
            self._spares.pop().close()
        try:
            return self.read()
        except OSError:
            return self._explain()

    def _explain(self) -> Version:
        try:
            return Version(read_file(self.path))
        except PolicyError as error:
            return Version(error.problems[0])

    def whole(self, current: Version, known: bytes | Problem) -> bytes | Problem | None:
        """Blocks. What to act on, given the latest read and what was last acted on. None means not yet."""
        previous = self._previous
        if current == previous:
            self._replacements, self._unsettled_since = 0, None
            return current.content
        if previous.file and previous.inode != current.inode and _version_of(previous.file) == previous:
            self._replacements += 1
            if self._replacements >= _REPLACEMENTS:
                self._unsettled_since = None
                return previous.content
        if self._unsettled_since is None:
            if current.content == known:
                return known
            self._unsettled_since = time.monotonic()
        elif time.monotonic() - self._unsettled_since >= _SECONDS_TO_SETTLE:
            return Problem(
                Place(str(self.path)),
                "the policy keeps changing, so it may be half written",
                "Write it under another name, and rename that into place",
            )
        return None

    def advance(self, current: Version) -> None:
        """Call on the serving loop, so that the descriptor that is freed becomes a spare again."""
        if self._previous.file:
            self._previous.file.close()
        self._previous = current
        with suppress(OSError):
            while len(self._spares) < _SPARES:
                self._spares.append(FileIO(os.devnull))

    def close(self) -> None:
        for file in filter(None, (self._previous.file, *self._spares)):
            file.close()


def _version_of(file: FileIO) -> Version | None:
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            with open(file.fileno(), "rb", closefd=False) as reader:
                reader.seek(0)
                content = reader.read(LARGEST_FILE + 1)
            status = os.fstat(file.fileno())
            return Version(content, status.st_ino, status.st_mtime_ns, file)
    return None
