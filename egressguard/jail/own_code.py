"""Where the guard's own code lies: all that Python reads on the way to running it."""

import os
import site
import sys
from functools import cache
from pathlib import Path

import egressguard
from egressguard.jail.toolchains import show_installation
from egressguard.jail.view import View


def python(module: str) -> list[str]:
    """Runs one of our modules, with neither the working directory nor PYTHONPATH on the search path."""
    in_user_site = site.ENABLE_USER_SITE and site.getusersitepackages() in sys.path
    return [sys.executable, *(("-E", "-P") if in_user_site else ("-I",)), "-m", module]


@cache
def extra_search_path() -> list[Path]:
    """Where this process alone looks for modules: PYTHONPATH, and its script's folder or `-m`'s."""
    given = None if sys.flags.ignore_environment else os.environ.get("PYTHONPATH")
    entries = [*(given.split(os.pathsep) if given else ()), *(() if sys.flags.safe_path else sys.path[:1])]
    return [Path(os.path.abspath(entry)) for entry in entries]


def _unsafe() -> set[Path]:
    return set(extra_search_path()) - set(map(Path, site.getsitepackages()))


def narrow_search_path() -> None:
    """We and the guard load modules after the jail has begun, and it may write to those folders."""
    sys.path[:] = [entry for entry in sys.path if Path(os.path.abspath(entry)) not in _unsafe()]
    # The guard leaves the working directory. `Plan` makes this folder read-only.
    sys.pycache_prefix = sys.pycache_prefix and os.path.abspath(sys.pycache_prefix)


def libraries() -> list[Path]:
    folders = [Path(entry) for entry in sys.path if os.path.isabs(entry) and Path(entry) not in _unsafe()]
    return [path for path in (*folders, Path(egressguard.__file__).parent) if os.path.exists(path)]


def programs() -> list[Path]:
    """Whole folders, as a `pyvenv.cfg` or `._pth` beside the interpreter would redirect it."""
    interpreter = Path(sys.executable)
    found = [interpreter, interpreter.parent, interpreter.resolve().parent, Path(sys.prefix, "pyvenv.cfg")]
    if os.path.basename(sys.argv[0]) == "egressguard" and os.path.isfile(sys.argv[0]):
        found += [Path(sys.argv[0]).absolute(), Path(sys.argv[0]).resolve().parent]
    return [path for path in found if os.path.exists(path)]


def prefixes() -> list[Path]:
    return [Path(sys.prefix), Path(sys.base_prefix)]


def show_own_code(view: View) -> None:
    """So that `egressguard` works inside."""
    show_installation(view, Path(sys.executable).resolve().parent)
    for path in sorted((*programs(), *libraries())):
        view.show(path)
