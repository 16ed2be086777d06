"""Packing `relay` or `verify` into one file that any Python 3.9 or later can run."""

from __future__ import annotations

import io
import pkgutil
import zipfile
from importlib import import_module
from pathlib import Path

from egressguard.config.output import write_file

_START = """import sys

if sys.version_info < (3, 9):
    sys.stderr.write("egressguard {0} needs Python 3.9 or later\\n")
    sys.exit(2)

from egressguard.guest.{0}.main import main
from egressguard.tools.export import export

sys.exit(main(export))
"""


def export(command: str, path: str) -> None:
    """Writes a zip application. Raises OSError.

    It is not compressed, because a small Python may lack zlib. It holds no dates, so that copies are alike.
    """
    # The exported file takes --export too, so it holds this module and the one that writes the file.
    names = ["config/output", "tools/export"]
    for package in dict.fromkeys(("relay", command)):
        modules = pkgutil.iter_modules(import_module(f"egressguard.guest.{package}").__path__)
        names += [f"guest/{package}/{name}" for name in ("__init__", *(each.name for each in modules))]
    # These files are left empty, because the real ones may import libraries that the image lacks.
    sources = {f"egressguard/{folder}__init__.py": b"" for folder in ("", "config/", "guest/", "tools/")}
    for name in names:
        sources[f"egressguard/{name}.py"] = pkgutil.get_data("egressguard", f"{name}.py") or b""
    sources["__main__.py"] = _START.format(command).encode()
    file = io.BytesIO()
    file.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(file, "w") as archive:
        for name, source in sources.items():
            archive.writestr(zipfile.ZipInfo(name), source)
    write_file(Path(path), file.getvalue(), 0o755)
