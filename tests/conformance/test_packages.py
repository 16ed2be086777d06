"""`packages`, as a client sees it."""

import gzip
import json

import pytest

from tests.lab import http2, releases, wire
from tests.lab.asking import person, question_about
from tests.lab.releases import JSON_INDEX, PASSES_AT, Mirror

POLICY = releases.policy()
DOWNLOADS = {
    "pypi": "https://files.test/files/lab_demo-{}-py3-none-any.whl",
    "npm": "https://mirror.test/npm/@lab/demo/-/demo-{}.tgz",
    "cargo": "https://files.test/crates/lab_demo/{}/download",
}
PYTHON_INDEX = "https://mirror.test/py/simple/lab-demo/"
NPM_INDEX = "https://mirror.test/npm/@lab%2fdemo"


@pytest.fixture
def mirror(lab):
    return Mirror(lab)


def add_npm_package(mirror, name, **times):
    """A package whose dates no guard has kept from an earlier test."""
    times = times or releases.RELEASED
    mirror.served[f"/npm/{name}"] = json.dumps({"versions": dict.fromkeys(times, 0), "time": times}).encode()
    mirror.served |= {f"/npm/{name}/-/{name}-{version}.tgz": b"code" for version in releases.RELEASED}
    return f"https://mirror.test/npm/{name}/-/{name}-{{}}.tgz"


@pytest.mark.parametrize("kind", DOWNLOADS)
def test_a_young_download_is_refused_before_the_origin_hears_of_it(guard, mirror, kind):
    young, old = (guard.fetch(DOWNLOADS[kind].format(version)) for version in ("1.2.0", "1.1.0"))
    assert (young.status, young.headers["x-deny-reason"], old.status) == (403, "operation_not_allowed", 200)
    assert f"will pass at {PASSES_AT}" in young.body.decode()
    assert (len(mirror.asked_for("1.2.0")), len(mirror.asked_for("1.1.0"))) == (0, 1)
    record = guard.record_of(young)
    assert (record["package"][-4:], record["package_version"], record["download"]) == ("demo", "1.2.0", True)


def test_the_guards_own_request_is_judged_recorded_and_made_once(guard, mirror):
    download = add_npm_package(mirror, "once")
    young = guard.fetch(download.format("1.2.0"))
    assert guard.fetch(download.format("1.0.0")).status == 200
    (own,) = guard.records(path="/npm/once")
    assert (own["decision"], own["needed_by"]) == ("allow", young.id)

    guard.set_policy(POLICY + "deny: [{host: mirror.test, paths: [/npm/forbidden]}]")
    refused = guard.fetch(add_npm_package(mirror, "forbidden").format("1.0.0"))
    assert refused.status == 403 and "the index gave no date" in refused.phrase
    assert guard.records(path="/npm/forbidden", decision="deny") and not mirror.asked_for("forbidden")


def test_an_index_is_fetched_whole_and_in_the_form_that_has_the_dates(guard, mirror):
    asking = {"Accept": "application/vnd.npm.install-v1+json", "If-None-Match": '"same"', "Range": "bytes=0-"}
    reply = guard.fetch(NPM_INDEX, headers=asking)
    document = json.loads(reply.body)
    assert list(document["versions"]) == list(document["time"]) == ["1.0.0", "1.1.0"]
    assert document["dist-tags"] == {"latest": "1.1.0", "legacy": "1.0.0"} and "etag" not in reply.headers

    files = json.loads(guard.fetch(PYTHON_INDEX, headers={"Accept": JSON_INDEX}).body)["files"]
    assert ["yanked" in each for each in files] == [False, False, True]
    page = guard.fetch(PYTHON_INDEX, headers={"Accept": "text/html"})
    assert ["data-yanked" in line for line in page.body.decode().splitlines() if "<a " in line] == [0, 0, 1]
    lines = guard.fetch("https://mirror.test/cargo/la/b_/lab_demo").body.splitlines()
    assert [json.loads(line)["yanked"] for line in lines] == [False, False, True]


def test_a_compressed_index_is_read_and_one_that_is_cut_short_is_refused(guard, mirror, lab):
    packed = gzip.compress(mirror.served["/npm/@lab%2fdemo"])
    for body, status in ((packed, 200), (packed[:-4], 502), (gzip.compress(b"<html>"), 502)):
        lab.origin.routes["/npm/"] = lambda handler, body=body: handler.reply(
            body, 200, {"Content-Encoding": "gzip"}
        )
        reply = guard.fetch(NPM_INDEX)
        assert reply.status == status and b"demo-1.2.0.tgz" not in reply.body


def test_a_release_with_no_date_is_refused(guard, mirror):
    download = add_npm_package(mirror, "undated", **{"1.0.0": None})
    for url in (download.format("1.0.0"), download.format("1.1.0"), "https://mirror.test/npm/undated"):
        reply = guard.fetch(url)
        assert reply.status == 403 and "no release date" in reply.phrase
    assert not mirror.asked_for(".tgz")


def test_where_two_registries_could_own_a_file_the_later_date_counts(guard, mirror):
    for folder, version in (("first", "1.0.0"), ("second", "1.2.0")):
        times = {"1.0.0": releases.RELEASED[version]}
        mirror.served[f"/npm/{folder}/twin"] = json.dumps({"time": times}).encode()
    mirror.served["/twin/-/twin-1.0.0.tgz"] = b"code"
    entry = "{host: mirror.test, packages: {kind: npm, path: /npm/%s, min_age: 7d, files: [files.test]}}"
    guard.set_policy(f"allow: [{entry % 'first'}, {entry % 'second'}]")
    assert PASSES_AT in guard.fetch("https://files.test/twin/-/twin-1.0.0.tgz").phrase
    guard.set_policy(f"allow: [{entry % 'first'}]")
    assert guard.fetch("https://files.test/twin/-/twin-1.0.0.tgz").status == 200


def test_a_stricter_entry_for_an_index_dates_the_downloads_at_its_files(guard, mirror):
    entry = "{host: mirror.test, packages: {kind: cargo, path: /cargo, %s}}"
    guard.set_policy(f"allow: [{entry % 'files: [files.test]'}, {entry % 'min_age: 7d'}]")
    young, old = (guard.fetch(DOWNLOADS["cargo"].format(version)) for version in ("1.2.0", "1.1.0"))
    assert (young.status, old.status) == (403, 200) and not mirror.asked_for("1.2.0")


def test_an_index_that_is_down_is_an_error_and_not_a_pass(guard, mirror, lab):
    download = add_npm_package(mirror, "down")
    lab.origin.routes["/npm/down"] = lambda handler: handler.reply(status=503)
    reply = guard.fetch(download.format("1.0.0"))
    assert reply.status == 502 and "it answered 503" in reply.phrase and not mirror.asked_for(".tgz")


def test_as_of_except_and_deny(guard, mirror):
    def statuses(kind):
        return [guard.fetch(DOWNLOADS[kind].format(version)).status for version in releases.RELEASED]

    guard.set_policy(releases.policy("as_of: 2020-01-01"))
    assert statuses("cargo") == [200, 403, 403]
    guard.set_policy(releases.policy('as_of: 2020-01-01, except: ["LAB_*"], deny: ["Lab-Demo==1.1.0"]'))
    assert statuses("pypi") == statuses("cargo") == [200, 403, 200]
    assert statuses("npm") == [200, 403, 403]


def test_the_guards_credential_fetches_no_file_from_another_repository(guard, mirror, tmp_path):
    (tmp_path / "token").write_text("the-mirrors-token")
    credential = f"credential: {{from_file: {tmp_path / 'token'}}}"
    mirror.served["/private/backup-1.0.tar.gz"] = b"not a package"
    guard.set_policy(
        f"allow: [{{host: mirror.test, packages: {{kind: pypi, path: /py/simple}}, {credential}}}]"
    )
    reply = guard.fetch("https://mirror.test/private/backup-1.0.tar.gz")
    assert reply.status == 403 and "`downloads`" in reply.phrase and not mirror.asked_for("/private/")

    guard.set_policy(releases.policy("min_age: 7d, downloads: [/files/**]", credential))
    statuses = [
        guard.fetch(f"https://mirror.test/files/lab_demo-{version}-py3-none-any.whl").status
        for version in releases.RELEASED
    ]
    assert statuses == [200, 200, 403]


def test_a_mirror_gets_the_guards_credential_or_the_clients_own(guard, lab, tmp_path):
    mirror = Mirror(lab, login="Bearer the-mirrors-token")
    download = add_npm_package(mirror, "private").format("1.0.0")
    assert "it answered 401" in guard.fetch(download).phrase
    assert guard.fetch(download, headers={"Authorization": "Bearer the-mirrors-token"}).status == 200

    lab.origin.requests.clear()
    unlisted = DOWNLOADS["cargo"].format("0.0.1")
    guard.fetch(unlisted, headers={"Authorization": "Bearer for-the-files"})
    assert [each.headers["Authorization"] for each in lab.origin.requests] == [None]

    (tmp_path / "token").write_text("the-mirrors-token")
    guard.set_policy(releases.policy(more=f"credential: {{from_file: {tmp_path / 'token'}}}"))
    assert "no release date" in guard.fetch(unlisted).phrase
    assert guard.fetch(DOWNLOADS["cargo"].format("1.0.0")).status == 200
    assert mirror.asked_for("/crates/")[0].headers["Authorization"] is None
    assert list(json.loads(guard.fetch(NPM_INDEX).body)["versions"]) == ["1.0.0", "1.1.0"]


def test_nothing_but_reading_reaches_the_registry(guard, mirror, lab):
    requests = [
        ("PUT", NPM_INDEX),
        ("DELETE", DOWNLOADS["npm"].format("1.0.0")),
        ("POST", "https://mirror.test/legacy/"),
        ("PUT", "https://mirror.test/api/v1/crates/new"),
        ("GET", "https://mirror.test/npm/-/whoami"),
        ("GET", f"{NPM_INDEX}?write=true"),
        ("GET", "https://files.test/py/simple/lab-demo/"),
    ]
    for method, url in requests:
        assert guard.fetch(url, method).headers["x-deny-reason"] == "operation_not_allowed", url
    assert lab.origin.requests == []


def test_report_mode_hides_nothing_and_records_what_it_would_refuse(guard, mirror):
    guard.set_policy(f"mode: report{POLICY}")
    assert "1.2.0" in json.loads(guard.fetch(NPM_INDEX).body)["versions"]
    assert guard.fetch(add_npm_package(mirror, "reported").format("1.2.0")).status == 200
    assert guard.records(package="reported", download=True)[0]["decision"] == "would_deny"


def test_over_http2(guard, mirror, lab):
    """The guard's own request is in HTTP/1, which the mirror answers."""
    served = releases.contents()

    def serve(peer, number):
        asked = peer.streams[number].headers
        status, kind, body = releases.answer(asked[":path"], asked.get("accept", ""), served)
        peer.h2.send_headers(number, [(":status", str(status)), ("content-type", kind)])
        peer.h2.send_data(number, body, end_stream=True)

    origin = http2.Origin(lab, "mirror.test", 9443)
    origin.routes = dict.fromkeys(served, serve)
    guard.set_policy("allow: [{host: 'mirror.test:9443', packages: {kind: npm, path: /npm, min_age: 7d}}]")
    peer = http2.connect(guard, "mirror.test:9443")
    young = peer.fetch("mirror.test:9443", "/npm/@lab/demo/-/demo-1.2.0.tgz")
    assert young.outcome == (403, "operation_not_allowed") and PASSES_AT in young.body.decode()
    assert list(json.loads(peer.fetch("mirror.test:9443", "/npm/@lab%2fdemo").body)["versions"]) == [
        "1.0.0",
        "1.1.0",
    ]
    assert peer.fetch("mirror.test:9443", "/npm/@lab/demo/-/demo-1.1.0.tgz").outcome == (200, None)


def test_a_person_can_release_one_young_download_or_one_upload(start_guard, mirror):
    guard = start_guard(releases.policy(more="ask: true"), ask=True)
    for method, path, status in (("GET", "/npm/@lab/demo/-/demo-1.2.0.tgz", 200), ("PUT", "/npm/mine", 404)):
        sock = guard.tls("mirror.test:443")
        sock.sendall(wire.head(method, path, "mirror.test"))
        question = question_about(guard, "mirror.test")
        assert not mirror.asked_for(path) and person(guard, "approve", question["id"]).exit_code == 0
        assert wire.read_reply(sock).status == status


def test_a_secret_in_a_name_stays_out_of_the_log_in_any_spelling(guard, mirror, tmp_path):
    (tmp_path / "secret").write_text("Very_Secret_Value_42")
    guard.set_policy(POLICY + f"secrets: [{{from_file: {tmp_path / 'secret'}, except: [mirror.test]}}]")
    assert guard.fetch("https://mirror.test/py/simple/Very_Secret_Value_42/").status == 404
    assert "value-42" not in guard.log_file.read_text().lower().replace("_", "-")
