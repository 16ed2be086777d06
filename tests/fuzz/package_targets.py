"""Properties of the readers of registries' paths and indexes, each against a whole-document parser."""

import json
from html.parser import HTMLParser
from urllib.parse import unquote

from egressguard.core.policy.ecosystems import ECOSYSTEMS, PYTHON
from egressguard.core.policy.packages import PackageRule, objection
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.packages.filtering import INDEXES
from egressguard.decrypt.packages.indexes import Document
from egressguard.decrypt.packages.json_stream import JsonStream
from tests.fuzz.cutting import cuts

NOW = 1_800_000_000
_OLD, _YOUNG = "2020-01-01T00:00:00.000Z", "2027-01-15T00:00:00Z"
PATHS = [
    b"/simple/Lab_Demo/",
    b"/files/ab/lab_demo-1.0%2Bcpu-py3-none-any.whl.metadata",
    b"/files/lab-demo-1.0-1.tar.gz",
    b"/@lab%2fdemo/-/@lab/demo-1.0.0-rc.1.tgz",
    b"/@lab%2fdemo/1.0.0",
    b"/crates/lab_demo/1.0.0+b/download",
    b"/la/b_/lab_demo",
]
_FILES = [
    {"url": f"/f/a-{number}.0.tar.gz", "upload-time": date} for number, date in enumerate((_OLD, _YOUNG))
]
PYTHON_INDEXES = [
    json.dumps({"meta": {"api-version": "1.1"}, "files": _FILES}).encode(),
    f'<a href="/a-1.zip#0" data-requires-python=">=3" data-upload-time="{_OLD}"><a href=a-2.zip>'.encode(),
]
_TIMES = {"1.0.0": _OLD, "2.0.0": _YOUNG}
NPM_DOCUMENTS = [
    json.dumps(
        {"dist-tags": {"latest": "2.0.0"}, "versions": dict.fromkeys(_TIMES, 1.5), "time": _TIMES}
    ).encode()
]
CARGO_INDEXES = [
    "\n".join(json.dumps({"vers": key, "pubtime": date}) for key, date in _TIMES.items()).encode()
]
WORDS = (
    *(
        b"null",
        b"[]",
        b"{}",
        b"1e999",
        b"\\ud800",
        b"\xc3\xa9",
        b'"time":',
        b'"versions":',
        b'"files":',
        b'"url":',
    ),
    *(
        b'"hashes":',
        b'"yanked":',
        b"<a ",
        b"&#",
        b"+00:00",
        b"9999",
        b"/-/",
        b"%2f",
        b"%25",
        b".tgz",
        b".whl",
        b";",
    ),
)


def package_path(data):
    path = data.decode(errors="replace")
    for ecosystem in ECOSYSTEMS.values():
        rule = PackageRule(ecosystem, ecosystem.usual_index)
        if (package := rule.read(path)) and package.name:
            assert rule.covers(path) and str(package).isascii() and str(package).isprintable()
            assert (
                ecosystem.plain_name(package.name) in ecosystem.plain_name(unquote(unquote(unquote(path))))
                or "%" in path
            )
            # The guard's own request must be for the same package's index, and so for no download.
            index = rule.read(ecosystem.index_path(package.name, rule.path))
            assert index is None or (ecosystem.plain_name(index.name), index.version) == (
                ecosystem.plain_name(package.name),
                "",
            )


def _rewritten(kind, data, media_type=b"application/json", accepted=b"+json"):
    """The index under `min_age`, and what the reader made of it. None if it is unreadable."""
    document = Document(lambda change: None)
    document.add(data)
    index, rules = (
        INDEXES[kind]("a", document, media_type, accepted),
        [PackageRule(ECOSYSTEMS[kind], "", 7 * 86400)],
    )
    try:
        index.read()
    except Unreadable:
        return None
    # Once it has been read, the response has begun, and nothing may fail.
    return b"".join(index.written(lambda release, date: objection(rules, release, date, NOW))), index.dates


def _is_old(date):
    return date is not None and date < NOW - 7 * 86400 + 1


def _whole(data):
    return json.loads(data.decode("latin-1"))


def json_stream(data):
    def members(pieces):
        stream = JsonStream(iter(pieces), lambda size: None, lambda text: None)
        try:
            return json.dumps({key: _whole(stream.value()[1]) for key in stream.each_key()})
        except Unreadable:
            return None

    try:
        value = json.JSONDecoder().raw_decode(data.decode("latin-1").lstrip(" \t\r\n"))[0]
    except (ValueError, RecursionError):
        value = None
    assert {members(pieces) for pieces in cuts(data)} == {
        json.dumps(value) if isinstance(value, dict) else None
    }


def npm_index(data):
    if result := _rewritten("npm", data):
        document, dates = _whole(result[0]), result[1]
        assert all(
            _is_old(dates.get(ECOSYSTEMS["npm"].plain_version(each))) for each in document.get("versions", ())
        )
        assert not document.get("versions") or not any(
            each in list(document["policyRestrictions"]["versions"])
            for each in document.get("dist-tags", {}).values()
        )


def cargo_index(data):
    written, dates = _rewritten("cargo", data)
    for entry in map(json.loads, written.split(b"\n")[:-1]):
        assert entry.get("yanked") is True or _is_old(
            dates.get(ECOSYSTEMS["cargo"].plain_version(entry["vers"]))
        )


class _Links(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.files = []
        self.feed(page.decode())

    def handle_starttag(self, tag, attrs):
        assert tag in ("html", "body", "a", "br")
        if tag == "a":
            self.files.append({"url": dict(attrs)["href"], "yanked": dict(attrs).get("data-yanked")})


def python_index(data):
    for media_type, accepted in ((b"json", b"+json"), (b"json", b"html"), (b"html", b"+json")):
        if result := _rewritten("pypi", data, media_type, accepted):
            is_json = result[0].startswith(b"{")
            for file in _whole(result[0]).get("files", ()) if is_json else _Links(result[0]).files:
                name = unquote(str(file.get("url")).partition("#")[0].partition("?")[0].rpartition("/")[2])
                if release := PYTHON.read_file(name):
                    assert file.get("yanked") or _is_old(result[1].get(release.file))
