"""A first policy from the registries that the user's tools name. It lets them be read, and not written to."""

from collections.abc import Iterable, Iterator

from egressguard.core.policy.addresses import AddressClass, classify, needs_exact_entry
from egressguard.core.policy.ecosystems import ECOSYSTEMS
from egressguard.core.policy.hosts import Host, authority
from egressguard.core.policy.rules import WEB_PORTS
from egressguard.tools.authoring.editing.spelling import Fields
from egressguard.tools.authoring.init.draft import Draft, Entry
from egressguard.tools.authoring.registries.survey import Registry, Survey

_INTERNAL_ENDINGS = (".internal", ".local", ".lan", ".corp", ".intranet", ".home.arpa")
_READING: Fields = {"methods": ["GET", "HEAD"]}
_FETCHING: Fields = {"git": {}}
_UNLOCKING = "{host: NAME, addresses: [10.1.2.0/24]}"


def starter(surveys: Iterable[Survey], min_age: str | None = None) -> Draft:
    draft = Draft("An egressguard policy, written by `egressguard init` from your package tools' settings.")
    by_host: dict[Host, list[Registry]] = {}
    downloads: list[Registry] = []
    for survey in surveys:
        for message in survey.gaps:
            draft.remark("note", survey.tool, message)
        for found in survey.registries:
            (downloads if found.index else by_host.setdefault(found.host, [])).append(found)
    for uses in by_host.values():
        draft.top.allow += _entries(uses, downloads, min_age)
    undated = {each.tool: None for uses in by_host.values() for each in uses if each.kind not in ECOSYSTEMS}
    if min_age and undated:
        message = (
            "`min_age` is only for entries with `packages`. The other registries serve releases of any age."
        )
        draft.remark("warning", ", ".join(undated), message)

    mirrors = {
        found.tool: None
        for uses in by_host.values()
        for found in uses
        if not (found.doubt or found.built_in) and isinstance(found.host, str)
    }
    if mirrors:
        draft.remark(
            "note",
            ", ".join(mirrors),
            f"a mirror on a private address is refused until its entry names the network: {_UNLOCKING}. "
            "A registry may also send downloads to a second host, which `egressguard learn` will show.",
        )
    return draft


def _entries(uses: list[Registry], downloads: list[Registry], min_age: str | None) -> Iterator[Entry]:
    """The entries for one host. Those that restrict it must all have the same ports."""
    over_http = [each for each in uses if not each.raw_tcp]
    trusted = [each for each in over_http if not each.doubt]
    by_index: dict[tuple[str, str | None], list[Registry]] = {}
    for each in over_http:
        by_index.setdefault((each.kind, each.path if each.kind in ECOSYSTEMS else None), []).append(each)
    for (kind, path), same in by_index.items():
        found = [each for each in same if not each.doubt] or same
        target, first = _target([*trusted, *found]), found[0]
        # A git index of cargo's has downloads too.
        files = [
            each
            for each in downloads
            if each.index == first.host and each.tool in {use.tool for use in found}
        ]
        files = [each for each in files if first.doubt or not each.doubt]
        if kind in ECOSYSTEMS and (path is not None or min_age):
            entry = _entry(target | {"packages": _packages(kind, path, min_age, files)}, found, files)
            if path is None:
                entry.held = True
                entry.comment += "; fill in the index's path, which is left out because it may hold a token"
            yield entry
        else:
            yield _entry(target | (_FETCHING if kind == "git" else _READING), found)
            for each in files:
                yield _entry((target if each.host == first.host else _target([each])) | _READING, [each])
    for each in uses:
        if each.raw_tcp:
            fields: Fields = {"host": authority(each.host, each.port), "protocol": "tcp"}
            yield _entry(fields | ({"override": True} if over_http else {}), [each])


def _packages(kind: str, path: str | None, min_age: str | None, files: list[Registry]) -> Fields:
    fields: Fields = {"kind": kind}
    if path != ECOSYSTEMS[kind].usual_index:
        fields["path"] = "PATH" if path is None else path or "/"
    if min_age:
        fields["min_age"] = min_age
    if hosts := [_target([each])["host"] for each in files if each.host != each.index]:
        fields["files"] = list(dict.fromkeys(hosts))
    return fields


def _target(uses: list[Registry]) -> Fields:
    host, ports = uses[0].host, {each.port for each in uses}
    if ports <= WEB_PORTS:
        return {"host": str(host)}
    if len(ports) == 1:
        return {"host": authority(host, uses[0].port)}
    return {"host": str(host), "ports": sorted(ports)}


def _entry(fields: Fields, found: list[Registry], files: Iterable[Registry] = ()) -> Entry:
    host = found[0].host
    comment = ", ".join(dict.fromkeys(f"{each.tool} {each.role}".strip() for each in found))
    if held := bool(found[0].doubt):
        comment += f": {found[0].doubt}"

    if host == "localhost":
        fields["addresses"] = ["127.0.0.1", "::1"]
    # A registry chooses the host of its downloads, so that gets the same care.
    if kind := next(filter(None, (_own_address(each.host) for each in (found[0], *files))), None):
        comment, held = f"{comment}; this would open a {kind} address of the guard's machine", True
    elif isinstance(host, str) and ("." not in host or host.endswith(_INTERNAL_ENDINGS)):
        comment += "; looks internal, so it will need `addresses` (see below)"
    return Entry(fields, comment, held)


def _own_address(host: Host) -> AddressClass | None:
    if isinstance(host, str):
        return AddressClass.LOOPBACK if host == "localhost" else None
    return classify(host) if needs_exact_entry(host) else None
