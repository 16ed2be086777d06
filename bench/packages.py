"""Real wheels and a git repository, made from the packages that this Python has installed."""

import hashlib
import io
import json
import subprocess
import time
import zipfile
from collections.abc import Iterator
from importlib.metadata import Distribution, distribution
from pathlib import Path
from random import Random

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

WANTED = ("mitmproxy", "uvloop")
COMMITS = 2000
EARLIER_FILES = 200


def _with_dependencies() -> dict[str, Distribution]:
    found, names = {}, list(WANTED)
    for name in map(canonicalize_name, names):
        if name not in found:
            found[name] = distribution(name)
            needs = map(Requirement, found[name].requires or [])
            names += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def _files(package: Distribution) -> Iterator[tuple[str, bytes]]:
    for file in package.files:
        if file.parts[0] != ".." and file.suffix != ".pyc":
            yield str(file), file.read_binary()


def index() -> dict[str, bytes]:
    """The pages and wheels of a package index, by path."""
    served = {}
    for name, package in _with_dependencies().items():
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path, content in _files(package):
                archive.writestr(path, content)
        tag = package.read_text("WHEEL").rpartition("Tag: ")[2].split()[0]
        path, wheel = f"/wheels/{name.replace('-', '_')}-{package.version}-{tag}.whl", packed.getvalue()
        link = f'<!DOCTYPE html><a href="{path}#sha256={hashlib.sha256(wheel).hexdigest()}">{name}</a>'
        served |= {path: wheel, f"/simple/{name}/": link.encode()}
    return served


def with_dates(served: dict[str, bytes]) -> dict[str, bytes]:
    """The index in JSON. Each package also has earlier releases, and a young one for the guard to hide."""
    dated, old, young = dict(served), "2020-01-01T00:00:00Z", time.strftime("%Y-%m-%dT%H:%M:%SZ")
    for path in (each for each in served if each.endswith(".whl")):
        name, version, _ = path.rpartition("/")[2].split("-", 2)
        dates = {f"0.0.0.{number}": old for number in range(EARLIER_FILES)} | {version: old, "9999": young}
        hashes = {"sha256": hashlib.sha256(served[path]).hexdigest()}
        files = [
            {"url": path.replace(f"-{version}-", f"-{each}-"), "hashes": hashes, "upload-time": date}
            for each, date in dates.items()
        ]
        files = [each | {"filename": each["url"].rpartition("/")[2]} for each in files]
        # So that pip installs the same with no sandbox.
        files[-1]["requires-python"] = ">=99"
        page = {"meta": {"api-version": "1.0"}, "name": name, "files": files}
        dated[f"/simple/{canonicalize_name(name)}/"] = json.dumps(page).encode()
    return dated


def _history() -> Iterator[bytes]:
    """For git fast-import: every file, and then commits that each add a line to three."""
    files = dict(file for package in _with_dependencies().values() for file in _files(package))
    sources, chance, changed = sorted(name for name in files if name.endswith(".py")), Random(0), list(files)
    for number in range(COMMITS):
        yield b"commit refs/heads/main\ncommitter lab <lab@example.com> %d +0000\ndata 0\n" % number
        for name in changed:
            yield b"M 644 inline %b\ndata %d\n%b\n" % (name.encode(), len(files[name]), files[name])
        changed = chance.sample(sources, 3)
        for name in changed:
            files[name] += b"# change %d\n" % number


def make_repository(path: Path, environment: dict[str, str]) -> None:
    """Packed as a host keeps it, so that serving a clone costs little."""
    script = """
        git init -q --bare --initial-branch=main .
        git config core.compression 1
        git config core.bigFileThreshold 1m
        git fast-import --quiet
        git repack -qadfb --window=3
    """
    path.mkdir()
    subprocess.run(["sh", "-ec", script], cwd=path, env=environment, input=b"".join(_history()), check=True)
