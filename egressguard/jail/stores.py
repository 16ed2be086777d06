"""Putting the guard's CA into the stores that programs read when no variable tells them otherwise."""

import hashlib
import json
import os
import struct
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from egressguard.config import trust
from egressguard.jail import TRUST
from egressguard.jail.layout import Layout
from egressguard.jail.operations import AddFiles, Bind, Operation
from egressguard.jail.paths import real
from egressguard.jail.subject_hash import subject_hash

# In the jail's trust folder. A mount keeps showing a file that was replaced, so these are written in place.
_FOLDER = "stores"
_JAVA_FILE = "cacerts"
# Below an installation's folder: conda's and Homebrew's bundles, and the store of each JDK.
_INSTALLED = {
    trust.BUNDLE_FILE: ("ssl/cacert.pem", "etc/ca-certificates/cert.pem"),
    _JAVA_FILE: tuple(
        f"{jdk}{jre}lib/security/cacerts"
        for jdk in ("", "lib/jvm/", "lib/jvm/*/", "installs/java/*/")
        for jre in ("", "jre/")
    ),
}
_HASHED = Path("/etc/ssl/certs")
# Where p11-kit looks, which GnuTLS and NSS ask on Fedora, Arch and SUSE.
_ANCHORS = (
    "/etc/pki/ca-trust/source/anchors",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/trust/anchors",
)
_FIREFOX = Path("/etc/firefox/policies/policies.json")


def write_bundles(folder: Path) -> None:
    """Copies the trust folder's bundle to the two files that are mounted over the system's."""
    (folder / _FOLDER).mkdir(exist_ok=True)
    bundle = (folder / trust.BUNDLE_FILE).read_bytes()
    for name, content in ((trust.BUNDLE_FILE, bundle), (_JAVA_FILE, _java_store(bundle))):
        # Not emptied first, since a program in the jail may be reading it.
        with open(os.open(folder / _FOLDER / name, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(content)
            file.truncate()


def _java_store(bundle: bytes) -> bytes:
    """In Java's own format, JKS. Programs open `cacerts` with no password or with its well-known one."""
    roots = [b64decode(block) for block in bundle.split(b"-----")[2::4]]
    store = struct.pack("!III", 0xFEEDFEED, 2, len(roots))
    for number, der in enumerate(roots):
        # The kind of entry, its name, its date, and the certificate's type and length.
        store += struct.pack("!IH8sQH5sI", 2, 8, b"%08d" % number, 0, 5, b"X.509", len(der)) + der
    checked = "changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store
    return store + hashlib.sha1(checked, usedforsecurity=False).digest()


def fill_stores(view: Layout, folder: Path, certificates: Sequence[bytes]) -> list[Operation]:
    """Writes what the stores lack into the trust `folder`, and returns the mounts that put it there."""
    mounts: list[Operation] = []
    added: dict[Path, dict[Path, bytes]] = {}
    for path, content in _additions(view, certificates):
        path = real(path.parent) / path.name
        existing = next(filter(os.path.isdir, path.parents))
        # An overlay would hide the mounts below it.
        has_mounts = any(existing in each.parents for each in (*view.mounts, *view.placed))
        if _is_ours_to_change(view, path) and not has_mounts:
            added.setdefault(existing, {})[path.relative_to(existing)] = content
    for number, (existing, files) in enumerate(sorted(added.items())):
        source = Path(_FOLDER, str(number))
        for inner, content in files.items():
            (folder / source / inner).parent.mkdir(parents=True, exist_ok=True)
            (folder / source / inner).write_bytes(content)
        mounts.append(AddFiles(existing, TRUST / source))
    for path, name in dict(_bundles(view)).items():
        if os.path.isfile(path) and _is_ours_to_change(view, path):
            mounts.append(Bind(path, Path(TRUST, _FOLDER, name)))
    return mounts


def _is_ours_to_change(view: Layout, path: Path) -> bool:
    """Not what the jail can write to, nor what the user has mounted in that place."""
    is_replaced = any(path.is_relative_to(place) and view.visible(place) for place in view.placed)
    return path in view.places(path) and not view.changeable(path) and not is_replaced


def _bundles(view: Layout) -> Iterator[tuple[Path, str]]:
    """Each file that may hold roots, and which of ours takes its place."""
    yield from ((real(Path(name)), trust.BUNDLE_FILE) for name in trust.USUAL_BUNDLES)
    on_path = [Path(entry) for entry in os.get_exec_path() if os.path.isabs(entry)]
    installations = {Path("/usr"), Path(os.environ.get("JAVA_HOME") or "/usr").absolute(), *view.asked}
    installations |= {folder.parent for folder in on_path}
    installations |= {
        real(folder / "java").parent.parent for folder in on_path if os.path.exists(folder / "java")
    }
    for installation in sorted(installations):
        for name, patterns in _INSTALLED.items():
            for pattern in patterns:
                with suppress(OSError):
                    found = installation.glob(pattern)
                    yield from ((real(path), name) for path in found if not view.changeable(path))


def _additions(view: Layout, certificates: Sequence[bytes]) -> Iterator[tuple[Path, bytes]]:
    if not certificates:
        return
    named = {f"egressguard-{number}.pem": pem for number, pem in enumerate(certificates)}
    for folder in filter(os.path.isdir, (_HASHED, *map(Path, _ANCHORS))):
        yield from ((folder / name, pem) for name, pem in named.items())
    if os.access(_HASHED, os.R_OK):
        yield from _under_their_hashes(certificates)
        installed = [str(_HASHED / name) for name in named]
        for path in _firefox_policy_files():
            if not view.changeable(path):
                yield path, _firefox_policies(path, installed)


def _under_their_hashes(certificates: Sequence[bytes]) -> Iterator[tuple[Path, bytes]]:
    """In a folder, OpenSSL finds a root only as HASH.N, where N counts the roots with that hash."""
    taken = set(os.listdir(_HASHED))
    for pem in certificates:
        with suppress(ValueError, IndexError):
            hashed = subject_hash(pem)
            taken.add(name := next(f"{hashed}.{n}" for n in count() if f"{hashed}.{n}" not in taken))
            yield _HASHED / name, pem


def _firefox_policy_files() -> set[Path]:
    """The machine's file if there is one, and otherwise each installation's. /etc cannot take an overlay."""
    if os.path.isfile(_FIREFOX):
        return {_FIREFOX}
    folders = set(Path("/usr").glob("lib*/firefox*"))
    folders |= {real(Path(each, "firefox")).parent for each in os.get_exec_path() if os.path.isabs(each)}
    return {each / "distribution/policies.json" for each in folders if os.path.isfile(each / "libxul.so")}


def _firefox_policies(path: Path, files: list[str]) -> bytes:
    """Firefox reads no store of the system's, but installs the roots that a policy names."""
    # The machine's own policies stay in force. Firefox too ignores a file that it cannot read.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if path.stat().st_mode & 0o004:
            settings = json.loads(path.read_bytes())
            settings["policies"].setdefault("Certificates", {}).setdefault("Install", []).extend(files)
            return json.dumps(settings).encode()
    return json.dumps({"policies": {"Certificates": {"Install": files}}}).encode()
