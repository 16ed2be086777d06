"""Showing the programs on PATH, with what they need to run and without the credentials kept beside them."""

import os
from contextlib import suppress
from pathlib import Path

from egressguard.jail.view import View, holds_home, homes, real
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
    "conda-meta": ("conda-meta", "ssl", f"{os.uname().machine}-conda-linux-gnu"),
}
_PROJECT_PYTHONS = [f"{'*/' * depth}{name}/bin/python" for depth in range(3) for name in (".venv", "venv")]
# The system's own programs link only within the system, and there are thousands of them.
_SYSTEM_FOLDERS = (Path("/usr/bin"), Path("/usr/sbin"))


def show_toolchains(view: View) -> dict[str, str]:
    """Returns the variables without which these would not find their parts."""
    folders = [Path(entry) for entry in dict.fromkeys(os.get_exec_path()) if os.path.isabs(entry)]
    for folder in folders:
        if not view.changeable(folder) and real(folder) not in _SYSTEM_FOLDERS and os.path.isdir(folder):
            show_installation(view, folder)
            with suppress(OSError), os.scandir(folder) as entries:
                for link in [Path(entry.path) for entry in entries if entry.is_symlink()]:
                    if view.visible(real(folder)):
                        _show_program(view, link)
    for folder in filter(view.changeable, folders):
        _show_base_python(view, folder / "python")
    for pattern in _PROJECT_PYTHONS:
        for link in view.work.glob(pattern):
            _show_base_python(view, link)

    variables: dict[str, str] = {}
    for folder in folders:
        if folder.parts[-2:] == ("mise", "shims") and view.visible(real(folder)):
            # Its record of trusted folders is outside. In the jail, the project's files can do no harm.
            variables |= {"MISE_DATA_DIR": str(folder.parent), "MISE_TRUSTED_CONFIG_PATHS": str(view.work)}
    rustup = Path(os.environ.get("RUSTUP_HOME") or homes()[0] / ".rustup").absolute()
    if any(os.path.exists(folder / "rustup") for folder in folders) and not view.changeable(rustup):
        view.show(rustup / "toolchains")
        view.show(rustup / "settings.toml")
        variables["RUSTUP_HOME"] = str(rustup)
    java = Path(os.environ.get("JAVA_HOME", ""))
    if java.is_absolute() and view.visible(real(java / "bin")):
        view.show(java / "bin")
        variables["JAVA_HOME"] = str(java)
    return variables


def show_installation(view: View, programs: Path) -> None:
    """A folder of programs, and its `lib` and the like."""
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
    for part in filter(os.path.exists, map(prefix.joinpath, parts)):
        if not view.changeable(part) and real(part).is_relative_to(prefix):
            view.show(part)
    if os.path.exists(prefix / "pyvenv.cfg"):
        _show_base_python(view, prefix / "bin/python", trusted=True)


def _show_program(view: View, link: Path) -> None:
    """A link on PATH, as pipx, uv and npm make them."""
    target = real(link)
    if view.changeable(link) or not (os.path.isfile(target) and os.access(target, os.X_OK)):
        return
    if not view.visible(target):
        packages = [folder for folder in target.parents if folder.name == "node_modules"]
        if packages:
            view.show(packages[-1])
        elif target.parent.name in _PROGRAM_FOLDERS:
            show_installation(view, target.parent)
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
            for pattern in (
                "bin/python",
                "bin/python3",
                f"bin/{target.name}",
                "lib",
                "lib64",
                "include/python3*",
            ):
                for part in prefix.glob(pattern):
                    if not view.changeable(part) and real(part).is_relative_to(prefix):
                        view.show(part)
            for packages in prefix.glob("lib*/python3*/site-packages"):
                view.blank(packages)
        for step in way_to(link):
            if os.path.islink(step) and real(step).is_relative_to(prefix):
                view.keep_links(step)
