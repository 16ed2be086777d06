"""Asking every tool for its registries. If one tool fails, the others are still asked."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from egressguard.tools.authoring.registries.cargo import cargo
from egressguard.tools.authoring.registries.maven import maven
from egressguard.tools.authoring.registries.npm import npm
from egressguard.tools.authoring.registries.project import Project
from egressguard.tools.authoring.registries.python import conda, pip, uv
from egressguard.tools.authoring.registries.survey import FORMAT_ERRORS, LEARN, NoAnswer, Survey
from egressguard.tools.authoring.registries.system import apt, go

TOOLS: dict[str, Callable[[Survey], None]] = {
    "pip": pip,
    "uv": uv,
    "npm": npm,
    "cargo": cargo,
    "go": go,
    "apt": apt,
    "conda": conda,
    "maven": maven,
}


def ask_tool(tool: str, project: Project) -> Survey:
    survey = Survey(tool, project)
    try:
        TOOLS[tool](survey)
    except (NoAnswer, OSError, *FORMAT_ERRORS) as error:
        cause = str(error) if isinstance(error, NoAnswer) else "its answer was not understood"
        survey.gaps.append(f"{cause}, so its registries are missing. {LEARN}")
        # It stopped before we could learn which files its answers came from.
        survey.registries = [each for each in survey.registries if each.doubt or each.built_in]
    return survey


def ask_tools(project: Project) -> list[Survey]:
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        surveys = list(pool.map(lambda tool: ask_tool(tool, project), TOOLS))
    if names := project.ignored_variables:
        surveys.append(Survey("environment", project))
        surveys[-1].gaps.append(f"kept from the tools, as they point into this project: {', '.join(names)}.")
    return surveys
