"""Where the user's files are kept by default. Never the working directory, where an agent could plant one."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from egressguard.core.policy.text import quoted


def _folder(variable: str, fallback: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return (chosen if chosen.is_absolute() else Path.home() / fallback) / "egressguard"


def default_policy() -> Path:
    return _folder("XDG_CONFIG_HOME", ".config") / "policy.yaml"


def default_state() -> Path:
    return _folder("XDG_STATE_HOME", ".local/state")


def store_of_runs(state: Path) -> Path:
    """Where `run` keeps its budgets by default."""
    return state / "budgets.db"


def default_log() -> Path:
    return default_state() / "decisions.jsonl"


def command_line(*words: str, **places: Path | None) -> str:
    """An `egressguard` command to print. It names `policy`, `log` or `state` unless that is the default."""
    defaults = {"policy": default_policy(), "log": default_log(), "state": default_state()}
    flags = [(f"--{name}", str(path)) for name, path in places.items() if path not in (None, defaults[name])]
    return shlex.join(["egressguard", words[0], *(word for flag in flags for word in flag), *words[1:]])


def last_policy(paths: Sequence[Path], say: Callable[[str], None]) -> Path | None:
    """The policy to use, which is the last one that --policy named."""
    for ignored in dict.fromkeys(path for path in paths if path != paths[-1]):
        message = f"only the last --policy is used, so {quoted(str(ignored), 200)} is ignored"
        say(f"warning: {message}. Policies are not merged.")
    return paths[-1] if paths else None
