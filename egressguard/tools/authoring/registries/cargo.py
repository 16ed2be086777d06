"""Finding cargo's registries. We read its files, because only nightly builds can print their settings."""

import json
import os
import re
from pathlib import Path

from egressguard.config.tool_settings import cargo_settings
from egressguard.tools.authoring.registries.survey import FORMAT_ERRORS, LEARN, Survey

_INDEX_VARIABLE = re.compile(r"CARGO_REGISTRIES_\w+_INDEX")


def cargo(survey: Survey) -> None:
    for path in survey.project_files(".cargo/config", ".cargo/config.toml"):
        _read_config(survey, path, survey.doubt(path, in_project=True))
    if not survey.program("cargo"):
        return
    home = survey.folder("CARGO_HOME", ".cargo")
    replaced = False
    for path in (home / "config", home / "config.toml"):
        replaced |= _read_config(survey, path)
    for name, url in survey.environment.items():
        if _INDEX_VARIABLE.fullmatch(name):
            survey.add(url)

    configured = {each.host for each in survey.registries if not each.doubt}
    cached = _cached_download_urls(survey, home)
    for host, url in cached.items():
        if index := next((each for each in configured if each == host), None):
            survey.add(url, "downloads", index=index)
        elif not replaced:
            # Any project that was built here may have put it in the cache.
            doubt = "used before, says cargo's cache; keep it if you know it"
            if used := survey.add(f"sparse+https://{host}", doubt=doubt):
                survey.add(url, "downloads", doubt=doubt, index=used.host)
    if not replaced:
        survey.gaps.append(f"it cannot report its default registry. {LEARN}")
    elif not configured <= cached.keys():
        survey.gaps.append(f"it cannot report a registry's download host before its first use. {LEARN}")


def _read_config(survey: Survey, path: Path, doubt: str = "") -> bool:
    """Returns whether the default registry is replaced, by files that no agent could have written."""

    def read(file: Path) -> str:
        nonlocal doubt
        doubt = doubt or (survey.doubt(file) if os.path.lexists(file) else "")
        return survey.read(file) or ""

    try:
        config = cargo_settings(path, read)
        sources = config.get("source", {})
        for registry in config.get("registries", {}).values():
            survey.add(registry.get("index", ""), doubt=doubt)
        targets = {source.get("replace-with") for source in sources.values()}
        for name, source in sources.items():
            if name in targets and "replace-with" not in source:
                survey.add(source.get("registry") or source.get("git", ""), doubt=doubt)
        return "replace-with" in sources.get("crates-io", {}) and not doubt
    except FORMAT_ERRORS:
        survey.unreadable(path)
        return False


def _cached_download_urls(survey: Survey, home: Path) -> dict[str, str]:
    """Each index that cargo has used is kept in a folder HOST-HASH, with the address of its downloads."""
    found = {}
    for path in sorted(home.glob("registry/index/*/config.json")):
        try:
            if not survey.doubt(path):
                found[path.parent.name.rpartition("-")[0]] = str(json.loads(survey.read(path) or "")["dl"])
        except FORMAT_ERRORS:
            survey.unreadable(path)
    return found
