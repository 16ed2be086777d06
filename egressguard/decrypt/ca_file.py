"""Reading the CA's file, which may be the user's own. What a common client would reject is refused here."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from egressguard.core.policy.problems import Place, PolicyError, Problem
from egressguard.core.policy.text import quoted

type Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
_SMALLEST_RSA = 2048
# OpenSSL rejects a certificate in which any other extension is critical.
_MAY_BE_CRITICAL = (
    x509.BasicConstraints,
    x509.KeyUsage,
    x509.ExtendedKeyUsage,
    x509.NameConstraints,
    x509.SubjectAlternativeName,
    x509.CertificatePolicies,
    x509.PolicyConstraints,
    x509.InhibitAnyPolicy,
    x509.CRLDistributionPoints,
)
_UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension)


def read_ca_file(path: Path) -> tuple[Key, list[x509.Certificate]]:
    """The key, its certificate and that one's issuers, as far as the file has them, in any order.

    Raises PolicyError or OSError.
    """

    def unfit(why: str, fix: str = "Replace it, or remove it to have a new CA made") -> PolicyError:
        return PolicyError([Problem(Place(str(path)), f"this CA cannot be used: {why}", fix)])

    if path.stat().st_mode & 0o027:
        raise unfit("others can read or change its key", "Run chmod 600 on it")
    pem = path.read_bytes()
    try:
        key = serialization.load_pem_private_key(pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise unfit("its key is neither EC nor RSA")
        certificates = x509.load_pem_x509_certificates(pem)
        lineage = [each for each in certificates if each.public_key() == key.public_key()][:1]
        if not lineage:
            raise unfit("the key does not belong to the certificate")
        if why := _fault(lineage[0], 0):
            raise unfit(why)
        while not is_root(lineage[-1]) and (issuer := _issuer(lineage, certificates)):
            if why := _fault(issuer, len(lineage)):
                raise unfit(
                    f"its issuer {quoted(issuer.subject.rfc4514_string())} is unfit: {why}",
                    "Replace that certificate, or take it out of the file",
                )
            lineage.append(issuer)
    except _UNREADABLE:
        raise unfit("the file must hold an unencrypted PEM key and its certificate") from None
    return key, lineage


def is_root(certificate: x509.Certificate) -> bool:
    """Whether it is its own issuer. A renewed CA may have its issuer's name, but not its key id."""
    own = _extension(certificate, x509.SubjectKeyIdentifier)
    issuers = _extension(certificate, x509.AuthorityKeyIdentifier)
    other_key = own and issuers and issuers.key_identifier not in (None, own.digest)
    return certificate.subject == certificate.issuer and not other_key


def _issuer(lineage: list[x509.Certificate], candidates: list[x509.Certificate]) -> x509.Certificate | None:
    for candidate in candidates:
        if candidate not in lineage:
            try:
                lineage[-1].verify_directly_issued_by(candidate)
            except (InvalidSignature, *_UNREADABLE):
                continue
            return candidate
    return None


def _fault(certificate: x509.Certificate, authorities_below: int) -> str | None:
    key = certificate.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < _SMALLEST_RSA:
        return f"its RSA key has {key.key_size} bits, and clients need {_SMALLEST_RSA}"
    if isinstance(key, ec.EllipticCurvePublicKey) and not isinstance(key.curve, _CURVES):
        return f"its key is on the curve {key.curve.name}, and clients need P-256, P-384 or P-521"
    # Python 3.13 and other strict clients insist on the extensions.
    critical = [extension.value for extension in certificate.extensions if extension.critical]
    constraints = _extension(certificate, x509.BasicConstraints)
    if not (constraints and constraints in critical and constraints.ca):
        return "it lacks critical basic constraints that say CA"
    if constraints.path_length is not None and constraints.path_length < authorities_below:
        return "its path length allows no further CA below it"
    if not ((usage := _extension(certificate, x509.KeyUsage)) and usage.key_cert_sign):
        return "its key usage does not include signing certificates"
    purposes = _extension(certificate, x509.ExtendedKeyUsage)
    if purposes is not None and ExtendedKeyUsageOID.SERVER_AUTH not in purposes:
        return "its extended key usage does not include serverAuth"
    if not _extension(certificate, x509.SubjectKeyIdentifier):
        return "it has no subject key identifier"
    if strange := [each.oid.dotted_string for each in critical if not isinstance(each, _MAY_BE_CRITICAL)]:
        return f"its extension {strange[0]} is marked critical, which clients do not accept"
    if not certificate.subject:
        return "it has no subject name"
    if not certificate.not_valid_before_utc <= datetime.now(UTC) < certificate.not_valid_after_utc:
        return "it has expired, or is not yet valid"
    if not is_root(certificate):
        if not _extension(certificate, x509.AuthorityKeyIdentifier):
            return "it is an intermediate with no authority key identifier"
        if isinstance(digest := certificate.signature_hash_algorithm, hashes.SHA1 | hashes.MD5):
            return f"it is signed with {digest.name.upper()}, which clients do not accept"
    return None


def _extension[T: x509.ExtensionType](certificate: x509.Certificate, kind: type[T]) -> T | None:
    return next((each.value for each in certificate.extensions if isinstance(each.value, kind)), None)
