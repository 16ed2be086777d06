"""Telling the formats apart by their content."""

import re
from pathlib import Path

from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.policy_file.document import Pairs, decode, parse
from egressguard.policy_file.loading import read_file
from egressguard.tools.authoring.importers import plain, sandbox_runtime, smokescreen, squid
from egressguard.tools.authoring.importers.common import check_size, refuse
from egressguard.tools.authoring.init.draft import Draft

_SQUID = re.compile(r"^[ \t]*(?:acl|http_access|http_port|include)[ \t]+\S", re.M | re.I)
_NOT_YAML = re.compile(r"^[ \t]*(?://|```).*", re.M)
_STRUCTURED = re.compile(
    r"^[ \t]*(?:\{|[\"']?(?:version|services|default|global_\w+|network|sandbox|allow)[\"']? *:(?:\s|$))",
    re.M | re.I,
)


def _as_yaml(text: str) -> str:
    """Removes what JSON files and pasted text may hold but YAML does not accept.

    Line numbers stay the same.
    """
    return _NOT_YAML.sub("", text)


def convert(path: Path) -> Draft:
    """Detects the format of a list, and converts it. Raises PolicyError."""
    draft = _convert(path)
    sections = (draft.top, *draft.clients.values())
    check_size(sum(len(section.allow) + len(section.deny) for section in sections), Place(str(path)))
    return draft


def _convert(path: Path) -> Draft:
    file = str(path)
    try:
        data = read_file(path)
    except PolicyError as error:
        refuse(Place(file), error.problems[0].message.replace("policy", "file"), "Check the path")
    text = decode(data, file)
    if _SQUID.search(text):
        return squid.convert(text, path)
    if not _STRUCTURED.search(text):
        return plain.convert(text, file)
    root = parse(_as_yaml(text).encode(), file)
    keys = {str(key.value).lower() for key, _ in root.value} if isinstance(root.value, Pairs) else set()
    if keys & {"services", "default", "global_allow_list", "global_deny_list"}:
        return smokescreen.convert(root, file)
    if keys & {"network", "sandbox", "permissions"}:
        return sandbox_runtime.convert(root, file)
    message = "this is not a format that can be converted"
    fix = "A Smokescreen ACL has `services`, and sandbox-runtime settings have `network`"
    if keys & {"allow", "presets", "clients"}:
        message, fix = "this looks like an egressguard policy already", "Name it with --policy"
    raise PolicyError([Problem(Place(file), message, fix)])
