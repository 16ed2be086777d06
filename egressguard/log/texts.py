"""Texts that are too long for a record, such as a policy's. They lie in a folder beside the log.

Each is named by its SHA-256, which a signed record holds, so a changed text is noticed.
"""

import logging
import os
import re
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

logger = logging.getLogger(__name__)

DIGEST = re.compile(r"[0-9a-f]{64}")
# The texts may take the log's budget divided by this.
_PARTS = 8
# The newest are kept whatever their size, since they are likely to be in force.
_ALWAYS_KEPT = 8


def folder_beside(log: Path) -> Path:
    return log.with_name(f"{log.name}.policies")


def folder_for(log: Path | None, state: Path) -> Path:
    """Nothing lies beside standard output or a pipe, so the texts of such a log go to the state folder."""
    return folder_beside(log.resolve()) if log and os.path.isfile(log) else state / "policies"


def keep_text(folder: Path, text: bytes, budget: int | None) -> None:
    """A failure is only reported, because a full disk must not keep a removed host open."""
    name = sha256(text).hexdigest()
    try:
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        # A sandbox could plant a link in the folder's place, to have the texts written where it can read.
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if read_text(folder, name) is not None:
                os.utime(name, dir_fd=descriptor)
                return
            _write(descriptor, name, text)
            if budget is not None:
                _delete_oldest(descriptor, budget // _PARTS)
        finally:
            os.close(descriptor)
    except OSError as error:
        logger.warning("cannot keep the policy's text in %s (%s)", folder, error.strerror)


def read_text(folder: Path, digest: str) -> bytes | None:
    """None if the text is missing or was changed."""
    with suppress(OSError):
        if DIGEST.fullmatch(digest) and (path := folder / digest).is_file():
            text = path.read_bytes()
            return text if sha256(text).hexdigest() == digest else None
    return None


def _write(folder: int, name: str, text: bytes) -> None:
    fresh = f".{os.urandom(6).hex()}"
    try:
        with open(fresh, "xb", opener=partial(os.open, mode=0o640, dir_fd=folder)) as file:
            file.write(text)
        os.rename(fresh, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(fresh, dir_fd=folder)


def _delete_oldest(folder: int, room: int) -> None:
    # Another guard may be deleting the same files. It will then finish the job.
    with suppress(FileNotFoundError):
        texts = {name: os.lstat(name, dir_fd=folder) for name in filter(DIGEST.fullmatch, os.listdir(folder))}
        newest_first = sorted(texts, key=lambda name: -texts[name].st_mtime_ns)
        for position, name in enumerate(newest_first):
            room -= texts[name].st_size
            if room < 0 and position >= _ALWAYS_KEPT:
                os.unlink(name, dir_fd=folder)
