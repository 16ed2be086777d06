"""What both `init` and the jail must know in order to read a package tool's settings as the tool does."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

VARIABLE = re.compile(r"\$\{(?:env\.)?([\w.-]+)\??\}")


def expand(text: str, values: Mapping[str, str]) -> str:
    """Fills in each ${NAME} and Maven's ${env.NAME}, but not in a URL's path, where it is often a token."""
    # A value may hold variables itself, as Maven's properties do, and perhaps in a circle.
    for _ in range(10):
        found = VARIABLE.search(text)
        if not found or found[1] not in values or re.search("://[^/]*/", text[: found.start()]):
            break
        text = text[: found.start()] + values[found[1]] + text[found.end() :]
    return text


def maven_values(settings: "Element", environment: Mapping[str, str]) -> dict[str, str]:
    """What the variables in Maven's settings stand for."""
    properties = settings.iterfind("{*}profiles/{*}profile/{*}properties/*")
    return {**environment, **{each.tag.rpartition("}")[2]: (each.text or "").strip() for each in properties}}


def cargo_settings(path: Path, read: Callable[[Path], str], above: tuple[str, ...] = ()) -> dict[str, Any]:
    """A file of cargo's, merged over those that it includes. Raises ValueError and the like."""
    # A plain start of `run` does not load this.
    import tomllib

    if os.path.realpath(path) in above:
        raise ValueError("the includes form a circle")
    own = tomllib.loads(read(path))
    settings: dict[str, Any] = {}
    includes = own.pop("include", [])
    for each in [includes] if isinstance(includes, str) else includes:
        included = path.parent / (each if isinstance(each, str) else each["path"])
        settings = _merged(settings, cargo_settings(included, read, (*above, os.path.realpath(path))))
    return dict(_merged(settings, own))


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over
