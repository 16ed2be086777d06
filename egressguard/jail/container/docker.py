"""Calling the `docker` command."""

import csv
import io
import os
import re
import subprocess
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from egressguard.jail import JailError
from egressguard.jail.layout import Layout

# An image's own health check would start a process every few seconds.
CONFINED = ("--cap-drop=ALL", "--security-opt=no-new-privileges", "--no-healthcheck")
# Docker fills these in from its own `proxies` setting, with the proxy's password, unless --env names them.
PROXY_VARIABLES = [
    spell(f"{kind}_proxy")
    for kind in ("http", "https", "ftp", "all", "no")
    for spell in (str.lower, str.upper)
]
NO_PROXIES = [f"--env={name}=" for name in PROXY_VARIABLES]
_NO_SUCH_FILE = re.compile(r"(?i)no such container:path|could not find the file")
_MOST_PEEKED = 1024 * 1024


def bind(source: Path | str, target: Path | str, *, writable: bool = False) -> str:
    """The flag for a bind mount. Docker reads its value as CSV, and a path may hold a comma or a quote."""
    line = io.StringIO()
    fields = ["type=bind", f"source={source}", f"target={target}", *(() if writable else ("readonly",))]
    csv.writer(line).writerow(fields)
    return f"--mount={line.getvalue().removesuffix('\r\n')}"


def capabilities(*names: str) -> list[str]:
    return [f"--cap-add={name}" for name in names]


class Docker:
    """Raises JailError."""

    def __init__(self, view: Layout) -> None:
        if not (program := view.program("docker")):
            raise JailError("--image needs the `docker` command, which is not installed.")
        self.program = str(program)

    def __call__(self, *arguments: str, given: bytes = b"", variables: Mapping[str, str] = {}) -> bytes:
        """Its output. Ctrl-C does not interrupt it, since it may be removing what a run has left."""
        done = subprocess.run(
            [self.program, *arguments],
            input=given,
            capture_output=True,
            env={**os.environ, **variables},
            cwd="/",
            start_new_session=True,
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            raise JailError(f"docker {arguments[0]} failed: {said[-2000:]}")
        return done.stdout

    def with_variables(self, action: str, variables: Mapping[str, str], *arguments: str) -> bytes:
        """Runs `create` or `run`. No value goes on the command line, which other users can read."""
        variables = {**dict.fromkeys(PROXY_VARIABLES, ""), **variables}
        # A file cannot hold a line break. The rest go by file, since PATH or HOME would affect `docker`.
        by_name = {
            n: value for n, value in variables.items() if n in PROXY_VARIABLES or not value.isprintable()
        }
        lines = "".join(f"{name}={value}\n" for name, value in variables.items() if name not in by_name)
        flags = ["--env-file=/dev/stdin", *(f"--env={name}" for name in by_name)]
        return self(action, *flags, *arguments, given=lines.encode(), variables=by_name)

    def peek(self, *source: str) -> tuple[tarfile.TarInfo, bytes] | None:
        """The status and first bytes of what `docker cp` would copy, or None if there is no such file."""
        with subprocess.Popen(
            [self.program, "cp", *source, "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd="/"
        ) as client:
            # The rest is never read, since a folder may hold gigabytes.
            with suppress(tarfile.TarError), tarfile.open(fileobj=client.stdout, mode="r|") as archive:
                if first := archive.next():
                    file = archive.extractfile(first) if first.isfile() else None
                    return first, file.read(_MOST_PEEKED) if file else b""
            said = client.communicate()[1].decode(errors="replace").strip()
        if not _NO_SUCH_FILE.search(said):
            raise JailError(f"docker cp failed: {said[-2000:]}")
        return None

    def need(self, *images: str) -> None:
        """Pulls those that are missing, where the user can see the progress and interrupt it."""
        if self._has(*images):
            return
        # An engine that cannot be reached has no images either.
        self("version")
        for image in filterfalse(self._has, images):
            command = [self.program, "pull", "--", image]
            if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, cwd="/").returncode:
                raise JailError(
                    f"the image {image} is not here, and cannot be pulled. A run needs its --image, and a "
                    "--relay-image with Python 3.9 or later."
                )

    def _has(self, *images: str) -> bool:
        try:
            self("image", "inspect", "--format={{.Id}}", "--", *images)
        except JailError:
            return False
        return True

    def last_words(self, container: str) -> str:
        command = [self.program, "logs", "--tail=3", container]
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, cwd="/").stderr
        return said.decode(errors="replace").strip()
