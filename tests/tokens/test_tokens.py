"""Which tokens and key files are accepted."""

import base64
import hashlib
import hmac
import json
import time
from ipaddress import ip_address

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from egressguard.core.policy.identity import Source
from egressguard.core.policy.problems import BadValue, PolicyError
from egressguard.core.wire.attempt import Refusal
from egressguard.jail.environment import credentials
from egressguard.policy_file.loading import policy_from
from egressguard.tokens import identities as tokens
from egressguard.tokens.keyring import Keyring
from egressguard.tokens.keys import key_problems, public_keys
from egressguard.tools.authoring.lint.findings import lint
from tests.lab.fleet import Issuer

POLICY = b"""
clients:
  evals: {signed_by: evals.key.pub, revoked: ["old-*", "a[1]?"]}
  others: {signed_by: others.pub}
  near: {signed_by: evals.key.pub, from: [10.0.0.0/8]}
"""
CLAIMS = {"sub": "job", "aud": "egressguard:evals", "exp": int(time.time()) + 86400}


@pytest.fixture
def issuer(tmp_path):
    Issuer(tmp_path, "others.pub")
    return Issuer(tmp_path)


@pytest.fixture
def identities(issuer, tmp_path):
    keyring = Keyring(tmp_path)
    keyring.prepare(policy_from(POLICY, "policy"))
    return tokens.Identities(keyring)


def holder(identities, token, address="127.0.0.1"):
    source = Source("default", ip_address(address))
    try:
        return identities.of(policy_from(POLICY, "policy"), source, token.encode()).sandbox
    except Refusal as refusal:
        assert refusal.reason == "client_not_allowed"
        return None


def part(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form)


@pytest.mark.parametrize(
    "change",
    [
        *({"exp": each} for each in (None, 1, "99999999999", True, float("inf"), float("nan"), [], 10**400)),
        *({"sub": each} for each in (None, "", 7, "a b", "a\nb", "*", "x" * 341, "old-1", "a[1]?")),
        *({"aud": each} for each in (None, "evals", "egressguard:others", "egressguard:nobody", {}, [[]])),
        {"aud": ["egressguard:evals", "egressguard:near"]},
        *({"nbf": each} for each in (4102444800, [], float("inf"))),
        *({"allow": each} for each in ("a.test", ["*"], [7], [{"host": "a.test", "override": True}])),
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_signed_token_with_a_bad_claim_is_refused(identities, issuer, change):
    def signed(claims):
        payload = json.dumps({name: value for name, value in claims.items() if value is not None})
        return jwt.PyJWS().encode(payload.encode(), issuer.private, "EdDSA")

    assert holder(identities, signed(CLAIMS)) == "job"
    assert holder(identities, signed(CLAIMS | change)) is None


def test_a_token_chooses_neither_its_algorithm_nor_its_key(identities, issuer, tmp_path):
    unsigned = f"{part({'alg': 'none'})}.{part(CLAIMS)}."
    message = f"{part({'alg': 'HS256'})}.{part(CLAIMS)}"
    keyed_by_the_public_key = hmac.digest(issuer.file.read_bytes(), message.encode(), hashlib.sha256)
    stranger = Issuer(tmp_path, "stranger.pub")
    own = jwt.algorithms.OKPAlgorithm.to_jwk(
        public_keys(stranger.file.read_bytes())[0].material, as_dict=True
    )
    pointers = {"jwk": own, "kid": "stranger.pub", "jku": stranger.file.as_uri()}
    head, _, signature = issuer.token("job").split(".")
    for token in (
        unsigned,
        f"{message}.{part(keyed_by_the_public_key)}",
        jwt.encode(CLAIMS, stranger.private, "EdDSA", pointers),
        f"{head}.{part(CLAIMS | {'sub': 'another'})}.{signature}",
        f"{part({'alg': ['EdDSA']})}.{part(CLAIMS)}.{signature}",
        f"{head}.{part(b'[' * 20_000)}.{signature}",
        "..",
        "password",
    ):
        assert holder(identities, token) is None


def test_only_a_star_is_special_in_a_sandboxs_name(identities, issuer):
    assert [holder(identities, issuer.token(name)) for name in ("a1x", "not-old-1")] == ["a1x", "not-old-1"]


def test_with_from_a_token_counts_only_there(identities, issuer):
    token = issuer.token("job", client="near")
    assert [holder(identities, token, address) for address in ("10.1.2.3", "127.0.0.1")] == ["job", None]


def test_a_remembered_token_stops_with_its_key_but_not_for_a_half_written_file(identities, issuer):
    token, policy, public = issuer.token("job"), policy_from(POLICY, "policy"), issuer.file.read_bytes()
    for content, expected in ((public, "job"), (b"", "job"), (public, "job"), (b"", "job"), (b"", None)):
        issuer.file.write_bytes(content)
        identities.keyring.refresh(policy)
        assert holder(identities, token) == expected


def test_remembered_tokens_are_bounded(identities, issuer, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_REMEMBERED_BYTES", 1000)
    assert all(holder(identities, issuer.token(f"job-{number}")) for number in range(20))
    assert sum(map(len, identities._verified)) <= 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_hold_several_keys_however_it_was_saved(issuer, encoding):
    text = f"# old\n{issuer.file.read_text()}\n{pem(ec.generate_private_key(ec.SECP256R1())).decode()}"
    keys = public_keys(text.replace("\n", "\r\n").encode(encoding))
    assert [key.algorithm for key in keys] == ["EdDSA", "ES256"]


def test_a_key_file_that_cannot_verify_says_why(issuer):
    for content, cause in (
        (issuer.private, "private key"),
        (b'{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}', "private key"),
        (pem(rsa.generate_private_key(65537, 1024)), "2048"),
        *((each, "neither") for each in (b"", b"{", b"{}", b'{"keys": [1]}', b"ssh-rsa AA")),
        (b'{"keys": [{}, {"kty": "AKP", "pub": "AA"}]}', "no signing key that is Ed25519"),
        (b'{"keys": [{"kty": "AKP", "pub": "AA", "priv": "AA"}]}', "private key"),
    ):
        with pytest.raises(BadValue, match=cause):
            public_keys(content)


@pytest.mark.parametrize(
    "other",
    [
        {"kty": "AKP", "alg": "ML-DSA-44", "pub": "AA"},
        {"kty": "OKP", "crv": "X25519", "x": "A" * 43},
        {"kty": "EC", "crv": "brainpoolP256r1", "x": "AA", "y": "AA"},
        {"kty": "RSA", "alg": "none"},
        {"kty": ["RSA"]},
        jwt.algorithms.ECAlgorithm.to_jwk(ec.generate_private_key(ec.SECP256K1()).public_key(), as_dict=True),
        jwt.algorithms.RSAAlgorithm.to_jwk(rsa.generate_private_key(65537, 1024).public_key(), as_dict=True),
    ],
)
def test_a_key_of_another_kind_in_a_jwks_is_ignored(issuer, other):
    (key,) = public_keys(issuer.file.read_bytes())
    member = jwt.algorithms.OKPAlgorithm.to_jwk(key.material, as_dict=True)
    keys = public_keys(json.dumps({"keys": [other, member]}).encode())
    assert [each.material for each in keys] == [key.material]


def test_a_jwks_without_subjects_gets_a_warning(issuer, tmp_path):
    member = jwt.algorithms.OKPAlgorithm.to_jwk(
        public_keys(issuer.file.read_bytes())[0].material, as_dict=True
    )
    (tmp_path / "others.pub").write_text(json.dumps({"keys": [member]}))
    errors, (warning,) = key_problems(policy_from(POLICY, "policy"), tmp_path)
    assert not errors and "can be others" in warning.message


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        ("{from: [10.0.0.0/8], revoked: [a]}", "needs `signed_by`"),
        (f"{{signed_by: k, token_sha256: {'a' * 64}}}", "both"),
        ("{signed_by: k, subjects: []}", "is empty"),
        ("{signed_by: k, may_grant: [api.test]}", "would loosen"),
        ("{signed_by: k, may_grant: [{host: api.test, override: true}]}", "override"),
        ("{signed_by: k, may_grant: [a.slow.test]}", "would loosen"),
        (
            "{signed_by: k, allow: {host: b.test, methods: GET}, may_grant: {host: b.test, methods: PUT}}",
            "would loosen",
        ),
        ("{signed_by: k, rate_limit: 10}", "no window"),
        ("{signed_by: k, rate_limit: 5MB/hour}", "number of requests"),
    ],
)
def test_a_client_that_could_not_be_enforced_is_an_error(client, cause):
    top = "allow: [{host: api.test, methods: GET}, {host: '*.slow.test', rate_limit: 1/day}]"
    with pytest.raises(PolicyError, match=cause):
        policy_from(f"{top}\nclients: {{evals: {client}}}".encode(), "policy")


def test_each_new_key_changes_the_policys_hash():
    more = ["", "subjects: a", "revoked: a", "may_grant: a.test", "rate_limit: 5/day", "upload_limit: 5/day"]
    more += ["allow: a.test", "allow: {host: a.test, rate_limit: 5/day}"]
    more += ["allow: {host: a.test, rate_limit: 6/day}"]
    texts = [f"clients: {{evals: {{signed_by: k, {each}}}}}" for each in more] + [
        "clients: {evals: {signed_by: l}}"
    ]
    assert len({policy_from(text.encode(), "policy").sha256 for text in texts}) == len(texts)


def test_the_jail_and_the_warnings_know_of_may_grant():
    entries = "[{host: a.test, credential: {from_env: KEY}}, '*.com']"
    text = f"clients: {{evals: {{signed_by: k, may_grant: {entries}}}}}".encode()
    policy = policy_from(text, "policy")
    assert [each.from_env for each in credentials(policy)] == ["KEY"]
    assert any("public suffix" in each.message for each in lint(policy, text, "policy", 0))


def test_a_token_is_bounded_so_that_a_forged_one_is_cheap_to_refuse(identities, issuer, monkeypatch):
    hosts = [f"site-{number}.tasks.example.com" for number in range(400)]
    assert holder(identities, issuer.token("job", *hosts[:190])) == "job"
    with pytest.raises(BadValue, match="wildcard"):
        issuer.token("job", *hosts)
    too_long = jwt.encode(CLAIMS | {"allow": hosts}, issuer.private, "EdDSA")
    monkeypatch.setattr(jwt, "decode_complete", lambda *_, **__: pytest.fail("it was parsed"))
    assert holder(identities, too_long) is None


@pytest.mark.parametrize(
    "policy",
    [
        "allow: [{host: '*.a.test', inspect: true}]\nclients: {e: {signed_by: k, may_grant: [%s]}}",
        "clients: {e: {signed_by: k, allow: [{host: '*.a.test', inspect: true}], may_grant: [%s]}}",
    ],
)
def test_a_token_cannot_turn_inspection_off(policy):
    for entry in ("x.a.test", "'*.x.a.test'", "{host: x.a.test, rate_limit: 1/hour}"):
        with pytest.raises(PolicyError, match="Add `inspect: true`"):
            policy_from((policy % entry).encode(), "policy")
    for entry in ("{host: x.a.test, inspect: true}", "{host: x.a.test, methods: [GET]}", "x.a.test:8443"):
        assert policy_from((policy % entry).encode(), "policy").clients["e"].widest_scope
