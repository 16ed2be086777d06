"""Where the user's files are kept by default. Never the working directory, where an agent could plant one."""

import os
from pathlib import Path


def _folder(variable: str, fallback: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return (chosen if chosen.is_absolute() else Path.home() / fallback) / "egressguard"


def default_policy() -> Path:
    return _folder("XDG_CONFIG_HOME", ".config") / "policy.yaml"


def default_state() -> Path:
    return _folder("XDG_STATE_HOME", ".local/state")


def default_log() -> Path:
    return default_state() / "decisions.jsonl"
