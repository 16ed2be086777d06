"""Finding the registries of go and apt, which each list them with one command."""

import json
import re
from pathlib import Path

from egressguard.tools.authoring.registries.survey import LEARN, Survey


def go(survey: Survey) -> None:
    if not (program := survey.program("go")):
        return
    settings = json.loads(survey.ask(program, "env", "-json", "GOPROXY", "GOSUMDB", "GONOPROXY", "GOENV"))
    proxies = [each.strip() for each in re.split(r"[,|]", settings["GOPROXY"])]
    for proxy in proxies:
        if proxy in ("off", "direct"):
            break
        survey.add(_with_scheme(proxy))
    # NAME[+KEY] [URL]
    checksums = settings["GOSUMDB"].split()
    if checksums and checksums != ["off"] and proxies[0] != "off":
        survey.add(
            _with_scheme(checksums[1] if checksums[1:] else checksums[0].partition("+")[0]), "checksums"
        )
    if "direct" in proxies or settings["GONOPROXY"]:
        survey.gaps.append(f"it fetches some modules from their own hosts, which it cannot report. {LEARN}")
    if settings["GOENV"]:
        survey.doubt_all_if_linked(Path(settings["GOENV"]).absolute())


def _with_scheme(text: str) -> str:
    return text if not text or "://" in text or text.startswith("/") else f"https://{text}"


def apt(survey: Survey) -> None:
    if not (program := survey.program("apt-get")):
        return
    # Without --no-release-info the answer is empty until the first `apt-get update`.
    urls = survey.ask(program, "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    for url in dict.fromkeys(urls):
        if url.startswith("mirror"):
            survey.gaps.append(f"it picks from a list of mirrors, which it cannot report. {LEARN}")
        survey.add(re.sub(r"^mirror:", "http:", url))
