"""Finding the registries of pip, uv and conda."""

import ast
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from egressguard.core.policy.problems import PolicyError
from egressguard.policy_file.document import parse
from egressguard.policy_file.fields import Reader
from egressguard.tools.authoring.registries.survey import (
    FORMAT_ERRORS,
    LEARN,
    LINKS,
    NoAnswer,
    Registry,
    Survey,
)

_PIP_KEYS = ("index-url", "extra-index-url", "find-links")
_PIP_OPTION = re.compile(r"^\s*(?:--(?:extra-)?index-url|-i|(--find-links|-f))[\s=]*(\S+)", re.M)
_URL = re.compile(r"https?://[^\s<>()'\"]+")
_UV_LISTS = {"UV_INDEX": "extra-index-url", "UV_EXTRA_INDEX_URL": "extra-index-url", "UV_FIND_LINKS": LINKS}


def pip(survey: Survey) -> None:
    for path in survey.project_files("*requirements*.txt", "requirements/*.txt"):
        for links, url in _PIP_OPTION.findall(survey.read(path) or ""):
            survey.add(url.strip("'\""), links and LINKS, doubt=survey.doubt(path, in_project=True))
    for path in survey.project_files("pip.conf", ".venv/pip.conf", "venv/pip.conf"):
        for url in _URL.findall(re.sub(r"(?m)^\s*(?:[#;]|proxy).*", "", survey.read(path) or "")):
            survey.add(url, doubt=survey.doubt(path, in_project=True))
    if not (program := survey.program("pip", "pip3")):
        return

    lines = (line.partition("=") for line in survey.ask(program, "config", "list").splitlines())
    written = {key: value for key, _, value in lines}
    settings = {
        key: str(ast.literal_eval(written[f"{section}.{key}"]))
        for section in ("global", "install", ":env:")
        for key in (*_PIP_KEYS, "no-index")
        if f"{section}.{key}" in written
    }
    if settings.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
        if "index-url" not in settings:
            survey.add(_default_in_help(survey, program, "--index-url <url>", "install"), built_in=True)
        for url in f"{settings.get('index-url', '')} {settings.get('extra-index-url', '')}".split():
            survey.add(url)
    for url in settings.get(LINKS, "").split():
        survey.add(url, LINKS)
    _add_download_host(survey)
    config = survey.folder("XDG_CONFIG_HOME", ".config")
    survey.doubt_all_if_linked(config / "pip/pip.conf", survey.project.home / ".pip/pip.conf")


def _default_in_help(survey: Survey, program: str, option: str, *command: str) -> str:
    after = survey.ask(program, *command, "--help").partition(option)[2]
    if not (url := _URL.search(after[:400])):
        raise NoAnswer("its help names no default index")
    return url[0]


def _add_download_host(survey: Survey) -> None:
    """The public index keeps its files on a second host, which only pip's own source names."""
    in_use = [each for each in survey.registries if not each.doubt]
    public = None
    with suppress(NoAnswer):
        public = _public_index(Survey("pip", survey.project)) if in_use else None
    if public and any(each.host == public[0].host for each in in_use):
        survey.add(f"https://{public[1]}", "downloads", built_in=True, index=public[0].host)
    elif any(each.built_in for each in in_use):
        survey.gaps.append(f"it cannot report the host that its default index sends downloads to. {LEARN}")


def _public_index(survey: Survey) -> tuple[Registry, str] | None:
    program = survey.program("pip", "pip3")
    if not program or not (package := re.search(r" from (.+) \(", survey.ask(program, "--version"))):
        return None
    source = survey.read(Path(package[1]) / "_internal/models/index.py") or ""
    found = re.search(r'\bPyPI = PackageIndex\(\s*"([^"]+)",\s*file_storage_domain="([^"]+)"', source)
    return (index, found[2]) if found and (index := survey.add(found[1])) else None


def uv(survey: Survey) -> None:
    """uv shows its settings only as a debugging dump, so its files are read. It ignores pip's."""
    for path in survey.project_files("uv.toml", "pyproject.toml"):
        for url, key in _uv_file(survey, path):
            survey.add(url, LINKS if key == LINKS else "", doubt=survey.doubt(path, in_project=True))
    if not (program := survey.program("uv")):
        return
    environment = survey.environment
    files = [survey.folder("XDG_CONFIG_HOME", ".config") / "uv/uv.toml"]
    files += [Path(each, "uv/uv.toml") for each in environment.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    files = [path for path in (*files, Path("/etc/uv/uv.toml")) if path.is_absolute()]
    if chosen := environment.get("UV_CONFIG_FILE"):
        files = [Path(chosen).absolute()]
    elif environment.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        files = []

    found = [(environment.get(name, ""), "index-url", "") for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")]
    found += [
        (url, key, "")
        for name, key in _UV_LISTS.items()
        for url in re.split(r"[\s,]+", environment.get(name, ""))
    ]
    found += [(url, key, survey.doubt(path)) for path in files for url, key in _uv_file(survey, path)]
    replaced = False
    for url, key, doubt in found:
        default = key == "index-url"
        if url and not (default and replaced):
            survey.add(re.sub(r"^[\w.-]+=", "", url), LINKS if key == LINKS else "", doubt=doubt)
            replaced |= default and not doubt
    if not replaced:
        survey.add(_default_in_help(survey, program, "--index-url <", "pip", "install"), built_in=True)
    _add_download_host(survey)


def _uv_file(survey: Survey, path: Path) -> list[tuple[str, str]]:
    """Each URL in the file, with pip's name for that kind of setting."""
    try:
        table = tomllib.loads(survey.read(path) or "")
        if path.name == "pyproject.toml":
            table = table.get("tool", {}).get("uv", {})
        return [(str(url), key) for each in (table, table.get("pip", {})) for url, key in _uv_table(each)]
    except FORMAT_ERRORS:
        survey.unreadable(path)
        return []


def _uv_table(table: dict[str, Any]) -> Iterator[tuple[object, str]]:
    for index in table.get("index", ()):
        usual = "index-url" if index.get("default") else "extra-index-url"
        yield index["url"], LINKS if index.get("format") == "flat" else usual
    if "index-url" in table:
        yield table["index-url"], "index-url"
    yield from ((url, key) for key in _PIP_KEYS[1:] for url in table.get(key, ()))


def conda(survey: Survey) -> None:
    for path in survey.project_files("environment.y*ml", ".condarc"):
        reader = Reader(str(path))
        try:
            settings = reader.mapping(parse((survey.read(path) or "{}").encode(), reader.file), "", None)
        except PolicyError:
            survey.unreadable(path)
            continue
        for key in ("channels", "channel_alias"):
            for url in reader.values(settings.get(key), str):
                survey.add(url, doubt=survey.doubt(path, in_project=True))
    if program := survey.program("conda", "mamba", "micromamba"):
        for url in json.loads(survey.ask(program, "info", "--json"))["channels"]:
            survey.add(url)
        home, config = survey.project.home, survey.folder("XDG_CONFIG_HOME", ".config")
        folders = (home / ".conda", config / "conda")
        files = [path for each in folders for name in ("*condarc", "condarc.d/*") for path in each.glob(name)]
        survey.doubt_all_if_linked(home / ".condarc", home / ".mambarc", *files)
