"""The project's folder, which an agent can write to, and an environment that takes nothing from it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

# What a tool, or the shim that starts it, might otherwise fetch: updates, toolchains and telemetry.
_OFFLINE = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_OFFLINE": "1",
    "COREPACK_ENABLE_NETWORK": "0",
    "GOTOOLCHAIN": "local",
    "GO_TELEMETRY_CHILD": "2",
    "CONDA_OFFLINE": "true",
    "MISE_OFFLINE": "1",
    "NO_COLOR": "1",
}
# These name the working directory in every shell, and configure nothing.
_SHELL_VARIABLES = frozenset({"PWD", "OLDPWD", "_", "VIRTUAL_ENV_PROMPT", "PS1"})


class Project:
    def __init__(self, folder: Path, home: Path, environment: Mapping[str, str]) -> None:
        folder, self.home = folder.resolve(), home.resolve()
        above = [each for each in folder.parents if not self.home.is_relative_to(each)]
        # Where tools look for a project's settings.
        self.folders = [folder, *above]
        # In the home folder, or above it, there is no project to tell apart from the user's own files.
        self.root: Path | None = None
        if not self.home.is_relative_to(folder):
            self.root = next((each for each in reversed(above) if os.path.lexists(each / ".git")), folder)

        self.whole_path = environment.get("PATH", os.defpath)
        self.ignored_variables = sorted(
            name
            for name, value in environment.items()
            if name != "PATH" and name not in _SHELL_VARIABLES and self._mentioned_in(value)
        )
        left_out = {*self.ignored_variables, *_SHELL_VARIABLES}
        self.environment = {name: value for name, value in environment.items() if name not in left_out}
        self.environment |= _OFFLINE
        self.environment["PATH"] = os.pathsep.join(
            each for each in self.whole_path.split(os.pathsep) if os.path.isabs(each) and not self.holds(each)
        )

    def holds(self, path: str | Path) -> bool:
        """Whether the path is in the project, or leads there through a link."""
        return self.root is not None and any(
            Path(form).is_relative_to(self.root) for form in (path, os.path.realpath(path))
        )

    def _mentioned_in(self, value: str) -> bool:
        words = map(os.path.expanduser, re.split(r"[=:\s]", value))
        if self.root is not None and re.search(rf"(?<![\w.-]){re.escape(str(self.root))}/", f"{value}/"):
            return True
        return any(word.startswith("/") and self.holds(word) for word in words)
