"""The keys that sign and verify tokens. A key's kind fixes its algorithm, so a token cannot choose one."""

import json
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from egressguard.core.policy.model import Policy
from egressguard.core.policy.problems import BadValue, Problem
from egressguard.policy_file.encoding import decode_text
from egressguard.tokens.key_files import Key, key_file, read_key_file

_PEM_BLOCK = re.compile(r"-----BEGIN [^-]*-----.*?-----END [^-]*-----", re.DOTALL)
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_MAKE_ONE = "Make a pair with `egressguard token --new-key FILE`"
_KINDS = "Ed25519, P-256, P-384, P-521, or RSA of 2048 bits or more"
# PyJWT raises NotImplementedError for a key whose `alg` is `none`.
_UNREADABLE = (
    *(ValueError, TypeError, KeyError, RecursionError, NotImplementedError),
    *(jwt.PyJWTError, UnsupportedAlgorithm),
)


def public_keys(data: bytes) -> tuple[Key, ...]:
    """From PEM, with one key or several, or from a JWKS. Raises BadValue."""
    text = _text(data)
    try:
        if "PRIVATE KEY-----" in text:
            raise _is_private()
        if text.startswith("{"):
            keys = _from_jwks(json.loads(text))
        else:
            blocks = _PEM_BLOCK.findall(text)
            keys = [_key(serialization.load_pem_public_key(block.encode())) for block in blocks]
    except BadValue:
        raise
    except _UNREADABLE:
        keys = []
    if not keys:
        raise BadValue("the key file holds neither a PEM public key nor a JWKS of signing keys", _MAKE_ONE)
    return tuple(keys)


def private_key(data: bytes) -> Key:
    """Raises BadValue."""
    text = _text(data)
    if "PUBLIC KEY-----" in text and "PRIVATE KEY-----" not in text:
        raise BadValue("this is a public key, which cannot sign", "Give the file without .pub")
    try:
        material = serialization.load_pem_private_key(text.encode(), None)
    except TypeError:
        raise BadValue("the key has a passphrase", "Give a key without one") from None
    except (ValueError, UnsupportedAlgorithm):
        raise BadValue("the key is not a PEM private key", _MAKE_ONE) from None
    return Key(material, _key(material.public_key()).algorithm)


def new_key_pair() -> tuple[bytes, bytes]:
    """The private and the public key, as PEM. Ed25519's signatures are short enough for SOCKS5."""
    key, pem = ed25519.Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def key_problems(policy: Policy, policy_folder: Path) -> tuple[list[Problem], list[Problem]]:
    """Errors and warnings about the files that `signed_by` names."""
    errors, warnings = [], []
    for client in policy.clients.values():
        if not client.signer:
            continue
        try:
            data = read_key_file(key_file(client.signer.key_file, policy_folder))
            public_keys(data)
        except BadValue as error:
            errors.append(Problem(client.place, f"`signed_by` of {client.name}: {error.message}", error.fix))
            continue
        if _text(data).startswith("{") and client.signer.subjects is None:
            message = f"whoever gets a token from this JWKS's issuer, such as any pod, can be {client.name}"
            warnings.append(Problem(client.place, message, "Add `subjects`"))
    return errors, warnings


def _text(data: bytes) -> str:
    return decode_text(data, "replace").strip()


def _from_jwks(document: Any) -> list[Key]:
    members = [dict(member) for member in document["keys"]]
    if any(member.keys() & {"d", "k", "priv"} for member in members):
        raise _is_private()
    keys = []
    for member in members:
        # An issuer may publish kinds of key that we do not use. RFC 7517 asks a reader to ignore those.
        with suppress(BadValue, *_UNREADABLE):
            if member.get("use", "sig") == "sig":
                keys.append(_key(jwt.PyJWK(member).key, member.get("kid")))
    if not keys:
        raise BadValue(f"the JWKS has no signing key that is {_KINDS}", _MAKE_ONE)
    return keys


def _is_private() -> BadValue:
    fix = "Name the public key (.pub), and keep this one away from the guard"
    return BadValue("the key file holds a private key", fix)


def _key(public: Any, key_id: str | None = None) -> Key:
    algorithm = _algorithm(public)
    der = public.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return Key(public, algorithm, key_id, sha256(der).hexdigest())


def _algorithm(public: object) -> str:
    if isinstance(public, ed25519.Ed25519PublicKey):
        return "EdDSA"
    if isinstance(public, rsa.RSAPublicKey) and public.key_size >= 2048:
        return "RS256"
    if isinstance(public, ec.EllipticCurvePublicKey) and public.curve.name in _CURVES:
        return _CURVES[public.curve.name]
    raise BadValue(f"the key is not {_KINDS}", _MAKE_ONE)
