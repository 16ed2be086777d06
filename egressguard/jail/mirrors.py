"""Carrying package tools' mirrors into the jail, so that they ask the hosts that `init` allowed.

These files also hold tokens. So each is written anew from a list of keys, and each URL loses its secrets.
A parser is imported only if there is a file for it, since every run comes this way.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from egressguard.config.tool_settings import VARIABLE, cargo_settings, expand, maven_values
from egressguard.policy_file.encoding import decode_text

_VARIABLES = re.compile(
    r"PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|TRUSTED_HOST|NO_INDEX)"
    r"|UV_(DEFAULT_INDEX|INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|INDEX_STRATEGY|INSECURE_HOST)"
    r"|(?i:npm_config_registry)|CARGO_REGISTRIES_\w+_INDEX|CONDA_(CHANNELS|CHANNEL_ALIAS)"
    r"|UV_NO_CONFIG|GO(PROXY|NOPROXY|SUMDB|NOSUMDB|PRIVATE|INSECURE)"
)
# A URL, a host's name with perhaps a port, or a port.
_LOCATION = re.compile(r"https?://\S+|(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+)(:[0-9]+)?/?|[0-9]{1,5}")
_PIP_KEYS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index")
_UV_KEYS = (*_PIP_KEYS, "index-strategy", "allow-insecure-host")
_CONDA_KEYS = ("channels", "default_channels", "channel_alias", "custom_channels", "mirrored_channels")
_CARGO_KEYS = ("registry", "replace-with", "git", "directory", "local-registry", "index", "protocol")
_MAVEN_MIRROR = ("id", "mirrorOf", "url", "blocked")
_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    yaml.YAMLError,
)


def without_secrets(text: str) -> str:
    """Each URL loses its user and password, its query, and conda's /t/TOKEN."""

    def clean(word: re.Match[str]) -> str:
        # A password may hold an unescaped slash or comma. An @ after a slash starts an npm scope, unless
        # a name with a dot follows.
        url = re.sub(r"(?<=://)(?:(?!://).)*(?:(?<!/)@|@(?=[\w-]+\.))", "", word[0])
        return re.sub(r"/t/[^/,|]+|\?[^,|]*", "", url)

    return re.sub(r"\S*://\S*", clean, text)


def _locations() -> dict[str, str]:
    """The variables that may be filled in. An earlier jail could have made a file name any of the user's."""
    return {name: value for name, value in os.environ.items() if _LOCATION.fullmatch(value)}


def _expanded(text: str, values: Mapping[str, str] | None = None) -> str:
    """For a tool that fills in variables, which the jail lacks. One in a password's place is never read."""
    return without_secrets(expand(without_secrets(text), values or _locations()))


def _cleaned(value: Any, clean: Callable[[str], str] = without_secrets) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(each, clean) for key, each in value.items()}
    if isinstance(value, list):
        return [_cleaned(each, clean) for each in value]
    return clean(value) if isinstance(value, str) else value


def _only(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: _cleaned(table[key]) for key in keys if key in table}


# Each parser is imported only when its file exists. tests/sandbox/test_run_start.py holds this.
def _read_toml(text: str) -> dict[str, Any]:
    import tomllib

    return tomllib.loads(text)


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _toml_pairs(table: Mapping[str, Any]) -> Iterator[str]:
    return (f"{_toml_value(key)} = {_toml_value(value)}" for key, value in table.items() if value != {})


def _pip(text: str) -> str:
    import configparser

    settings = configparser.RawConfigParser(strict=False)
    try:
        settings.read_string(text)
    except configparser.Error as error:
        raise ValueError from error
    lines = []
    for section in settings.sections():
        written = {key.removeprefix("--").replace("_", "-"): value for key, value in settings.items(section)}
        if kept := _only(written, *_PIP_KEYS):
            lines += [f"[{section}]", *(f"{key} = {' '.join(value.split())}" for key, value in kept.items())]
    return "\n".join(lines)


def _uv(text: str) -> str:
    settings = _read_toml(text)
    kept = _only(settings, *_UV_KEYS) | {"pip": _only(settings.get("pip", {}), *_UV_KEYS)}
    if indexes := settings.get("index"):
        kept["index"] = [_only(index, "name", "url", "default", "explicit", "format") for index in indexes]
    return "\n".join(_toml_pairs(kept))


def _npm(text: str) -> str:
    settings = re.findall(r"""(?m)^\s*((?:@[^\s:=]+:)?registry)\s*=\s*["']?([^\s"']+)""", text)
    return "\n".join(f"{key}={_expanded(url)}" for key, url in settings)


def _cargo(path: Path, read: Callable[[Path], str], _text: str) -> str:
    settings = cargo_settings(path, read)
    kept = {
        table: {name: _only(each, *_CARGO_KEYS) for name, each in settings.get(table, {}).items()}
        for table in ("source", "registries")
    }
    return "\n".join(_toml_pairs(kept))


def _go(text: str) -> str:
    lines = (line for line in text.splitlines() if _VARIABLES.fullmatch(line.partition("=")[0]))
    return "\n".join(map(without_secrets, lines))


def _conda(text: str) -> str:
    kept = _only(yaml.safe_load(text) or {}, *_CONDA_KEYS)
    return yaml.safe_dump(_cleaned(kept, _expanded)) if kept else ""


def _maven(text: str) -> str:
    """Mirrors and repositories. Passwords are under `servers`, `proxies` and `properties`."""
    from xml.etree import ElementTree

    repository = dict.fromkeys(("id", "url"), None) | {
        kind: {"enabled": None} for kind in ("releases", "snapshots")
    }
    profile = {
        "id": None,
        "activation": {"activeByDefault": None},
        "repositories": {"repository": repository},
        "pluginRepositories": {"pluginRepository": repository},
    }
    wanted = {
        "mirrors": {"mirror": dict.fromkeys(_MAVEN_MIRROR)},
        "profiles": {"profile": profile},
        "activeProfiles": {"activeProfile": None},
    }

    def copy(source: ElementTree.Element, target: ElementTree.Element, shape: Mapping[str, Any]) -> None:
        for child in source:
            if (tag := child.tag.rpartition("}")[2]) in shape:
                made = ElementTree.SubElement(target, tag)
                if shape[tag]:
                    copy(child, made, shape[tag])
                else:
                    made.text = _expanded(child.text or "", values)

    written, settings = ElementTree.fromstring(text.strip()), ElementTree.Element("settings")
    values = maven_values(written, _locations())
    copy(written, settings, wanted)
    return ElementTree.tostring(settings, encoding="unicode") if len(settings) else ""


def _mise(text: str) -> str:
    """Not a mirror: without these versions, its shims would run the system's programs."""
    tools = _read_toml(text).get("tools", {})
    versions = {name: each.get("version") if isinstance(each, dict) else each for name, each in tools.items()}
    return "\n".join(_toml_pairs({"tools": _cleaned(versions)}))


# A tool ranks a file that a variable names apart from its usual files, so the copy is named in the same way.
_NAMED_FOLDER = ".config/named-by-variables"
_NAMED = {
    "PIP_CONFIG_FILE": ("pip.conf", _pip),
    "UV_CONFIG_FILE": ("uv.toml", _uv),
    "CONDARC": ("condarc", _conda),
    "MAMBARC": ("mambarc", _conda),
}


def _sources(home: Path, read: Callable[[Path], str]) -> Iterator[tuple[Path, str, Callable[[str], str]]]:
    """Where each file is, where its copy goes in the jail's home folder, and how to rewrite it."""

    def named(variable: str, usual: Path) -> Path:
        return Path(os.environ.get(variable) or usual).absolute()

    config, cargo = named("XDG_CONFIG_HOME", home / ".config"), named("CARGO_HOME", home / ".cargo")
    for variable, (name, rewrite) in _NAMED.items():
        yield named(variable, Path(os.devnull)), f"{_NAMED_FOLDER}/{name}", rewrite
    yield home / ".pip/pip.conf", ".pip/pip.conf", _pip
    yield config / "pip/pip.conf", ".config/pip/pip.conf", _pip
    yield config / "uv/uv.toml", ".config/uv/uv.toml", _uv
    yield named("NPM_CONFIG_USERCONFIG", named("npm_config_userconfig", home / ".npmrc")), ".npmrc", _npm
    yield config / "pnpm/rc", ".config/pnpm/rc", _npm
    for name in ("config", "config.toml"):
        yield cargo / name, f".cargo/{name}", partial(_cargo, cargo / name, read)
    yield named("GOENV", config / "go/env"), ".config/go/env", _go
    for folder, name in ((config / "conda", ".config/conda"), (home / ".conda", ".conda")):
        for path in (folder / ".condarc", folder / "condarc", *folder.glob("condarc.d/*.y*ml")):
            yield path, f"{name}/{path.relative_to(folder)}", _conda
    yield home / ".condarc", ".condarc", _conda
    yield home / ".mambarc", ".mambarc", _conda
    yield home / ".m2/settings.xml", ".m2/settings.xml", _maven
    yield config / "mise/config.toml", ".config/mise/config.toml", _mise
    yield home / ".tool-versions", ".tool-versions", without_secrets


def mirror_files(home: Path, planted: Callable[[Path], bool], say: Callable[[str], None]) -> dict[str, bytes]:
    """By their paths in the jail's home folder. `planted` says whether a jail could have written a path."""

    def read(path: Path) -> str:
        return decode_text(path.read_bytes(), "replace") if os.path.isfile(path) and not planted(path) else ""

    files = {}
    for path, name, rewrite in _sources(home, read):
        try:
            text = (written := read(path)) and rewrite(written)
        except _UNREADABLE:
            # The error could quote a line with a password.
            say(f"{path} cannot be read, so its settings are missing in the jail.")
            continue
        if text or (name.startswith(_NAMED_FOLDER) and os.path.isfile(path)):
            files[name] = f"{text}\n".encode()
        for variable in sorted(os.environ.keys() & VARIABLE.findall(text)):
            fix = f"To give the jail its value, pass --env {variable}"
            say(f"{path} uses ${{{variable}}}, which may be a secret. {fix}")
    return files


def mirror_variables(home: Path, visible: Callable[[Path], bool]) -> dict[str, str]:
    """`visible` says whether the jail sees a file of the host's, which then needs no copy."""
    found = {name: without_secrets(value) for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    for variable, (name, _) in _NAMED.items():
        if path := os.environ.get(variable):
            is_copied = os.path.isfile(path) and not visible(Path(os.path.realpath(path)))
            found[variable] = str(home / _NAMED_FOLDER / name) if is_copied else os.path.realpath(path)
    return found
