"""Packing `verify` into one file that any Python 3.9 or later can run."""

from __future__ import annotations

import os
import pkgutil
import zipfile

from egressguard.sandbox import verify

_SHARED = ("__init__", "policy/__init__", "policy/text", "sandbox/__init__", "sandbox/relay")
_START = """import sys

if sys.version_info < (3, 9):
    sys.stderr.write("egressguard verify needs Python 3.9 or later\\n")
    sys.exit(2)

from egressguard.sandbox.verify.main import main

sys.exit(main())
"""


def export(path: str) -> None:
    """A zip application, uncompressed as Python may lack zlib, and undated so that copies are alike."""
    own = ["__init__", *(module.name for module in pkgutil.iter_modules(verify.__path__))]
    names = [f"{name}.py" for name in (*_SHARED, *(f"sandbox/verify/{name}" for name in own))]
    sources = {f"egressguard/{name}": pkgutil.get_data("egressguard", name) or b"" for name in names}
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o755)) as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w") as archive:
            for name, source in {**sources, "__main__.py": _START.encode()}.items():
                archive.writestr(zipfile.ZipInfo(name), source)
