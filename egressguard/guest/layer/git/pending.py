"""What is still only in the jail's copy of a git folder, for `changes` to list. Each raises OSError."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from egressguard.guest.layer import files
from egressguard.guest.layer.git import index, tables
from egressguard.guest.layer.git.names import (
    CONFIGS,
    NEEDLESS,
    REF_VALUE,
    SHARED_INDEX,
    content_rule,
    has_head,
)
from egressguard.guest.layer.git.private import PrivateGit, is_ref_file, scan
from egressguard.guest.layer.git.refs import Refs


def history(repository: PrivateGit) -> list[str]:
    """What `sync` would copy out, in words."""
    unfinished = ["the rest of its history"] * repository.agreed.unfinished
    if not has_head(repository.copy):
        return unfinished
    inside, agreed = scan(repository.copy), repository.agreed
    refs = Refs(repository.copy, inside).values
    if agreed.new and not agreed.refs:
        return ["a new repository"]
    moved = [name for name in sorted({*refs, *agreed.refs}) if refs.get(name) != agreed.refs.get(name)]
    found = [name for name in moved if name in refs and REF_VALUE.fullmatch(refs[name])]
    found += [f"{name} deleted" for name in moved if name not in refs]
    changed = [
        name
        for name, each in inside.items()
        if files.is_plain(each) and repository.changed(name, each, None)[0]
    ]
    found += [
        name for name in (tables.LIST, "info/exclude", "info/sparse-checkout", "shallow") if name in changed
    ]
    with suppress(OSError):
        if any(
            each.harmless for name in CONFIGS if name in changed for each in repository.config.changes(name)
        ):
            found.append("settings")
    found = found or unfinished
    return found + ["the index"] * ("index" in changed and (bool(found) or _index_differs(repository)))


def has_commits(repository: PrivateGit) -> bool:
    """Even if no branch names them. Those of a worktree count as its owner's."""
    if repository.owner or not repository.is_the_users:
        return False
    with suppress(OSError), repository.quarantine.filled():
        return bool(repository.quarantine.commits())
    return True


def is_empty(repository: PrivateGit) -> bool:
    """Whether `sync` would copy nothing out, not even a log or a merge in progress."""
    plain = ((name, each) for name, each in scan(repository.copy).items() if content_rule(name))
    has_files = any(repository.changed(name, each, None)[0] for name, each in plain)
    return not (has_files or repository.agreed.autostash or history(repository) or has_commits(repository))


def _index_differs(repository: PrivateGit) -> bool:
    """`git status` rewrites the file without changing what is staged."""
    with suppress(OSError):
        return bool(_staged(repository))
    return True


def _reader(repository: PrivateGit) -> PrivateGit:
    """A new worktree may have no real folder yet."""
    return repository.owner if repository.owner and repository.agreed.new else repository


def _staged(repository: PrivateGit) -> set[bytes]:
    if not files.status(repository.copy / "index"):
        return set()
    with files.temporary(repository.base) as scratch:
        files.write(new := scratch / "index", repository.copy / "index")
        real, objects = _reader(repository).real, repository.quarantine.objects
        update = index.Update(repository.git, real, repository.base / "index", new, objects)
        return update.added() | update.removed()


def unwanted(repository: PrivateGit, by_name: Callable[[str], object]) -> set[bytes]:
    """The entries that `by_name` picks from all that the jail has staged, or changed in any new commit."""
    with repository.quarantine.filled():
        entries = _staged(repository) | repository.quarantine.changes()
    return index.unwanted(repository.git, _reader(repository).real, entries, by_name)


def versions(repository: PrivateGit, entry: bytes, most: int) -> tuple[bytes | None, bytes | None]:
    """What the user's HEAD has at the entry's path, and what the entry has. None if larger than `most`."""
    mode, digest, _ = entry.split(b" ", 2)
    place = _reader(repository).real, repository.quarantine.objects
    before: bytes | None = b""
    with suppress(OSError):
        before = repository.git.content(*place, f"HEAD:{index.name_of(entry)}", most)
    return before, repository.git.content(*place, digest.decode(), most) if int(mode) else b""


def other_files(repository: PrivateGit) -> Iterator[tuple[str, bool]]:
    """Those that changed inside and that `sync` leaves there, and whether each changed outside too."""
    real, copy = repository.real, repository.copy
    if not has_head(copy):
        return
    inside = scan(copy)
    # git-annex moves files of the working tree there.
    inside |= {f"annex/{name}": found for name, found in files.walk(copy / "annex") if files.is_plain(found)}
    for name in sorted({*inside, *repository.agreed.files}):
        if is_ref_file(name) or name == "index" or content_rule(name):
            continue
        if NEEDLESS.fullmatch(name) or SHARED_INDEX.fullmatch(name):
            continue
        if repository.agreed.new and name in ("commondir", "gitdir"):
            continue
        changed_inside, changed_outside = repository.changed(
            name, inside.get(name), files.status(real / name)
        )
        if changed_inside and name in CONFIGS and files.is_plain(inside.get(name)):
            with suppress(OSError):
                changed_inside = not all(each.harmless for each in repository.config.changes(name))
            changed_outside = files.read(real / name) != files.read(repository.base / name)
        if changed_inside:
            yield name, changed_outside
