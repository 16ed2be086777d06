"""Showing the programs on PATH, with what they need to run and without the credentials kept beside them."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from egressguard.jail.paths import entries, holds_home, homes, is_too_wide, real
from egressguard.jail.view import View
from egressguard.workspace.files import way_to

_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin")
# What is shown of the folder above a `bin`. A list of what may be seen, because the rest includes
# cargo's credentials.toml, npm's etc/npmrc, and whatever the next tool keeps there.
_PARTS = (
    *_PROGRAM_FOLDERS,
    *("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    # pyenv, rbenv and asdf
    *("versions", "version", "plugins", "installs", "pyenv.d", "rbenv.d"),
)
# More parts, for a folder that holds the marker.
_MARKED_PARTS = {
    "bin/java": ("conf", "jmods", "release"),
    "bin/mvn": ("boot", "conf/logging"),
    "bin/gofmt": ("api", "go.env", "pkg", "src", "VERSION"),
    "codex-package.json": ("codex-package.json", "codex-path", "codex-resources"),
    "conda-meta": ("conda-meta", "ssl", f"{os.uname().machine}-conda-linux-gnu"),
}
# Patterns. The rest of `etc`, `var` and the taps hold tokens, passwords and the data of services.
_HOMEBREW_PARTS = (
    *_PARTS,
    *("Cellar", "Caskroom", "opt", "Homebrew/bin", "Homebrew/Library/Homebrew", "Library/Homebrew"),
    *(
        "etc/ca-certificates",
        "etc/openssl*",
        "etc/gnutls",
        "etc/ld.so.*",
        "etc/clang",
        "etc/fonts",
        "etc/php",
    ),
)
_PROJECT_PYTHONS = [f"{'*/' * depth}{name}/bin/python" for depth in range(3) for name in (".venv", "venv")]
# The system's own programs link only within the system, and there are thousands of them.
_SYSTEM_FOLDERS = (Path("/usr/bin"), Path("/usr/sbin"))


def show_toolchains(view: View) -> dict[str, str]:
    """Returns the variables without which these would not find their parts."""
    folders = [Path(entry) for entry in dict.fromkeys(os.get_exec_path()) if os.path.isabs(entry)]
    for folder in folders:
        if not view.changeable(folder) and real(folder) not in _SYSTEM_FOLDERS and os.path.isdir(folder):
            show_installation(view, folder)
            with suppress(OSError), os.scandir(folder) as listed:
                for link in [Path(entry.path) for entry in listed if entry.is_symlink()]:
                    if view.visible(real(folder)):
                        _show_program(view, link)
    for folder in filter(view.changeable, folders):
        _show_base_python(view, folder / "python")
    for pattern in _PROJECT_PYTHONS:
        for link in view.work.glob(pattern):
            _show_base_python(view, link)

    variables = _show_terminal(view)
    for folder in folders:
        if folder.parts[-2:] == ("mise", "shims") and view.visible(real(folder)):
            # Its record of trusted folders is outside. In the jail, the project's files can do no harm.
            variables |= {"MISE_DATA_DIR": str(folder.parent), "MISE_TRUSTED_CONFIG_PATHS": str(view.work)}
    rustup = Path(os.environ.get("RUSTUP_HOME") or homes()[0] / ".rustup").absolute()
    if any(os.path.exists(folder / "rustup") for folder in folders) and not view.changeable(rustup):
        for part in ("toolchains", "settings.toml", "update-hashes"):
            view.show(rustup / part)
        variables["RUSTUP_HOME"] = str(rustup)
    java = Path(os.environ.get("JAVA_HOME", ""))
    if java.is_absolute() and view.visible(real(java / "bin")):
        view.show(java / "bin")
        variables["JAVA_HOME"] = str(java)
    return variables


def _show_terminal(view: View) -> dict[str, str]:
    """The terminal's description, which the system lacks if the terminal was installed by the user."""
    variables = {name: os.environ[name] for name in ("TERMINFO", "TERMINFO_DIRS") if name in os.environ}
    named = os.pathsep.join(variables.values()).split(os.pathsep)
    for folder in (homes()[0] / ".terminfo", *map(Path, named)):
        if folder.is_absolute() and not view.changeable(folder):
            view.show(folder)
    return variables


def _is_homebrew(folder: Path) -> bool:
    return os.path.isdir(folder / "Cellar") and os.path.isdir(folder / "opt")


def _is_package(folder: Path) -> bool:
    """The packages that are shown whole. For any other, `advise_mount` tells the user what to do.

    Only its name makes one. A file that marked it could have been left in any project by an earlier jail.
    """
    # Most agents come from npm.
    return folder.name == "node_modules" or folder.parts[-2:] == ("claude", "versions")


def _show_package(view: View, inner: Path) -> None:
    """The packages that hold the folder `inner`, if there are any."""
    for folder in (*reversed(inner.parents), inner):
        if _is_homebrew(folder) and not holds_home(folder) and not view.visible(folder / "Cellar"):
            _show_parts(view, folder, _HOMEBREW_PARTS)
        elif _is_package(folder) and not view.changeable(folder):
            view.show(folder)


def _show_parts(view: View, prefix: Path, patterns: Iterable[str]) -> None:
    """A link among them stays a link and shows nothing, since `share` could lead to `.`."""
    for pattern in patterns:
        for part in prefix.glob(pattern) if "*" in pattern else [prefix / pattern]:
            if os.path.exists(part) and not view.changeable(part):
                if real(part) == part:
                    view.show(part)
                else:
                    view.keep_links(part)


def advise_mount(view: View, command: str) -> list[str]:
    """Says how to share the command's own folder, if the command leads to one that the jail lacks."""
    found = shutil.which(command)
    # Through a link of its own, the jail could choose the folder that the user is advised to share.
    if not found or view.changeable(link := Path(os.path.abspath(found))):
        return []
    view.keep_links(link)
    program = real(link)
    folder = _folder_of(program)
    is_installation = real(link.parent).is_relative_to(folder) or os.path.exists(folder / "pyvenv.cfg")
    if not view.visible(program) or not (is_installation or all(map(view.visible, entries(folder)))):
        return [_mount_advice(command, folder, view.visible(program))]
    if is_installation and _is_launcher(view, program, folder):
        return [_mount_advice(command, folder, True)]
    # Its own link is not followed. That of a virtual environment leads to a Python without its packages.
    interpreter = _interpreter_of(program)
    if interpreter and not view.changeable(interpreter) and not view.visible(real(interpreter.parent)):
        return [_mount_advice(f"the interpreter of {command}", _folder_of(interpreter), False)]
    return []


def _folder_of(program: Path) -> Path:
    folder = program.parent.parent if program.parent.name in _PROGRAM_FOLDERS else program.parent
    return program if is_too_wide(folder) or folder.name == ".local" else folder


def _is_launcher(view: View, program: Path, folder: Path) -> bool:
    """Whether it stands for a program of its name in a hidden part of its folder, such as envs/ENV/bin."""
    # An installation whose layout we know is shown with all that it needs.
    if any(os.path.exists(folder / marker) for marker in _MARKED_PARTS):
        return False
    hidden = (part for part in entries(folder) if not view.visible(real(part)))
    inner = (each / program.name for part in hidden for item in entries(part) for each in entries(item))
    return any(os.path.isfile(each) and not view.visible(real(each)) for each in inner)


def _interpreter_of(program: Path) -> Path | None:
    with suppress(OSError), program.open("rb") as file:
        if (found := re.match(rb"#![ \t]*(/[^\s\0]+)", file.read(256))) and shutil.which(found[1]):
            return Path(os.fsdecode(found[1]))
    return None


def _mount_advice(what: str, folder: Path, is_partly_shown: bool) -> str:
    return (
        f"{what} is in {folder}, which the jail does not see{' whole' * is_partly_shown}. "
        f"To show it, add: --mount {shlex.quote(f'{folder}:ro')}"
    )


def show_installation(view: View, programs: Path) -> None:
    """A folder of programs, and its `lib` and the like."""
    _show_package(view, real(programs))
    view.show(programs)
    prefix = real(programs).parent
    if real(programs).name not in _PROGRAM_FOLDERS or holds_home(prefix):
        return
    parts = list(_PARTS)
    for marker, more in _MARKED_PARTS.items():
        parts += more if os.path.exists(prefix / marker) else ()
    if prefix.name == ".local":
        # Its `share` holds every program's data, keyrings included.
        parts = ["lib"]
    _show_parts(view, prefix, parts)
    if os.path.exists(prefix / "pyvenv.cfg"):
        _show_base_python(view, prefix / "bin/python", trusted=True)


def _show_program(view: View, link: Path) -> None:
    """A link on PATH, as pipx, uv and npm make them."""
    target = real(link)
    if view.changeable(link) or not (os.path.isfile(target) and os.access(target, os.X_OK)):
        return
    if not view.visible(target):
        if target.parent.name in _PROGRAM_FOLDERS:
            show_installation(view, target.parent)
        else:
            _show_package(view, target.parent)
    view.show(link)


def _show_base_python(view: View, link: Path, *, trusted: bool = False) -> None:
    """The jail may have written this link, so it is followed only to what is plainly a Python.

    Of that, it shows no more than a virtual environment needs: not the packages, programs or settings of what
    may be another project's conda environment.
    """
    target = real(link)
    prefix = target.parent.parent
    if target.parent.name != "bin" or not target.name.startswith("python") or view.changeable(target):
        return
    if not os.path.isfile(target) or os.path.exists(prefix / "pyvenv.cfg"):
        return
    if any(not view.changeable(library) for library in prefix.glob("lib*/python3*/os.py")):
        if trusted and not view.changeable(link):
            show_installation(view, target.parent)
        elif not view.visible(target):
            programs = ("bin/python", "bin/python3", f"bin/{target.name}")
            _show_parts(view, prefix, (*programs, "lib", "lib64", "include/python3*"))
            for packages in prefix.glob("lib*/python3*/site-packages"):
                view.blank(packages)
        for step in way_to(link):
            if os.path.islink(step) and real(step).is_relative_to(prefix):
                view.keep_links(step)
