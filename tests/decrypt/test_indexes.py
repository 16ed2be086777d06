"""Rewriting indexes: the cases that the lab's registries do not have."""

import json
import tracemalloc

import pytest

from egressguard.core.policy.ecosystems import ECOSYSTEMS
from egressguard.core.policy.packages import PackageRule, objection
from egressguard.decrypt.operations.reader import Unreadable
from egressguard.decrypt.packages.filtering import INDEXES
from egressguard.decrypt.packages.indexes import Document
from egressguard.decrypt.packages.json_stream import LONGEST_VALUE

NOW, OLD, YOUNG = 1_800_000_000, "2020-01-01T00:00:00Z", "2027-01-15T00:00:00Z"


def rewritten(kind, data, media_type=b"application/json", rule=None, charge=lambda change: None):
    document, rules = Document(charge), [rule or PackageRule(ECOSYSTEMS[kind], "", 7 * 86400)]
    for start in range(0, len(data), 16384):
        document.add(data[start : start + 16384])
    index = INDEXES[kind]("a", document, media_type, b"application/vnd.pypi.simple.v1+json")
    index.read()
    return index.written(lambda release, date: objection(rules, release, date, NOW))


def npm_document(times, latest, manifest=None):
    document = {"dist-tags": {"latest": latest}, "versions": dict.fromkeys(times, manifest), "time": times}
    return json.dumps(document, ensure_ascii=False).encode()


def test_latest_falls_back_to_the_highest_stable_release_below_it():
    times = dict.fromkeys(("1.9.0", "1.10.0", "1.2.5", "1.11.0-rc.1", "2.0.0"), OLD) | {"1.11.0": YOUNG}
    document = json.loads(b"".join(rewritten("npm", npm_document(times, "1.11.0", {"by": "Zoë"}))))
    assert document["dist-tags"] == {"latest": "1.10.0"} and document["versions"]["1.9.0"] == {"by": "Zoë"}


def test_a_young_file_of_an_old_release_is_taken_out_and_not_yanked():
    dates = {"a-1.0.tar.gz": OLD, "a-1.0.0-py3-none-any.whl": YOUNG, "a-2.0.tar.gz": "1970-01-01T00:00:00Z"}
    files = [{"url": f"../f/{name}", "upload-time": date} for name, date in dates.items()]
    old, undated = json.loads(b"".join(rewritten("pypi", json.dumps({"files": files}).encode())))["files"]
    assert old == files[0] and "no release date" in undated["yanked"]


def test_a_denied_version_is_yanked_in_an_index_that_has_only_html():
    page = b'<a href="a-1.0.zip#sha256=ab" data-requires-python=">=3">x</a>'
    page += b"<a href='a-2.0.zip' data-yanked>x</a>"
    rule = PackageRule(ECOSYSTEMS["pypi"], deny=(("a", "1"),))
    denied, yanked = b"".join(rewritten("pypi", page, b"text/html", rule)).decode().splitlines()[2:4]
    assert 'href="a-1.0.zip#sha256=ab" data-requires-python="&gt;=3" data-yanked="package' in denied
    assert 'data-yanked="true"' in yanked


def test_a_large_document_is_never_whole_in_memory():
    data = npm_document({f"1.{each}.0": OLD for each in range(1000)}, "1.0.0", {"readme": "text " * 2000})
    tracemalloc.start()
    try:
        size = sum(map(len, rewritten("npm", data)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 10_000_000 and peak < 2_000_000


def test_one_value_has_a_bound():
    with pytest.raises(Unreadable, match="over 2,097,152 bytes"):
        rewritten("npm", npm_document({"1.0.0": OLD}, "1.0.0", "x" * 2 * LONGEST_VALUE))


def test_a_page_keeps_its_meaning_however_its_html_is_written():
    page = b'<head><BASE href="../../f/"></head><abbr href="a-3.zip">'
    page += b'<A HREF="a-1.0.zip" data-requires-python="" data-yanked="">x</A>'
    rule = PackageRule(ECOSYSTEMS["pypi"], deny=(("a", "2"),))
    lines = b"".join(rewritten("pypi", page, b"text/html", rule)).decode().splitlines()
    assert lines[2:-1] == [
        '<base href="../../f/">',
        '<a href="a-1.0.zip" data-yanked="true">a-1.0.zip</a><br>',
    ]


def test_a_file_whose_url_cannot_be_judged_is_taken_out():
    files = [{"filename": "a-2.0.zip", "url": url, "upload-time": YOUNG} for url in ("/f/17", "a-2.0.tlz")]
    assert json.loads(b"".join(rewritten("pypi", json.dumps({"files": files}).encode()))) == {"files": []}


def test_an_endless_version_is_no_version():
    """A pattern that went back over its digits would hold the guard for hours."""
    version = "1.1." + "1" * 1_000_000 + "!"
    assert json.loads(b"".join(rewritten("cargo", json.dumps({"vers": version}).encode())))["yanked"]
    assert ECOSYSTEMS["npm"].plain_version(version[:-1]) is None


@pytest.mark.parametrize(
    ("kind", "form"),
    [("npm", '{"versions": {"1.0.0": %s}}'), ("pypi", '{"files": [%s]}'), ("cargo", "%s")],
)
def test_a_value_is_charged_for_the_memory_that_it_takes_once_parsed(kind, form):
    value, charges = json.dumps({"vers": "1.0.0", "url": "a-1.zip", "more": [{}] * 50_000}), []
    tracemalloc.start()
    try:
        list(rewritten(kind, (form % value).encode(), charge=charges.append))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 3_000_000 < peak < 2 * sum(charges)
