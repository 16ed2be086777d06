"""What a profile brings into the jail's home folder: copies of the user's files, and a note to the agent."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from egressguard.jail import JailError
from egressguard.jail.home import project_home_name
from egressguard.jail.options import Options
from egressguard.jail.own_files import OwnFiles
from egressguard.jail.paths import entries, homes, real
from egressguard.jail.streams import say
from egressguard.jail.view import View
from egressguard.workspace import files

NOTE = b"""# You are in an egressguard jail

Your network reaches only the hosts that your user has allowed. You cannot use sudo, and your user's other
files, keys and tokens are not here. A key or token that you find is a stand-in, which is useless elsewhere.

- If a download or a request fails, run `egressguard why`. It lists what was refused, and the reason.
- A request may wait for up to a minute while your user is asked about it.
- Do not work round a refusal with another host, a mirror, a proxy or a tunnel. Tell your user what you need
  and why, and ask them to allow it. Pressing Ctrl-] in this terminal shows them the questions and refusals.
"""
# Inside a shared folder, these may hold a token or be very large.
_LEFT_OUT = (".git", ".env*", "node_modules", ".venv", "venv", "__pycache__")
_MOST_BYTES = 256 * 1024 * 1024
# Without a lasting home, each file takes a descriptor while the jail is built.
_MOST_FILES_IN_MEMORY = 500


def with_home(options: Options, view: View, own: OwnFiles) -> Options:
    """The options, with the name of this project's home and all the files for it. Raises JailError."""
    home = options.home
    if options.project_home and not home:
        home = project_home_name(options.project_home, view.project or view.work)
    wanted = _copies(options, view, own) | dict(options.files)
    if not home and len(wanted) > _MOST_FILES_IN_MEMORY:
        raise JailError(f"the profile shares {len(wanted):,} files, which needs a `project-home` or `home`.")
    if options.instructions:
        name = next((each for each in options.instructions if wanted.get(each)), options.instructions[-1])
        wanted[name] = b"\n\n".join(filter(None, (wanted.get(name), NOTE)))
    return replace(options, home=home, files=wanted)


def _copies(options: Options, view: View, own: OwnFiles) -> dict[str, bytes]:
    copies: dict[str, bytes] = {}
    if not options.share:
        return copies
    private, size = set(own.kept_from_workspace()), 0
    for name in options.share:
        source = _source_of(name, options.share_from)
        for path in _files_at(source, view, private, ()):
            try:
                content = copies[str(name / path.relative_to(source))] = files.read(real(path))
            except OSError as error:
                say(f"{path} is not shared: {error.strerror}.")
                continue
            if (size := size + len(content)) > _MOST_BYTES:
                raise JailError(f"the profile's `share` comes to over 256 MiB at {path}. Share less.")
    return copies


def _source_of(name: str, variables: Mapping[str, str]) -> Path:
    """The jail does not get these variables, so its copy still goes under `name`."""
    for folder, variable in variables.items():
        if Path(name).is_relative_to(folder) and (moved := os.environ.get(variable)):
            return Path(moved).absolute() / Path(name).relative_to(folder)
    return homes()[0] / name


def _files_at(path: Path, view: View, private: set[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    """`above` holds the real folders that led here, from the shared one down."""
    target = real(path)
    if not os.path.exists(path) or target in above or private.intersection((target, *target.parents)):
        return
    if view.changeable(path):
        say(f"{path} is not shared, since the jail can change what it leads to.")
    elif link := next(filter(_leaves_its_repository, files.way_to(path)), None):
        say(f"{path} is not shared, since the link {link} leads out of its git repository.")
    elif _leaves_its_skill(path, above):
        say(f"{path} is not shared, since that link leads out of {above[1]}, or to a private file there.")
    elif target.is_file():
        yield path
    else:
        for each in sorted(entries(path)):
            if not _is_left_out(each.name):
                yield from _files_at(each, view, private, (*above, target))


def _is_left_out(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _LEFT_OUT)


def _leaves_its_repository(step: Path) -> bool:
    """Users link to their dotfiles. But a link in a cloned skill is a stranger's, and may lead to ~/.ssh."""
    if not os.path.islink(step):
        return False
    top = next((folder for folder in step.parents if os.path.lexists(folder / ".git")), None)
    return top is not None and not real(step).is_relative_to(top)


def _leaves_its_skill(path: Path, above: tuple[Path, ...]) -> bool:
    """The user links whole skills, or other items of a shared folder. What is inside one is its author's.

    Stow and Nix link each single file, the first to the same place in another tree.
    """
    if len(above) < 2 or not os.path.islink(path):
        return False
    target, place = real(path), path.parts[-len(above) - 1 :]
    if target.parts[-len(place) :] == place or target.is_relative_to("/nix/store"):
        return False
    top = next((folder for folder in above[1::-1] if target.is_relative_to(folder)), None)
    return top is None or any(map(_is_left_out, target.relative_to(top).parts))
