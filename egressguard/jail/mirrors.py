"""Carrying package tools' mirrors into the jail, so that they ask the hosts that `init` allowed.

These files also hold tokens. So each is written anew from a list of keys, and each URL loses its secrets.
A parser is imported only if there is a file for it, since every run comes this way.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from egressguard.policy_file.encoding import decode_text

_VARIABLES = re.compile(
    r"PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|TRUSTED_HOST|NO_INDEX)"
    r"|UV_(DEFAULT_INDEX|INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|INDEX_STRATEGY|INSECURE_HOST)"
    r"|(?i:npm_config_registry)|CARGO_REGISTRIES_\w+_INDEX|CONDA_(CHANNELS|CHANNEL_ALIAS)"
    r"|GO(PROXY|NOPROXY|SUMDB|NOSUMDB|PRIVATE|INSECURE)"
)
_PIP_KEYS = ("index-url", "extra-index-url", "find-links", "trusted-host", "no-index")
_UV_KEYS = (*_PIP_KEYS, "index-strategy", "allow-insecure-host")
_CONDA_KEYS = ("channels", "default_channels", "channel_alias", "custom_channels", "mirrored_channels")
_CARGO_KEYS = ("registry", "replace-with", "git", "directory", "local-registry", "index", "protocol")
_MAVEN_MIRROR = ("id", "mirrorOf", "url", "blocked")
_UNREADABLE = (
    OSError,
    ValueError,
    TypeError,
    AttributeError,
    SyntaxError,
    yaml.YAMLError,
)


def without_secrets(text: str) -> str:
    """Each URL loses its user and password, its query, and conda's /t/TOKEN."""

    def clean(word: re.Match[str]) -> str:
        # A password may hold an unescaped slash or comma. An @ after a slash starts an npm scope.
        url = re.sub(r"(?<=://)(?:(?!://).)*(?<!/)@", "", word[0])
        return re.sub(r"/t/[^/,|]+|\?[^,|]*", "", url)

    return re.sub(r"\S*://\S*", clean, text)


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    return without_secrets(value) if isinstance(value, str) else value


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
    return "\n".join(f"{key}={without_secrets(url)}" for key, url in settings)


def _cargo(text: str) -> str:
    settings = _read_toml(text)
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
    return yaml.safe_dump(kept) if kept else ""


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
                    made.text = without_secrets(child.text or "")

    settings = ElementTree.Element("settings")
    copy(ElementTree.fromstring(text.strip()), settings, wanted)
    return ElementTree.tostring(settings, encoding="unicode") if len(settings) else ""


def _mise(text: str) -> str:
    """Not a mirror: without these versions, its shims would run the system's programs."""
    tools = _read_toml(text).get("tools", {})
    versions = {name: each.get("version") if isinstance(each, dict) else each for name, each in tools.items()}
    return "\n".join(_toml_pairs({"tools": _cleaned(versions)}))


def _sources(home: Path) -> Iterator[tuple[Path, str, Callable[[str], str]]]:
    """Where each file is, where its tool looks for it when no variable says, and how to rewrite it."""

    def named(variable: str, usual: Path) -> Path:
        return Path(os.environ.get(variable) or usual).absolute()

    config, cargo = named("XDG_CONFIG_HOME", home / ".config"), named("CARGO_HOME", home / ".cargo")
    yield home / ".pip/pip.conf", ".pip/pip.conf", _pip
    yield named("PIP_CONFIG_FILE", config / "pip/pip.conf"), ".config/pip/pip.conf", _pip
    yield named("UV_CONFIG_FILE", config / "uv/uv.toml"), ".config/uv/uv.toml", _uv
    yield named("NPM_CONFIG_USERCONFIG", named("npm_config_userconfig", home / ".npmrc")), ".npmrc", _npm
    yield cargo / "config", ".cargo/config", _cargo
    yield cargo / "config.toml", ".cargo/config.toml", _cargo
    yield named("GOENV", config / "go/env"), ".config/go/env", _go
    yield named("CONDARC", home / ".condarc"), ".condarc", _conda
    yield home / ".mambarc", ".mambarc", _conda
    yield home / ".m2/settings.xml", ".m2/settings.xml", _maven
    yield config / "mise/config.toml", ".config/mise/config.toml", _mise
    yield home / ".tool-versions", ".tool-versions", without_secrets


def mirror_files(home: Path, planted: Callable[[Path], bool], say: Callable[[str], None]) -> dict[str, bytes]:
    """By their paths in the jail's home folder. `planted` says whether a jail could have written a path."""
    files = {}
    for path, name, rewrite in _sources(home):
        if os.path.isfile(path) and not planted(path):
            try:
                data = path.read_bytes()
                if text := rewrite(decode_text(data, "replace")):
                    files[name] = f"{text}\n".encode()
            except _UNREADABLE:
                # The error could quote a line with a password.
                say(f"{path} cannot be read, so its settings are missing in the jail.")
    return files


def mirror_variables() -> dict[str, str]:
    return {name: without_secrets(value) for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
