"""Finding Maven's registries. We read its files, because asking it would download a plugin."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring
from zipfile import BadZipFile, ZipFile

from egressguard.config.tool_settings import expand, maven_values
from egressguard.tools.authoring.registries.survey import LEARN, Survey

# Holds the repositories that every project inherits.
_SUPER_POM = "org/apache/maven/model/pom-4.0.0.xml"


def maven(survey: Survey) -> None:
    for path in survey.project_files("pom.xml", ".mvn/settings.xml"):
        root = _parse(survey, path)
        for element in (*_repositories(root), *root.iterfind("{*}mirrors/{*}mirror")):
            survey.add(_text(element, "url"), doubt=survey.doubt(path, in_project=True))
    if not (program := survey.program("mvn")):
        return
    installed = _installation(survey, program)
    mirrors: list[tuple[Element, str]] = []
    repositories: dict[tuple[str, str], tuple[str, bool]] = {}
    for element in _repositories(_super_pom(installed)):
        repositories[_kind_and_id(element)] = (_text(element, "url"), True)

    for path in (installed / "conf/settings.xml", survey.project.home / ".m2/settings.xml"):
        root, doubt = _parse(survey, path), survey.doubt(path)
        # Variables are not filled in for a file that an agent could have written. It could otherwise get one
        # of our secrets written into the policy.
        values = {} if doubt else maven_values(root, survey.environment)
        for element in root.iter():
            element.text = expand(element.text or "", values)
        mirrors = [(each, doubt) for each in root.iterfind("{*}mirrors/{*}mirror")] + mirrors
        active = {(each.text or "").strip() for each in root.iterfind("{*}activeProfiles/{*}activeProfile")}
        for profile in root.iterfind("{*}profiles/{*}profile"):
            used = _text(profile, "id") in active or _text(profile, "activation/{*}activeByDefault") == "true"
            for element in _repositories(profile):
                if used and not doubt:
                    repositories[_kind_and_id(element)] = (_text(element, "url"), False)
                else:
                    survey.add(_text(element, "url"), doubt=doubt or "in a profile that is not always active")

    mirrors = [(mirror, doubt) for mirror, doubt in mirrors if _text(mirror, "blocked") != "true"]
    for mirror, doubt in mirrors:
        survey.add(_text(mirror, "url"), doubt=doubt)
    for (_, name), (url, built_in) in repositories.items():
        if not any(_stands_for(mirror, name, url) for mirror, doubted in mirrors if not doubted):
            survey.add(url, built_in=built_in)
    if not any(not each.doubt for each in survey.registries):
        survey.gaps.append(f"its default repository was not found. {LEARN}")


def _installation(survey: Survey, program: str) -> Path:
    beside = Path(program).resolve().parent.parent
    if (beside / "lib").is_dir() and (beside / "conf").is_dir():
        return beside
    told = re.search(r"Maven home: (.+)", survey.ask(program, "--version", "--batch-mode", "--offline"))
    return Path(told[1].strip()) if told else beside


def _super_pom(installed: Path) -> Element:
    for jar in sorted(installed.glob("lib/maven-model-builder*.jar")):
        try:
            with ZipFile(jar) as archive:
                return fromstring(archive.read(_SUPER_POM))
        except (OSError, BadZipFile, KeyError, ParseError):
            continue
    return Element("project")


def _parse(survey: Survey, path: Path) -> Element:
    try:
        return fromstring((survey.read(path) or "<none/>").strip())
    except (ParseError, ValueError):
        survey.unreadable(path)
        return Element("none")


def _repositories(root: Element) -> Iterator[Element]:
    yield from root.iterfind(".//{*}repositories/{*}repository")
    yield from root.iterfind(".//{*}pluginRepositories/{*}pluginRepository")


def _kind_and_id(repository: Element) -> tuple[str, str]:
    return repository.tag.rpartition("}")[2], _text(repository, "id")


def _text(element: Element, child: str) -> str:
    return (element.findtext(f"{{*}}{child}") or "").strip()


def _stands_for(mirror: Element, name: str, url: str) -> bool:
    patterns = {each.strip() for each in _text(mirror, "mirrorOf").split(",")}
    matching = {name, "*", "external:*"} | ({"external:http:*"} if url.startswith("http:") else set())
    return f"!{name}" not in patterns and bool(patterns & matching)
