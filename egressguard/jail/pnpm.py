"""Naming pnpm's store.

Left to itself, pnpm sees that the project and the home folder are different mounts, and makes a store in the
project. It then refuses a `node_modules` that was installed from the usual one.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from egressguard.jail.paths import homes, real
from egressguard.jail.view import View
from egressguard.workspace import files

_RC, _YAML = ".config/pnpm/rc", ".config/pnpm/config.yaml"


def with_pnpm_store(view: View, home_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Adds the setting in both of its forms. A variable would win over the project's own setting."""
    home, projects = homes()[0], [view.work, *filter(None, [view.project])]
    if not shutil.which("pnpm") and not any(os.path.exists(each / "pnpm-lock.yaml") for each in projects):
        return dict(home_files)
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    store = Path(os.environ.get("PNPM_HOME") or data / "pnpm", "store").absolute()
    if real(store.parent) in view.isolated:
        # That folder is on PATH, and so is read-only.
        view.blank(store)
    for project in projects:
        with suppress(OSError):
            installed = os.fsdecode(files.read(project / "node_modules/.modules.yaml"))
            if used := re.search(r"""(?m)^\s*"?storeDir"?: ["']?(/.*)/v\d+["']?,?$""", installed):
                store = Path(used[1])
    return {
        **home_files,
        _RC: home_files.get(_RC, b"") + os.fsencode(f"store-dir={store}\n"),
        _YAML: f"storeDir: {json.dumps(str(store))}\n".encode(),
    }
