"""How paths, names and versions are read at a registry, and how entries with `packages` combine."""

import pytest

from egressguard.core.policy.decision import Known, decide
from egressguard.core.policy.ecosystems import ECOSYSTEMS
from egressguard.core.policy.packages import UNDATED, PackageRule
from egressguard.core.policy.problems import PolicyError
from egressguard.core.policy.verdict import Need
from egressguard.policy_file.dry_run import dry_run, is_held, read_question
from egressguard.policy_file.loading import policy_from

NOW, DAY = 1_800_000_000, 86400


def load(text):
    return policy_from(text.encode(), "p")


def passes(text, question, client="default"):
    return dry_run(load(text).scope(client), read_question(question).request, NOW)[1].passes


def entry(keys, more=""):
    return f"{{host: r.test, packages: {{{keys}}}, {more}}}"


@pytest.mark.parametrize(
    ("kind", "path", "read"),
    [
        ("pypi", "/simple/Lab_.Demo/", "lab-demo"),
        ("pypi", "/p/a/Lab_Demo-1.0%2Bcpu-1-cp313-none-any.whl", "lab-demo==1.0+cpu"),
        ("pypi", "/p/lab-2-demo-1.0-1.tar.gz", "lab-2-demo==1.0-1"),
        ("pypi", "/pypi/Lab/1.0/json", "lab==1.0"),
        ("pypi", "/simple/a/../b/", None),
        ("pypi", "/p/bad-2.0.tar.gz/good-1.0.tar.gz", None),
        ("pypi", "/p/bad-2.0.tar.gz;/good-1.0.tar.gz", None),
        ("pypi", "/p/bad-2.0.tar.gz%3f/good-1.0.tar.gz", None),
        ("pypi", "/p/bad-2.0.tar.bz2/good-1.0.tar.gz", None),
        ("pypi", "/p/bad-2.0b.ZIP/good-1.0.tar.gz", None),
        ("pypi", "/p/Old-1.0.tgz", "old==1.0"),
        ("pypi", "/p/old-1.0.tar.xz", "old==1.0"),
        ("pypi", "/old/-/old-1.0.0.tgz", None),
        ("npm", "/packages/%40lab/demo/1.0.0/demo-1.0.0.tgz", "@lab/demo==1.0.0"),
        ("npm", "/packages/bad/2.0.0/good-1.0.0.tgz", None),
        ("npm", "/@lab%2Fdemo", "@lab/demo"),
        ("npm", "/@lab/demo/-/@lab/demo-1.0.0-rc.1.tgz", "@lab/demo==1.0.0-rc.1"),
        ("npm", "/feed@Local/a-1.0.0/-/a-1.0.0-2.0.0.tgz", "a-1.0.0==2.0.0"),
        ("npm", "/bad/-/good-1.0.0.tgz", None),
        ("npm", "/a/-/2.0.0/a-1.0.0.tgz", None),
        ("npm", "/-/whoami", None),
        ("cargo", "/3/a/abc", "abc"),
        ("cargo", "/2/abc", None),
        ("cargo", "/crates/utf-8/utf-8-0.7.6%2Bb.crate", "utf-8==0.7.6+b"),
        ("cargo", "/crates/3/a/abc/1.0.0-rc.crate", "abc==1.0.0-rc"),
        ("cargo", "/crates/bad/2.0.0-rc/download/good-1.0.0.crate", None),
        ("cargo", "/api/v1/crates/a/owners", None),
    ],
)
def test_what_a_path_asks_for(kind, path, read):
    package = PackageRule(ECOSYSTEMS[kind], ECOSYSTEMS[kind].usual_index).read(path)
    assert (package and str(package)) == read


@pytest.mark.parametrize(
    ("kind", "denied", "same", "other"),
    [
        ("pypi", "Left_Pad", "left.pad==1", "leftpad==1"),
        ("pypi", "a==1.0", "A==1.0.0+cpu", "a==1.0.post1"),
        ("pypi", "a==1.0-RC1", "a==1rc1", "a==1.0"),
        ("npm", "JSONStream", "JSONStream", "jsonstream"),
        ("npm", "@acme/*@1.0.0", "@acme/a==1.0.0+b", "@acme/a==1.0.0-b"),
        ("npm", "a==1.0.0-rc1", "a==01.00.0rc1", "a==10.0.0-rc1"),
        ("cargo", "Serde-JSON==1.0.0", "serde_json==1.0.0", "serde_json"),
    ],
)
def test_names_and_versions_compare_as_in_their_ecosystem(kind, denied, same, other):
    tests = f"tests: {{deny: ['r.test package {same}'], allow: ['r.test package {other}']}}"
    policy = load(f"allow: [{entry(f'kind: {kind}, deny: [{denied!r}]')}]\n{tests}")
    assert (policy.tests_run, policy.failed_tests) == (2, ())


@pytest.mark.parametrize(
    ("keys", "released", "passing"),
    [
        ("min_age: 7d", NOW - 7 * DAY, True),
        ("min_age: 7d", NOW - 7 * DAY + 1, False),
        ("min_age: 7d", UNDATED, False),
        ("as_of: 1970-01-02", 2 * DAY - 1, True),
        ("as_of: 1970-01-02", 2 * DAY, False),
    ],
)
def test_a_date_is_a_need_and_then_decides(keys, released, passing):
    scope = load(f"allow: [{entry(f'kind: npm, {keys}')}]").top
    request = dry_run(scope, read_question("r.test package a==1.0.0").request, NOW)[0]
    request.release_date = None
    assert decide(scope, request, NOW, Known()).need is Need.DATE
    request.release_date = released
    assert decide(scope, request, NOW, Known()).passes == passing


def test_a_wider_entry_opens_no_other_spelling_of_a_download():
    text = f"allow: [{entry('kind: npm, path: /npm, deny: [bad]')}, {{host: r.test, methods: [GET, POST]}}]"
    assert passes(text, "r.test/maven/a.jar") and passes(text, "POST r.test/npm/-/npm/v1/security/audits")
    for ending in ("tgz", "TGZ", "tgz/", "tgz.", "tgz;a", "%74gz", "tgz/x"):
        assert not passes(text, f"r.test/npm/bad/-/bad-1.0.0.{ending}"), ending


def test_the_nearest_registry_of_a_host_judges_and_in_doubt_all_do():
    strict, lax = entry("kind: pypi, path: /all/simple, deny: [a]"), entry("kind: pypi, path: /own/simple")
    text = f"allow: [{strict}, {lax}]"
    assert [passes(text, f"r.test/{each}/f/a-1.zip") for each in ("own", "all", "ALL", "x")] == [1, 0, 0, 0]


def test_no_spelling_of_a_path_moves_it_to_a_laxer_registry_that_lies_above():
    strict, lax = entry("kind: npm, path: /npm/remote/all, deny: [a]"), entry("kind: npm, path: /npm")
    text = f"allow: [{strict}, {lax}]"
    assert passes(text, "r.test/npm/a/-/a-1.0.0.tgz")
    for folder in ("remote", "%72emote", "REMOTE", "remote;x", "/remote", "remote."):
        assert not passes(text, f"r.test/npm/{folder}/all/a/-/a-1.0.0.tgz"), folder


def test_what_one_registry_finds_doubtful_passes_under_no_other():
    text = f"allow: [{entry('kind: npm, deny: [a]')}, {entry('kind: pypi')}]"
    assert not passes(text, "r.test/packages/a/1.0.0/A-1.0.0.tgz")


@pytest.mark.parametrize(
    "more", ["  - %s", "clients: {default: {allow: [%s]}}"], ids=["beside it", "for a client"]
)
def test_a_stricter_entry_for_an_index_holds_at_its_files_too(more):
    stricter = entry("kind: pypi, deny: [b]")
    text = f"allow:\n  - {entry('kind: pypi, files: [f.test]', 'ask: true')}\n{more % stricter}"
    assert [passes(text, f"f.test/{name}-1.zip") for name in "ab"] == [True, False]
    assert not is_held(load(text).scope("default"), read_question("f.test/b-1.zip").request, NOW)


def test_an_override_of_one_registry_lifts_nothing_of_another_at_their_shared_files():
    other = "{host: other.test, packages: {kind: pypi, files: [f.test]}, override: true}"
    assert not passes(
        f"allow: [{entry('kind: pypi, files: [f.test], deny: [a]')}, {other}]", "f.test/a-1.zip"
    )


def test_a_client_can_narrow_a_registry_and_widens_it_only_with_override():
    text = f"allow: [{entry('kind: npm, min_age: 7d, deny: [a]')}]\nclients: {{default: {{allow: [%s]}}}}"
    assert not passes(text % entry("kind: npm, min_age: 8d, deny: [a, b]"), "r.test package b")
    assert passes(text % entry("kind: npm", "override: true"), "r.test package a")
    for looser in ("min_age: 6d, deny: [a]", "min_age: 7d", "min_age: 7d, deny: [a], except: [b]"):
        with pytest.raises(PolicyError, match="would loosen"):
            load(text % entry(f"kind: npm, {looser}"))


def test_a_person_may_be_asked_about_publishing_but_not_about_a_denied_package():
    scope = load(f"allow: [{entry('kind: npm, deny: [bad]', 'ask: true')}]").top
    held = [is_held(scope, read_question(each).request, NOW) for each in ("PUT r.test/mine", "r.test/bad")]
    assert held == [True, False]


CREDENTIAL = "credential: {from_env: TOKEN}"


@pytest.mark.parametrize(
    ("keys", "inside", "outside"),
    [
        ("kind: pypi, path: /repo/py/simple", "repo/py/packages/a-1.zip", "repo/private/a-1.zip"),
        ("kind: pypi, path: /me/py/+simple", "me/py/+f/a-1.zip.metadata", "me/py2/a-1.zip.metadata"),
        ("kind: npm, path: /repo/js", "repo/js/@a%2fb/-/b-1.0.0.tgz", "repo/private/a/-/a-1.0.0.tgz"),
        ("kind: cargo, path: /repo/rs/index", "repo/rs/v1/a/1.0.0/download", "repo/a/1.0.0/download"),
    ],
)
def test_a_credential_keeps_downloads_in_the_registrys_folder(keys, inside, outside):
    def passing(text):
        return [passes(f"allow: [{text}]", f"r.test/{path}") for path in (inside, outside)]

    assert passing(entry(keys)) == [True, True]
    assert passing(entry(keys, CREDENTIAL)) == [True, False]
    assert passing(entry(f"{keys}, downloads: [/{outside}]", CREDENTIAL)) == [False, True]


def test_downloads_holds_on_each_host_and_leaves_the_index_alone():
    text = f"allow: [{entry('kind: pypi, files: [f.test], downloads: [/pub/**]')}]"
    for host in ("r.test", "f.test"):
        assert [passes(text, f"{host}/{each}/a-1.zip") for each in ("pub", "x", "pub/%2e%2e/x")] == [1, 0, 0]
    assert passes(text, "r.test/simple/a/") and passes(text, "r.test package a==1")


def test_no_second_entry_for_a_registry_widens_its_downloads():
    own = entry("kind: npm, path: /js", CREDENTIAL)
    wider = entry("kind: npm, path: /js, downloads: [/**]", CREDENTIAL)
    text = f"allow: [{own}]\nclients: {{default: {{allow: [{wider}]}}}}"
    assert not passes(text, "r.test/private/a/-/a-1.0.0.tgz")


def test_an_entry_under_a_wildcard_keeps_within_its_downloads():
    wide = "{host: '*.test', packages: {kind: pypi, downloads: [/pub/**]}}"
    assert passes(f"allow: [{wide}, {entry('kind: pypi, downloads: [/pub/a/**]')}]", "r.test/pub/a/a-1.zip")
    for keys in ("kind: pypi", "kind: pypi, downloads: [/**]"):
        with pytest.raises(PolicyError, match="would loosen"):
            load(f"allow: [{wide}, {entry(keys)}]")


def test_a_download_gets_the_credential_of_the_registry_that_keeps_files_there():
    keys = "kind: pypi, path: /%s/simple, downloads: [/files/%s/**]"
    entries = [entry(keys % (each, each), f"credential: {{from_env: {each}}}") for each in "AB"]
    scope = load(f"allow: [{', '.join(entries)}]").top
    verdict = dry_run(scope, read_question("r.test/files/B/a-1.zip").request, NOW)[1]
    assert verdict.passes and verdict.rule.credentials[0].from_env == "B"


def test_each_key_changes_the_policys_hash():
    keys = ("", "path: /a", "min_age: 1d", "as_of: 2020-01-01", "except: [a]", "deny: [a]", "files: [f.test]")
    keys += ("downloads: [/a/**]",)
    assert len({load(f"allow: [{entry(f'kind: npm, {each}')}]").sha256 for each in keys}) == len(keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entry("min_age: 7d"), "has no `kind`"),
        (entry("kind: pypi, min_age: 7"), "not a duration"),
        (entry("kind: pypi, deny: ['a>=2']"), "not the name of a package"),
        (entry("kind: npm, deny: ['a@^2']"), "does not name one version"),
        (entry("kind: npm, except: [a==1.0.0]"), "Only `deny` takes"),
        (entry("kind: npm", "methods: [GET]"), "cannot share an entry"),
        (entry("kind: npm, files: [f.test]") + ", f.test", "would loosen"),
        (entry("kind: npm, files: ['tcp://f.test:22']"), "`files`"),
        (entry("kind: npm, files: [{host: r.test, credential: {from_env: A}}]"), "the entry's own host"),
        (entry("kind: npm, downloads: []"), "`downloads`"),
        ("{host: '*.test', packages: {kind: npm, files: [f.test]}}", "no one index"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(PolicyError, match=message):
        load(f"allow: [{text}]")
