"""Questions about the host's paths, whatever a jail sees of them."""

import os
import pwd
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from egressguard.workspace.files import path_named

SCRATCH = ("/tmp", "/var/tmp", "/run", "/sys")


def real(path: Path) -> Path:
    return path_named(os.path.realpath(path))


@lru_cache(maxsize=1024)
def upwards(path: Path) -> tuple[Path, ...]:
    """The path and then each folder above it. A plan asks about the same few hundreds of times."""
    return (path,) if (parent := path.parent) == path else (path, *upwards(path_named(str(parent))))


def is_within(path: Path, folder: Path) -> bool:
    """As `is_relative_to`, for absolute paths, but many times quicker."""
    return f"{path}/".startswith(str(folder).rstrip("/") + "/")


def entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def homes() -> list[Path]:
    """The one in use comes first. The account's own may differ, and is as private."""
    found = [Path.home().absolute()]
    with suppress(KeyError):
        found.append(Path(pwd.getpwuid(os.getuid()).pw_dir).absolute())
    return found


def holds_home(path: Path) -> bool:
    return any(is_within(real(home), path) for home in homes())


def is_too_wide(path: Path) -> bool:
    """Whether it holds a whole home or scratch folder."""
    return holds_home(path) or any(is_within(path_named(name), path) for name in SCRATCH)


def holds_devices(path: Path) -> bool:
    """Whether it is a device, or a folder of them such as /dev/dri."""
    is_in_dev = path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm")
    return is_in_dev or path.is_char_device() or path.is_block_device()
