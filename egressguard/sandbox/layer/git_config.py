"""Which settings may leave the jail's copy of a git config. What is not named here may not."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from egressguard.sandbox.layer import files
from egressguard.sandbox.layer.git_files import Git

_WORD = r"(?!-)[\w.-]*"
_REF = r"(?!-)[^\s]+"
_NETWORK_URL = r"(?:(?:https?|ssh|git)://(?:\w[\w.-]*@)?\w|\w[\w.-]*@\w[\w.-]*:(?!:))[\w.:/~+@%-]*"
# Each key, and the values that it may have. None names a command or a file.
_SETTINGS = {
    r"branch\..+\.(?:remote|pushremote|rebase)|submodule\..+\.active": _WORD,
    r"branch\..+\.merge|submodule\.active": _REF,
    r"remote\..+\.fetch": r"\+?refs/\S+:refs/remotes/\S+",
    r"core\.sparsecheckout(?:cone)?|index\.sparse|extensions\.worktreeconfig": _WORD,
}
# These may be added but not changed, or the user's next push would go where the jail chose.
_ADDED_SETTINGS = {r"(?:remote|submodule)\..+\.url": _NETWORK_URL}
_SETTINGS_OF_A_NEW_REPOSITORY = {
    r"core\.(?:repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)": _WORD,
    r"extensions\.(?:objectformat|refstorage)|remote\..+\.(?:promisor|mirror|tagopt)": r"[\w-]*",
    r"remote\..+\.partialclonefilter|user\.(?:name|email)": r".*",
    r"remote\..+\.fetch": _REF,
    r"remote\..+\.url": r"/[^\n]*",
}


class Setting(NamedTuple):
    key: str
    before: list[str]
    values: list[str]
    harmless: bool


@dataclass(frozen=True, slots=True)
class Config:
    """The config files of one git folder: the real ones, the jail's copies, and those last agreed."""

    git: Git
    real: Path
    copy: Path
    base: Path
    is_shared: Callable[[Path], bool]
    # Whether the jail made the repository.
    new: bool = field(kw_only=True)

    def changes(self, name: str) -> Iterator[Setting]:
        """Raises OSError if git cannot read the copy."""
        old, new = (self.git.settings(files.read(folder / name)) for folder in (self.base, self.copy))
        for key in old | new:
            before, values = old.get(key, []), new.get(key, [])
            if before != values:
                yield Setting(key, before, values, self._is_harmless(key, values, was_set=bool(before)))

    def _is_harmless(self, key: str, values: list[str], *, was_set: bool) -> bool:
        if key == "core.worktree":
            return self.new and all(self.is_shared(self.real / value) for value in values)
        tables = [_SETTINGS, *[_ADDED_SETTINGS] * (not was_set), *[_SETTINGS_OF_A_NEW_REPOSITORY] * self.new]
        return any(
            re.fullmatch(keys, key) and all(re.fullmatch(allowed, value) for value in values)
            for table in tables
            for keys, allowed in table.items()
        )

    def copy_out(self, name: str) -> Iterator[str]:
        """Yields what to tell the user. A key that changed outside too stays as it is there."""
        try:
            changed = [each for each in self.changes(name) if each.harmless]
        except OSError:
            return
        outside = self.git.settings(files.read(self.real / name)) if changed else {}
        files.make_folder(self.base)
        for key, before, values, _ in changed:
            if outside.get(key, []) == before:
                self.git.change_setting(self.real / name, key, before, values)
                if key.startswith("remote.") and key.endswith(".url") and not self.new:
                    yield f"the jail added {key} = {' '.join(values)} to {self.real / name}."
            self.git.change_setting(self.base / name, key, before, values)
