"""What `workspace.json` holds.

A path counts from the top of the project. A repository is known by its prefix, which is "" for the one at the
top and "library/" for a nested one. An entry is git's "MODE ID" for a file, or "" where there is no file.
"""

from msgspec import Struct, field

VERSION = 1


class Repository(Struct):
    """Where a repository's HEAD and refs stand."""

    # Such as refs/heads/main, or "" if HEAD is detached.
    branch: str = ""
    # It is "" before the first commit.
    commit: str = ""
    refs: dict[str, str] = field(default_factory=dict)

    def tips(self) -> set[str]:
        return {self.commit, *self.refs.values()} - {""}


class Move(Struct):
    """A change of one ref in a repository of the user's. An id of "" means that there is no such ref."""

    prefix: str
    ref: str
    old: str
    new: str
    # Whether HEAD is there, so that the index must follow.
    checked_out: bool = False
    # The entries that the user had staged for files which the move changes.
    staged: dict[str, str] = field(default_factory=dict)


class Operation(Struct):
    """All that one apply changes. It is saved first, so that it can be finished after a crash, or undone."""

    # Trees of the user's files, and the permissions of the files that differ between them.
    before: str
    after: str
    modes_before: dict[str, int] = field(default_factory=dict)
    modes_after: dict[str, int] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    # The repositories to make, each with the branch or commit for its HEAD.
    created: dict[str, str] = field(default_factory=dict)
    # What changes in the record, so that the work no longer waits. Each value is a pair: before and after.
    base: dict[str, tuple[str, str]] = field(default_factory=dict)
    shared_ignored: dict[str, tuple[str, str]] = field(default_factory=dict)
    repositories: dict[str, tuple[Repository | None, Repository | None]] = field(default_factory=dict)
    is_undo: bool = False


class Record(Struct):
    version: int
    name: str
    project: str
    # When a run last began and when one last began or ended, in seconds since 1970.
    began: float
    used: float
    # The tree of the user's files that the work is compared with. It is "" until the first copy is complete.
    base: str = ""
    repositories: dict[str, Repository] = field(default_factory=dict)
    # The guard's own files and what --hide or --mount names. They are never copied, compared or applied.
    excluded: list[str] = field(default_factory=list)
    # The user's ignore rules when the run began: each .gitignore by its path, and the rest by prefix.
    ignore_files: dict[str, str] = field(default_factory=dict)
    ignore_lists: dict[str, str] = field(default_factory=dict)
    # The user's ignored files then. A folder ends with a slash.
    ignored: list[str] = field(default_factory=list)
    # Ignored folders that the jail sees copy-on-write, and ignored files that --include copied in.
    overlays: list[str] = field(default_factory=list)
    included: list[str] = field(default_factory=list)
    # The entries of ignored files that were the same on both sides, after --include or an apply by name.
    shared_ignored: dict[str, str] = field(default_factory=dict)
    # False only once a review has found nothing that exists here alone.
    waiting: bool = False
    # Whether it was made for one run alone, and whether it holds what an apply leaves: ignored files or tags.
    disposable: bool = False
    holds_more: bool = False
    # The branches that --branch made, as "PREFIX:REF" with the commit, and the work that they hold.
    delivered: dict[str, str] = field(default_factory=dict)
    delivered_work: str = ""
    unfinished: Operation | None = None
    # The last apply or discard: when it was, and what --undo would take back.
    acted: float = 0
    applied: Operation | None = None
    discarded: bool = False
