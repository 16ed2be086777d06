"""Finding npm's registries."""

import json
import re
from pathlib import Path

from egressguard.config.tool_settings import expand
from egressguard.tools.authoring.registries.survey import LEARN, Survey

_KEY = re.compile(r"(?:@[^\s:=]+:)?registry")
_SETTING = re.compile(rf"^\s*({_KEY.pattern})\s*=\s*[\"']?([^\s\"']+)", re.M)
_QUIET = ("--offline", "--no-update-notifier", "--logs-max=0")


def npm(survey: Survey) -> None:
    for path in survey.project_files(".npmrc"):
        # ${NAME} is not expanded here: an agent could have a secret of ours written into the policy.
        for _, url in _SETTING.findall(survey.read(path) or ""):
            survey.add(url, doubt=survey.doubt(path, in_project=True))
    if not (program := survey.program("npm")):
        return
    reported = json.loads(survey.ask(program, "config", "list", "--json", *_QUIET))
    files = [Path(reported[key]) for key in ("globalconfig", "userconfig") if key in reported]

    # npm leaves a URL with a password out of its answer, so those are taken from its sources.
    settings = {key: url for path in files for key, url in _SETTING.findall(survey.read(path) or "")}
    settings |= {name.lower().removeprefix("npm_config_"): url for name, url in _variables(survey)}
    settings |= reported
    if "registry" not in settings:
        survey.gaps.append(f"it did not report its registry. {LEARN}")
    for key, url in settings.items():
        if _KEY.fullmatch(key) and isinstance(url, str):
            survey.add(expand(url, survey.environment))
    survey.doubt_all_if_linked(*files)


def _variables(survey: Survey) -> list[tuple[str, str]]:
    return [each for each in survey.environment.items() if each[0].lower().startswith("npm_config_")]
