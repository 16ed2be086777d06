"""Reading a decision log from its oldest file on, and following it across rotation."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from egressguard.log.parsing import LogRecord, Parser
from egressguard.log.sources import CHUNK, DAMAGE, PACKED, chunks, older_files, open_older

STANDARD_INPUT = Path("-")
_LONGEST_LINE = 1024 * 1024
_PREFIX_SIZE = 200

type Batches = Iterator[list[LogRecord]]


class LogError(Exception):
    """There is no log to read. The message says why and what to do."""


class LogReader:
    """Reads a log and its rotated files. Raises LogError.

    Files that were last written before `since` are skipped. The records of the other files are not filtered.
    """

    def __init__(self, path: Path, since: float | None = None) -> None:
        self.path = path
        # Files that could not be read to their end, and why.
        self.damaged: dict[str, str] = {}
        # How many bytes on disk have been read, and how many there are. The total is None for a pipe.
        self.done = 0
        self.total: int | None = None
        self._parser = Parser()
        self._rest = b""
        # A file is recognised by its prefix, which is its first bytes. Rotation changes its name, and
        # compression changes its inode.
        self._prefixes_read: set[bytes] = set()
        self._prefix = b""
        self._older: list[Path] = []
        self._file: io.BufferedReader | None = None
        try:
            self._begin(since)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            fix = "Has the guard run? Name its log with --log" if missing else "Check the path and its owner"
            raise LogError(f"cannot read the decision log {path}: {error.strerror}. {fix}.") from None

    def _begin(self, since: float | None) -> None:
        if self.path == STANDARD_INPUT:
            source = sys.stdin.buffer
            self._file = source if isinstance(source, io.BufferedReader) else io.BufferedReader(source)  # type: ignore[arg-type]
            return
        if self.path.is_file():
            self.path = self.path.resolve()
        self._open_current()
        if not self._file and not self._older:
            self._file = self.path.open("rb")
        if self._file and not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            return
        stats = {path: found for path in (*self._older, self.path) if (found := _stat(path))}
        if since is not None:
            self._skip([path for path in self._older if path in stats and stats[path].st_mtime < since])
        self.total = sum(stats[path].st_size for path in (*self._older, self.path) if path in stats)

    def _open_current(self) -> None:
        """Tries until no rotation has come between listing the older files and opening the newest."""
        while True:
            self._older = older_files(self.path)
            self.close()
            with suppress(FileNotFoundError):
                self._file = self.path.open("rb")
            if older_files(self.path) == self._older:
                return

    def _skip(self, paths: list[Path]) -> None:
        self._prefixes_read.update(map(_prefix_of, paths[-1:]))
        skipped = set(paths)
        self._older = [path for path in self._older if path not in skipped]

    def skip_older_files(self) -> None:
        self._skip(self._older)

    @property
    def bad_lines(self) -> int:
        return self._parser.bad_lines

    def close(self) -> None:
        if self._file and self.path != STANDARD_INPUT:
            self._file.close()
            self._file = None

    def read(self) -> Batches:
        """All that the log holds now."""
        try:
            yield from self._read_older()
            if self._file:
                yield from self._read_whole(self._file, self.path)
        finally:
            self.close()

    def lines(self) -> Iterator[tuple[str, int, bytes]]:
        """All that the log holds now, unparsed: a file's name, a line's number in it, and the line."""
        try:
            for path, file in self._open_older():
                yield from self._lines_of(file, path)
            if self._file:
                yield from self._lines_of(self._file, self.path)
        finally:
            self.close()

    def _lines_of(self, file: io.BufferedReader, path: Path) -> Iterator[tuple[str, int, bytes]]:
        number, rest = 0, b""
        try:
            for chunk in chunks(file):
                if len(rest := rest.lstrip(b"\0")) > _LONGEST_LINE:
                    self.damaged[path.name] = f"line {number + 1} is longer than any record"
                    rest = b""
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    number += 1
                    yield path.name, number, line
        except DAMAGE as error:
            self._note_damage(path, error)
        yield path.name, number + 1, rest

    def follow(self) -> Batches:
        """All that the log holds, and then each new record.

        An empty batch means that nothing is new, and that the reader should wait a while.
        """
        if self.total is None or self.path.suffix in PACKED:
            yield from self.read()
            return
        try:
            while True:
                yield from self._read_older()
                yield from self._read_more()
                if self._was_rotated():
                    yield from self._read_more()
                    yield from self._end_of_file()
                    self._move_on()
                else:
                    yield []
        finally:
            self.close()

    def _read_older(self) -> Batches:
        for path, file in self._open_older():
            yield from self._read_whole(file, path)

    def _open_older(self) -> Iterator[tuple[Path, io.BufferedReader]]:
        while self._older:
            path = self._older.pop(0)
            self._prefixes_read.add(_prefix_of(path))
            try:
                file = open_older(path)
            except OSError as error:
                self._note_damage(path, error)
                continue
            with file:
                yield path, file

    def _read_whole(self, file: io.BufferedReader, path: Path) -> Batches:
        before = self.done
        try:
            for chunk in chunks(file):
                self.done = self.done + len(chunk) if self.total is None else before + file.tell()
                yield from self._take(chunk)
        except DAMAGE as error:
            self._note_damage(path, error)
        yield from self._end_of_file()

    def _read_more(self) -> Batches:
        while self._file and not self._was_emptied() and (chunk := self._file.read1(CHUNK)):
            self.done += len(chunk)
            self._prefix += chunk[: _PREFIX_SIZE - len(self._prefix)]
            yield from self._take(chunk)

    def _was_emptied(self) -> bool:
        """Whether the file was truncated. logrotate's `copytruncate` does that, and keeps the inode."""
        assert self._file
        return os.pread(self._file.fileno(), len(self._prefix), 0) != self._prefix

    def _was_rotated(self) -> bool:
        now = _stat(self.path)
        if not now or not self._file:
            return now is not None and os.access(self.path, os.R_OK)
        return not os.path.samestat(now, os.fstat(self._file.fileno())) or self._was_emptied()

    def _move_on(self) -> None:
        """Opens the new file, and queues the rotated files that are unread.

        There may have been several rotations.
        """
        self._prefixes_read.add(self._prefix)
        self._prefix = b""
        try:
            self._open_current()
        except OSError as error:
            self._note_damage(self.path, error)
        unread: list[Path] = []
        for path in reversed(self._older):
            if prefix := _prefix_of(path):
                if prefix in self._prefixes_read:
                    break
                unread.insert(0, path)
        self._older = unread

    def _take(self, chunk: bytes) -> Batches:
        lines, _, rest = (self._rest + chunk).rpartition(b"\n")
        # Keep only the end of an overlong line. A whole record may follow the zeros that a crash left.
        self._rest = rest[-_LONGEST_LINE:]
        yield from self._parsed(lines)

    def _end_of_file(self) -> Batches:
        rest, self._rest = self._rest, b""
        yield from self._parsed(rest)

    def _parsed(self, lines: bytes) -> Batches:
        if records := self._parser.parse(lines):
            yield records

    def _note_damage(self, path: Path, error: Exception) -> None:
        self.damaged[path.name] = getattr(error, "strerror", None) or str(error)


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _prefix_of(path: Path) -> bytes:
    prefix = b""
    with suppress(*DAMAGE), open_older(path) as file:
        for chunk in chunks(file):
            prefix += chunk
            if len(prefix) >= _PREFIX_SIZE:
                break
    return prefix[:_PREFIX_SIZE]
