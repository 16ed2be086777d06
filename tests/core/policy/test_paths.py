import posixpath
import re
import unicodedata
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressguard.core.policy.paths import PathSet, RequestPath, path_allowed, read_path_pattern


def allowed(pattern, path):
    return path_allowed(PathSet(map(read_path_pattern, pattern.split())), RequestPath(path))


@pytest.mark.parametrize(
    ("pattern", "passing", "refused"),
    [
        (
            "/pub/*",
            "/pub/a /pub/a.b /pub/.git /pub/a%20b",
            "/pub /pub/ /pub/a/ /pub/a/b /pub/a%2Fb /pubs/a /PUB/a /%70ub/a",
        ),
        (
            "/acme/**",
            "/acme /acme/ /acme/a/b /acme/@a%2fb /acme/a//b /acme/100%25",
            "/acme2 /acme%2fa //acme/a /acme/% /acme/a#",
        ),
        ("/a/**/z", "/a/z /a/b/c/z /a/z/z", "/a /a/z/y /a/b%3f/z"),
        ("/*/*.git/info", "/o/r.git/info", "/o/r/info /o/secret;.git/info /;/r.git/info"),
        ("/@demo%2f*", "/@demo%2fa /@demo%2Fa", "/@demo%2fa%2fb /@other%2fa"),
        ("/café/[a]", "/caf%C3%A9/[a] /caf%c3%a9/[a]", "/caf%C3%A9/a"),
        (
            "/**",
            "/ /a/..b /a/b..",
            "/.. /a/. /%2e /%252E%252e/ /a\\.. /..;x/ /..%20/ "
            "/%c0%ae%c0%ae /%u002e /%EF%BC%8E%EF%BC%8E /a%00 *",
        ),
    ],
)
def test_patterns(pattern, passing, refused):
    assert [path for path in passing.split() if not allowed(pattern, path)] == []
    assert [path for path in refused.split() if allowed(pattern, path)] == []


def test_many_stars_do_not_take_exponential_time():
    assert not allowed("/**/a" * 12 + "/b", "/a" * 2000)
    assert not allowed("/" + "*a" * 12 + "b", "/" + "a" * 4000)


def test_a_long_path_with_many_readings_is_still_judged():
    patterns = " ".join(
        f"/**/*.{kind}" for kind in ["zip", "gz", "xz", "bz2", "tgz", "jar", "egg", "deb", "rpm", "whl"]
    )
    path = "/x;y/%2541/b\\c" + "/a" * 4000
    assert allowed(patterns, f"{path}/z.whl") and not allowed(patterns, f"{path}/z.exe")


@pytest.mark.parametrize("pattern", ["/pkg{}/**", "/**/pkg{}-*.whl", "/*/**/pkg{}*"])
def test_an_ordinary_path_passes_however_long_the_list(pattern):
    patterns = " ".join(pattern.format(number) for number in range(1000, 6000))
    assert allowed(patterns, "/pkg5999/a/pkg5999-1.0.whl") and not allowed(patterns, "/pkg7/a/pkg7-1.0.whl")


def test_a_path_that_takes_too_many_steps_is_refused():
    pattern = "/**" + "/a" * 100 + "/b/**"
    assert allowed(pattern, "/a" * 110 + "/b") and not allowed(pattern, "/a" * 4000 + "/b")


GLOBS = ["**", "*", "a", "b", "a*", "*a", "a*a", "*-a-*", "a-*b*"]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(GLOBS), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "aa", "ab", "a-b", "b-a-b"]), min_size=1, max_size=5),
)
def test_matching_agrees_with_a_regular_expression(pattern, path):
    pieces = ("(/[^/]*)*" if each == "**" else "/" + each.replace("*", "[^/]*") for each in pattern)
    text = "/" + "/".join(path)
    assert allowed("/" + "/".join(pattern), text) == bool(re.fullmatch("".join(pieces), text))


# What servers do to a path, written independently of the product.
SERVER_STEPS = [
    unquote,
    posixpath.normpath,
    lambda path: path.replace("\\", "/"),
    lambda path: "/".join(segment.split(";")[0] for segment in path.split("/")),
    lambda path: unicodedata.normalize("NFKC", path),
    lambda path: urlsplit(path).path,
    lambda path: path.split("\0")[0],
]
INSIDE = {"/pub/**": r"/pub(/.*)?", "/pub/*": r"/pub/[^/]+", "/pub/*/a": r"/pub/[^/]+/a"}
PIECES = [
    "/",
    "/",
    "a",
    "a",
    "pub",
    ".",
    "..",
    "%2e",
    "%2f",
    "%5c",
    "\\",
    ";",
    "%3b",
    "%25",
    "2e",
    "2f",
    "%3f",
    "%23",
    "%00",
]
PIECES += ["%EF%BC%8E", "%EF%BC%8F", "%E2%80%A5"]


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from(PIECES), max_size=6).map(lambda pieces: "/pub/" + "".join(pieces)),
    st.lists(st.lists(st.sampled_from(SERVER_STEPS), max_size=5), min_size=3, max_size=3),
)
def test_no_allowed_path_leaves_its_pattern_once_a_server_has_normalised_it(start, servers):
    for pattern, inside in INSIDE.items():
        for path in (start, f"{start}/a"):
            if not allowed(pattern, path):
                continue
            for steps in [*servers, SERVER_STEPS, SERVER_STEPS[::-1] * 3]:
                served = path
                for step in steps:
                    served = step(served)
                assert re.fullmatch(inside, served), (pattern, path, served)
