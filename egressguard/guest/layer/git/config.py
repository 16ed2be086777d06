"""Which settings may leave the jail's copy of a git config. What is not named here may not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from egressguard.guest.layer import files
from egressguard.guest.layer.git.command import Git, Settings
from egressguard.guest.layer.places import Places, leads_to

_WORD = r"(?!-)[\w.-]*"
_REF = r"(?!-)[^\s]+"
_NETWORK_URL = r"(?:(?:https?|ssh|git)://(?:\w[\w.-]*@)?\w|\w[\w.-]*@\w[\w.-]*:(?!:))[\w.:/~+@%-]*"
# Each key, and the values that it may have. None names a command or a file.
_SETTINGS = {
    r"branch\..+\.rebase|submodule\..+\.active": _WORD,
    r"submodule\.active": _REF,
    # Not ORIG_HEAD or a hash: `git merge` would bring a commit that was not checked for marks.
    r"branch\..+\.merge": r"refs/(?!remotes/)\S+",
    r"remote\..+\.fetch": r"\+?refs/\S+:refs/remotes/\S+",
    r"core\.sparsecheckout(?:cone)?|index\.sparse|extensions\.worktreeconfig": _WORD,
}
# These may be added but not changed, or the user's next push would go where the jail chose.
# A remote that is named `.`, or like a URL, would take the place of that.
_ADDED_SETTINGS = {r"(?:remote\.\w[\w./-]*|submodule\..+)\.url": _NETWORK_URL}
# Not those of a partial clone: `git status` would fetch, unasked, from a URL of the jail's choice.
_SETTINGS_OF_A_NEW_REPOSITORY = {
    r"core\.(?:repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks)": _WORD,
    r"extensions\.(?:objectformat|refstorage)|remote\..+\.(?:mirror|tagopt)": r"[\w-]*",
    r"user\.(?:name|email)": r".*",
    r"remote\..+\.fetch": _REF,
}
_REMOTE_OF_A_BRANCH = re.compile(r"branch\..+\.(?:remote|pushremote)")
_UPSTREAM_OF_A_BRANCH = re.compile(r"(branch\..+)\.merge")
_URL_OF_A_REMOTE = re.compile(r"remote\.(.+)\.url")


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
    places: Places
    # Whether the jail made the repository.
    new: bool = field(kw_only=True)

    def changes(self, name: str) -> Iterator[Setting]:
        """Raises OSError if git cannot read the copy."""
        old, new = (self.git.settings(files.read(folder / name)) for folder in (self.base, self.copy))
        for key in old | new:
            before, values = old.get(key, []), new.get(key, [])
            if before != values:
                # A worktree's file adds to the main one, so a URL that is new here may be a second one.
                belongs = name == "config" or key.startswith(("core.", "index."))
                yield Setting(key, before, values, belongs and self._is_harmless(key, old, new))

    def _is_harmless(self, key: str, old: Settings, new: Settings) -> bool:
        values, was_set = new.get(key, []), key in old
        if key == "core.worktree":
            return self.new and all(
                self.places.is_shared_folder(leads_to(self.real, each)) for each in values
            )
        if _REMOTE_OF_A_BRANCH.fullmatch(key):
            return all(self._may_push_to(remote, old, new) for remote in values)
        if self.new and _URL_OF_A_REMOTE.fullmatch(key) and all(map(self._is_local_repository, values)):
            return True
        if (url := _URL_OF_A_REMOTE.fullmatch(key)) and not self.new and self._is_taken(url[1], values):
            return False
        # Without its remote, it would name another remote's branch.
        if branch := _UPSTREAM_OF_A_BRANCH.fullmatch(key):
            remote = f"{branch[1]}.remote"
            if old.get(remote) != new.get(remote) and not self._is_harmless(remote, old, new):
                return False
        tables = [_SETTINGS, *[_ADDED_SETTINGS] * (not was_set), *[_SETTINGS_OF_A_NEW_REPOSITORY] * self.new]
        return any(
            re.fullmatch(keys, key) and all(re.fullmatch(allowed, value) for value in values)
            for table in tables
            for keys, allowed in table.items()
        )

    def _is_taken(self, remote: str, urls: list[str]) -> bool:
        """Another file of the user's may give the remote a URL, or use its name as a path."""
        worktrees = (self.real / "worktrees" / name for name in files.listing(self.real / "worktrees"))
        folders = (self.real, *(each for each in worktrees if files.status(each / "config.worktree")))
        return any(_is_in_use(remote, urls, self.git.settings_in_effect(each)) for each in folders)

    def _may_push_to(self, remote: str, old: Settings, new: Settings) -> bool:
        """Git takes a name that has no URL for a path, and a push runs the hooks that it finds there."""
        url = f"remote.{remote}.url"
        # Having a URL is not enough: this run, or an earlier one, may have added that.
        in_use = any(remote in values for key, values in old.items() if _REMOTE_OF_A_BRANCH.fullmatch(key))
        if remote == "." or (url in old and in_use):
            return True
        # A push goes to `origin` by default anyway.
        if not self.new and remote != "origin":
            return False
        return url in old or (url in new and self._is_harmless(url, old, new))

    def _is_local_repository(self, url: str) -> bool:
        """Any other path may lead to one whose hooks the jail wrote, as in a lasting home."""
        path = leads_to(self.real, url)
        return url.startswith("/") and any(map(self.places.is_git_folder, (path, path / ".git")))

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
                if _URL_OF_A_REMOTE.fullmatch(key) and not self.new:
                    yield f"the jail added {key} = {' '.join(values)} to {self.real / name}."
            self.git.change_setting(self.base / name, key, before, values)


def _is_in_use(remote: str, urls: list[str], settings: Settings) -> bool:
    if known := settings.get(f"remote.{remote}.url", []) + settings.get(f"remote.{remote}.pushurl", []):
        return known != urls
    users = ["remote.pushdefault", *filter(_REMOTE_OF_A_BRANCH.fullmatch, settings)]
    return remote != "origin" and any(remote in settings.get(key, []) for key in users)
