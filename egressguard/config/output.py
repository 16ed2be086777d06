"""Writing a file that the user names, in a folder where an agent may have left links."""

import os
from errno import ELOOP
from pathlib import Path


def write_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Puts a new file at `path`.

    If a link is there, the link is replaced and its target is left alone. Raises OSError.
    """
    path = path.absolute()
    if path.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
        path.write_bytes(data)
        return
    for folder in path.parents:
        if Path.cwd() in folder.parents and folder.is_symlink():
            raise OSError(ELOOP, f"{folder} is a link. If you mean {folder.resolve()}, name that")
    if path.is_file() and not path.is_symlink():
        mode = path.stat().st_mode & 0o777
    fresh = path.with_name(f".egressguard-{os.urandom(6).hex()}")
    try:
        with open(fresh, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)
