"""The files that the guard reads and writes, and those that --hide names. The jail gets none of them."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from egressguard.config.places import default_policy, default_state
from egressguard.core.policy.model import Policy
from egressguard.core.policy.rules import Credential
from egressguard.decrypt.secrets.reading import secret_file
from egressguard.jail import JailError
from egressguard.jail.layout import Layout
from egressguard.jail.options import Options, store_file
from egressguard.jail.paths import entries, real
from egressguard.jail.view import View
from egressguard.log.texts import folder_beside
from egressguard.workspace.files import way_to

# botocore reads keys from these, and the name of a program to run.
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def credentials(policy: Policy) -> set[Credential]:
    """Of every client, and of entries that are not in force too."""
    return {each for rule in policy.written for each in rule.credentials}


def _secret_files(policy: Policy, policy_folder: Path) -> list[Path]:
    paths = {path for each in credentials(policy) if (path := secret_file(each, policy_folder))}
    if any(each.aws for each in credentials(policy)):
        named = (os.environ.get(variable, usual) for variable, usual in _AWS_FILES.items())
        paths.update(filter(os.path.isfile, (Path(os.path.expanduser(each)).absolute() for each in named)))
    return sorted(paths)


def _command_files(policy: Policy, policy_folder: Path, ask_command: str | None) -> list[Path]:
    """The files that are named in the commands which the guard runs outside the jail."""
    words = [word for each in credentials(policy) for word in each.from_command or ()]
    paths = [policy_folder / os.path.expanduser(word) for word in words]
    with suppress(ValueError):
        shell = shlex.shlex(ask_command or "", posix=True, punctuation_chars=True)
        shell.whitespace_split = True
        paths += (Path("/", os.path.expanduser(os.path.expandvars(word))) for word in shell)
    return list(filter(os.path.isfile, paths))


def rotated_beside(log: Path) -> list[Path]:
    """Also while one is being compressed."""
    name = re.compile(rf"\.?{re.escape(log.name)}\.[0-9]{{8}}T[0-9.]+Z(\.gz|\.partial)?")
    return [path for path in entries(log.parent) if name.fullmatch(path.name)]


class OwnFiles:
    """Raises JailError."""

    def __init__(self, options: Options, work: Path, policy: Policy) -> None:
        self._options = options
        # The files that the guard reads secrets from, and those that tell it what to do.
        self.secrets = _secret_files(policy, options.policy_file.parent)
        self.secrets += filter(None, [options.key])
        scripts = _command_files(policy, options.policy_file.parent, options.ask_command)
        self.instructions = [*options.profiles, *scripts]
        self._runs_commands = any(each.from_command for each in credentials(policy))
        self.policy, self.log = real(options.policy_file), real(options.log)
        store = store_file()
        self.store = [Path(f"{real(store)}{end}") for end in ("", "-wal", "-shm")] if store else []
        self.hidden: list[Path] = []
        self.notices: list[str] = []
        for pattern in map(os.path.expanduser, options.hide):
            names = [pattern] if os.path.lexists(work / pattern) else []
            names = names or glob(pattern, root_dir=work, recursive=True, include_hidden=True)
            self.hidden += map(work.joinpath, names)
            if not names:
                self.notices.append(f"--hide {pattern} matches nothing.")

    def has_own_folder(self, path: Path, view: Layout) -> bool:
        """Whether its folder holds nothing but the guard's files, so that all of it can be covered."""
        ours = {self.policy, self.log, real(self._options.state), *rotated_beside(self.log), *self.store}
        ours.update([folder_beside(self.log), *map(real, self.secrets)])
        return not view.asked_within(path.parent) and ours.issuperset(entries(path.parent))

    def refuse_loose(self, view: View) -> None:
        """A save by rename takes a cover off a single file, so only a whole folder can be protected."""
        named = [("the policy", self.policy, "--policy"), ("the log", self.log, "--log")]
        named += (("the store", path, "EGRESSGUARD_STORE") for path in self.store[:1])
        named += (
            ("a secret", real(path), "--key" if path == self._options.key else "`from_file`")
            for path in self.secrets
        )
        for what, path, setting in named:
            if path.exists() and not path.is_file():
                continue
            is_loose = view.writable(path.parent) and bool(view.asked_within(path.parent))
            if what == "a secret" and view.shows_real(path) and real(self._options.state) not in path.parents:
                is_loose = not self.has_own_folder(path, view)
            if is_loose:
                raise JailError(
                    f"{what}, {path}, lies directly in a folder that is shared with the jail, where it "
                    "cannot be protected. Move it to a folder that holds nothing else, and give its new "
                    f"path in {setting}."
                )
        folder = real(self._options.policy_file.parent)
        if self._runs_commands and view.takes_writes(folder) and view.asked_within(folder):
            raise JailError(
                f"a `from_command` runs outside the jail, in {folder}, where the jail could plant what it "
                "loads. Move the policy, and the command's scripts, to a folder of their own."
            )

    def kept_from_workspace(self) -> Iterator[Path]:
        """With the links that lead to them, since an applied change must not point one elsewhere."""
        options = self._options
        paths = [options.policy_file, options.log, options.state, default_state(), default_policy().parent]
        paths += (*rotated_beside(self.log), *self.store, *self.secrets, *self.instructions, *self.hidden)
        paths.append(folder_beside(self.log))
        paths += [options.upstream_ca.absolute()] if options.upstream_ca else []
        paths += [options.policy_file.parent] if self._runs_commands else []
        for path in paths:
            yield real(path)
            yield from filter(os.path.islink, way_to(path))
