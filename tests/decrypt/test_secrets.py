"""The search for secrets in requests, and their masking in responses."""

import json
from base64 import b64encode, encodebytes, urlsafe_b64encode
from urllib.parse import quote_from_bytes, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressguard.decrypt.secrets.masking import Masker
from egressguard.decrypt.secrets.search import Scanner, SecretSet

SECRET = b'pa/ss "w0rd"?>~+Zq'
SECRETS = SecretSet([("OTHER", b"another-secret-value"), ("DB", SECRET)])
ENCODINGS = {
    "plain": bytes,
    "percent": lambda data: quote_from_bytes(data).encode(),
    "form": lambda data: quote_plus(data).encode(),
    "every byte": lambda data: b"".join(b"%%%02x" % byte for byte in data),
    "hex": lambda data: data.hex().encode(),
    "HEX": lambda data: data.hex().upper().encode(),
    "base64": b64encode,
    "base64 for URLs": urlsafe_b64encode,
    "base64 in lines": encodebytes,
    "base64 in a query": lambda data: quote_plus(b64encode(data)).encode(),
    "JSON": lambda data: json.dumps(data.decode()).encode(),
    "JSON as Go writes it": lambda data: in_json(data, "<>&", "\\u%04x"),
    "JSON as .NET writes it": lambda data: in_json(data, "<>&'+`\"", "\\u%04X"),
    "JSON as PHP writes it": lambda data: json.dumps(data.decode()).replace("/", "\\/").encode(),
    "JSON with every character escaped": lambda data: in_json(data, data.decode(), "\\u%04x"),
    "JSON in JSON": lambda data: json.dumps(in_json(data, "<>&", "\\u%04x").decode()).encode(),
    "JSON in a query": lambda data: quote_from_bytes(in_json(data, "<>&", "\\u%04x")).encode(),
    "base64 in lines, in JSON": lambda data: json.dumps(encodebytes(data).decode()).encode(),
    "base64 in JSON as Gson and .NET write it": lambda data: in_json(b64encode(data), "=+/", "\\u%04X"),
    "base64 in indented lines": lambda data: encodebytes(data).replace(b"\n", b"\r\n    "),
}


def in_json(data, escaped, escape):
    return "".join(escape % ord(c) if c in escaped else json.dumps(c)[1:-1] for c in data.decode()).encode()


def cut(data, step):
    return [data[at : at + step] for at in range(0, len(data), step)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("step", [1, 11, 100_000])
def test_a_secret_is_found_in_each_encoding_at_each_offset(encoding, step):
    for before in (0, 1, 2, 50, 2040):
        for secret, expected in ((SECRET, "DB"), (SECRET.replace(b"w0", b"w1"), None)):
            scanner = Scanner(SECRETS)
            chunks = cut(
                ENCODINGS[encoding](b" " * before + secret + b"after"), step if before < 99 else 1000
            )
            assert next(filter(None, map(scanner.find, chunks)), None) == expected


def test_a_file_of_several_lines_is_found():
    key = b"-----BEGIN KEY-----\n" + encodebytes(bytes(range(256)) * 6) + b"-----END KEY-----"
    secrets = SecretSet([("key", key)])
    for form in (key, key.replace(b"\n", b"\r\n"), b64encode(key), json.dumps(key.decode()).encode()):
        assert secrets.find(form) == "key"


def test_a_secret_is_found_in_a_host_name_across_labels():
    text = SECRET.hex()
    assert SECRETS.find_in_name(f"{text[:9]}.{text[9:]}.example.com") == "DB"
    assert SecretSet([("KEY", b"MixedCase-12345")]).find_in_name("mixedcase-12345.example.com") == "KEY"
    assert SECRETS.find_in_name("api.example.com") is None


@given(st.lists(st.sampled_from([SECRET, SECRET[:5], SECRET[5:], b"p", b"\n"])), st.integers(1, 40))
def test_masking_does_not_depend_on_the_chunks(parts, step):
    text, masker = b"".join(parts), Masker([SECRET])
    passed = b"".join(map(masker.feed, cut(text, step))) + masker.flush()
    assert passed == text.replace(SECRET, b"*" * len(SECRET))


def test_the_basic_form_is_masked_and_an_event_is_not_held():
    masker = Masker([SECRET])
    assert b64encode(b"me:" + SECRET)[4:12] not in masker.mask(b"Basic " + b64encode(b"me:" + SECRET))
    event = b"data: " + SECRET[:6] + b"\n\n"
    assert masker.feed(event) == event


@pytest.mark.parametrize("secret", [SECRET, b"sk-the-real-key-0123"])
def test_where_a_response_is_cut_does_not_confirm_a_guess(secret):
    for known in range(len(secret) - 1):
        guesses = (secret[: known + 1], secret[:known] + b"X")
        assert len({len(Masker([secret]).feed(b"line\n" + guess)) for guess in guesses}) == 1


@pytest.mark.parametrize("step", [1, 7, 300])
def test_a_token_is_masked_inside_a_long_word_and_a_whole_document_is_not_held(step):
    token = b"sk-the-real-key-0123"
    text, masker = b'{"a": "%b%b%b"}' % (b"x" * 585, token, b"x" * 600), Masker([token])
    assert b"".join(map(masker.feed, cut(text, step))) == text.replace(token, b"*" * len(token))


@pytest.mark.parametrize("gap", [0, 100, 250, 5000])
def test_a_secret_is_found_among_other_escapes(gap):
    for escaped in (b"%61nother-secret-value", b"another-secret-valu%65"):
        assert SECRETS.find((b"%20" + b"x" * gap) * 3 + escaped + b"x" * gap + b"%20") == "OTHER"


@given(st.text(min_size=12, max_size=40).filter(lambda text: len("".join(text.split())) > 3), st.booleans())
def test_any_secret_is_found_in_json(secret, only_ascii):
    secrets, once = SecretSet([("S", secret.encode())]), json.dumps(secret, ensure_ascii=only_ascii)
    assert secrets.find(once.encode()) == secrets.find(json.dumps(once).encode()) == "S"


@pytest.mark.parametrize(
    "secret", ["a%41&b-0123456789", "back\\nslash&\\u0041-0123", "line\u2028\xe9&-0123456789"]
)
def test_a_secret_that_itself_looks_escaped_is_found(secret):
    as_go_writes = json.dumps(secret, ensure_ascii=False).replace("&", "\\u0026").replace("\u2028", "\\u2028")
    for form in (secret, as_go_writes, quote_plus(secret)):
        assert SecretSet([("S", secret.encode())]).find(form.encode()) == "S"


def test_a_secret_that_is_allowed_hides_no_other():
    allowed, forbidden = b"shared-start-0123", b"start-0123-and-more"
    secrets = SecretSet([("ALLOWED", allowed), ("FORBIDDEN", forbidden)])
    assert secrets.without({allowed}).find(allowed) is None and secrets.find(allowed) == "ALLOWED"
    assert secrets.without({allowed}).find(b"shared-" + forbidden) == "FORBIDDEN"
