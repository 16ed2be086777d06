"""Where the user's files are kept by default. Never the working directory, where an agent could plant one."""

import os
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


def last_policy(paths: Sequence[Path], say: Callable[[str], None]) -> Path | None:
    """The policy to use, which is the last one that --policy named."""
    for ignored in dict.fromkeys(path for path in paths if path != paths[-1]):
        message = f"only the last --policy is used, so {quoted(str(ignored), 200)} is ignored"
        say(f"warning: {message}. Policies are not merged.")
    return paths[-1] if paths else None
