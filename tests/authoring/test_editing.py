import codecs
import json

import pytest

from egressguard.core.policy.patterns import read_pattern
from egressguard.tools.authoring.editing.addition import Denied, Impossible, NewEntry, plan

SOON, SOON_TEXT = 4_000_000_000, "2096-10-02T07:06:40Z"
OLD = "2020-01-01T00:00:00Z"


def planned(text, target="new.test", **options):
    data = text if isinstance(text, bytes) else text.encode()
    return plan(data, "p", NewEntry(*read_pattern(target), **options))


def edited(text, *arguments, **options):
    return planned(text, *arguments, **options).data.decode()


LAYOUTS = [
    (
        "# top\nallow:\n  - a.test  # why\n\n# end\n",
        "# top\nallow:\n  - a.test  # why\n  - new.test\n\n# end\n",
    ),
    ("Allow:\n-   'a.test'\ndeny: [b.test]", "Allow:\n-   'a.test'\n-   new.test\ndeny: [b.test]"),
    ("allow:\n    - a.test", "allow:\n    - a.test\n    - new.test"),
    (
        "allow:\n  - host: a.test\n    ports:\n      - 1\nmode: enforce\n",
        "allow:\n  - host: a.test\n    ports:\n      - 1\n  - new.test\nmode: enforce\n",
    ),
    (
        "allow:\n  - host: a.test\n    note: |\n      caf\xe9 \U0001f600\nmode: enforce\n",
        "allow:\n  - host: a.test\n    note: |\n      caf\xe9 \U0001f600\n  - new.test\nmode: enforce\n",
    ),
    ("allow: []  # none\nmode: enforce\n", "allow:  # none\n  - new.test\nmode: enforce\n"),
    ("allow: [a.test]  # why\n", "allow: [a.test, new.test]  # why\n"),
    ("allow: [{host: a.test, note: \U0001f600}]\n", "allow: [{host: a.test, note: \U0001f600}, new.test]\n"),
    ("allow: [\n  a.test,  # a, b\n]\n", "allow: [\n  a.test,  # a, b\n  new.test,\n]\n"),
    ("allow: [\n  a.test  # a, b\n]\n", "allow: [\n  a.test,  # a, b\n  new.test\n]\n"),
    ("allow: a.test  # one\n", "allow: [a.test, new.test]  # one\n"),
    ("---\npresets: [openai]\n# end\n...\n", "---\npresets: [openai]\nallow:\n  - new.test\n# end\n...\n"),
    ("{mode: enforce}\n", "{mode: enforce, allow: [new.test]}\n"),
    ('{"allow":[]}', '{"allow":["new.test"]}'),
    ('{\n\t"allow": [\n\t\t"a.test"\n\t]\n}\n', '{\n\t"allow": [\n\t\t"a.test",\n\t\t"new.test"\n\t]\n}\n'),
    ('{\n  "version": 1\n}\n', '{\n  "version": 1,\n  "allow": ["new.test"]\n}\n'),
]


@pytest.mark.parametrize(("before", "after"), LAYOUTS)
def test_only_the_new_entry_is_added_however_the_file_was_saved(before, after):
    for newline in ("\n", "\r\n", "\r"):
        for mark, encoding in [
            (b"", "utf-8"),
            (codecs.BOM_UTF8, "utf-8"),
            (codecs.BOM_UTF16_LE, "utf-16-le"),
            (codecs.BOM_UTF16_BE, "utf-16-be"),
            (b"", "utf-16-le"),
            (codecs.BOM_UTF32_LE, "utf-32-le"),
        ]:
            old, new = (mark + text.replace("\n", newline).encode(encoding) for text in (before, after))
            assert planned(old).data == new


@pytest.mark.parametrize(
    ("target", "options", "entry"),
    [
        ("*.New.test", {}, '"*.new.test"'),
        ("https://b\xfccher.test/", {}, "xn--bcher-kva.test:443"),
        ("[2001:db8::5]:8443", {}, '{host: "2001:db8::5", ports: [8443]}'),
        ("10.0.1.0/24:5432", {"raw_tcp": True}, "{host: 10.0.1.0/24, ports: [5432], protocol: tcp}"),
        ("null", {}, '"null"'),
        ("a.test", {"expires": SOON}, f"{{host: a.test, expires: {SOON_TEXT}}}"),
        ("a.test", {"note": '"}, b.test, {x: #'}, r'{host: a.test, note: "\"}, b.test, {x: #"}'),
        ("a.test", {"override": True}, "a.test"),
    ],
)
def test_how_an_entry_is_written(target, options, entry):
    assert edited("allow: []\n", target, **options) == f"allow:\n  - {entry}\n"


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        (
            f"{{host: new.test, expires: {OLD}}}  # c",
            {"expires": SOON},
            f"{{host: new.test, expires: {SOON_TEXT}}}  # c",
        ),
        (f"{{host: new.test, expires: {OLD}, note: n}}", {}, "{host: new.test, note: n}"),
        (f"{{host: new.test, expires: {OLD}}}", {"note": "n"}, "{host: new.test, note: n}"),
        (f"expires: {OLD}\n    host: new.test", {}, "host: new.test"),
        (f"host: new.test  # c\n    expires: {OLD}", {}, "host: new.test  # c\n    "),
        (
            f"host: new.test\n    expires: {OLD}  # c\n    ports: [80, 443]",
            {"expires": SOON, "note": "n"},
            f"host: new.test\n    expires: {SOON_TEXT}  # c\n    ports: [80, 443]\n    note: n",
        ),
        (
            "{host: new.test, expires: 2099-01-01}",
            {"expires": SOON},
            f"{{host: new.test, expires: {SOON_TEXT}}}",
        ),
    ],
)
def test_an_earlier_grant_is_renewed_in_place(before, options, after):
    outcome = planned(f"allow:\n  - {before}\n  - z.test\n", **options)
    assert (outcome.action, outcome.data.decode()) == ("renewed", f"allow:\n  - {after}\n  - z.test\n")


@pytest.mark.parametrize("indent", [None, 2])
def test_json_stays_json(indent):
    others = [{"host": "new.test:8443", "expires": OLD}, {"host": "z.test", "expires": OLD}]
    text = json.dumps({"allow": [{"host": "new.test", "expires": OLD}, *others]}, indent=indent)
    assert json.loads(edited(text, note="n"))["allow"] == [{"host": "new.test", "note": "n"}, *others]
    assert json.loads(edited(text, "b.test", expires=SOON))["allow"][3] == {
        "host": "b.test",
        "expires": SOON_TEXT,
    }


@pytest.mark.parametrize(
    ("text", "target", "options"),
    [
        ("allow: [new.test]", "new.test", {"expires": SOON}),
        ("allow: [new.test]", "new.test:443", {}),
        ('allow: ["*.test"]', "*.new.test", {}),
        ("allow: [new.test:80, new.test:443]", "new.test", {}),
        ("presets: [openai]", "api.openai.com:443", {}),
        ("{allow: [new.test], clients: {default: {}}}", "new.test", {"client": "default"}),
    ],
)
def test_what_is_already_allowed_is_left_alone(text, target, options):
    outcome = planned(text, target, **options)
    assert (outcome.action, outcome.data) == ("unchanged", text.encode())


@pytest.mark.parametrize(
    ("text", "target", "options"),
    [
        ("{mode: report, allow: []}", "new.test", {}),
        ("allow: [new.test:22]", "new.test:22", {"raw_tcp": True}),
        ('allow: [{host: "*.test", expires: 2099-01-01}]', "new.test", {}),
        ("allow: [127.0.0.0/8]", "127.0.0.1", {}),
    ],
)
def test_what_only_seems_allowed_is_added(text, target, options):
    assert planned(text, target, **options).action == "added"


@pytest.mark.parametrize(
    ("denial", "target"),
    [
        ("test", "new.test"),
        ("new.test", "*.new.test"),
        ("new.test:22", "new.test:22"),
        ("10.0.0.0/8", "10.1.0.0/24"),
    ],
)
def test_a_denial_that_would_defeat_the_grant_is_named(denial, target):
    with pytest.raises(Denied, match=r"refused by `deny .*` at p:2"):
        planned(f"allow: []\ndeny: [{denial}]", target)


def test_a_denial_of_a_part_is_a_caution():
    text = "deny: [new.test:80]\nclients: {default: {deny: [new.test]}}"
    assert [each.partition(" by ")[0] for each in planned(text).cautions] == [
        "port 80 stays refused",
        "for default it stays refused",
    ]


@pytest.mark.parametrize("host", ["new.test", '"*.test"'])
def test_a_restriction_is_loosened_only_on_request_and_again_only_on_request(host):
    text = f"allow:\n  - {{host: {host}, methods: [GET]}}\n"
    with pytest.raises(Impossible, match=r"would loosen .* at p:2\. To mean that, add --override"):
        planned(text, expires=SOON)
    loosened = edited(text, expires=SOON, override=True)
    assert loosened == f"{text}  - {{host: new.test, expires: {SOON_TEXT}, override: true}}\n"
    with pytest.raises(Impossible, match="--override"):
        planned(loosened, expires=SOON + 1)
    assert planned(loosened, expires=SOON + 1, override=True).action == "renewed"


def test_a_deny_test_stops_the_grant():
    with pytest.raises(Impossible, match=r"the deny test 'https://new\.test' fails"):
        planned("allow: []\ntests: {deny: [https://new.test]}", override=True)


def test_a_client_gets_its_own_list():
    text = "allow: []\nclients:\n  ci:\n    from: [10.0.0.1]\n  Default: {}\n"
    assert edited(text, client="ci") == text.replace("1]\n", "1]\n    allow:\n      - new.test\n")
    assert edited(text, client="default") == text.replace("{}", "{allow: [new.test]}")
    with pytest.raises(Impossible, match=r"no client 'cd'\. It has: ci, default"):
        planned(text, client="cd")


def test_an_anchor_never_spreads_a_grant_to_another_client():
    text = "clients:\n  a: {from: 10.0.0.1, allow: &both [x.test]}\n  b: {from: 10.0.0.2, allow: *both}\n"
    assert edited(text, client="b") == text.replace("*both", "[*both, new.test]")
    with pytest.raises(Impossible, match=r"by hand: new\.test"):
        planned(text, client="a")


def test_a_layout_that_the_edit_would_break_is_left_to_a_person():
    with pytest.raises(Impossible, match="by hand"):
        planned("allow: [\n  a.test  # why\n\t]\n")


def test_a_merged_list_is_never_masked():
    text = "clients:\n  a: &base {from: 10.0.0.1, allow: [x.test]}\n  b: {<<: *base, from: 10.0.0.2}\n"
    with pytest.raises(Impossible, match="by hand"):
        planned(text, client="b")
