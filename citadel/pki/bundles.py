"""A trust domain's bundle in SPIFFE's form: a JWK set with its roots and its JWT keys."""

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from jwt.algorithms import ECAlgorithm, OKPAlgorithm, RSAAlgorithm
from jwt.exceptions import PyJWTError

from citadel.errors import CitadelError
from citadel.pki.certificates import UNREADABLE
from citadel.pki.keys import PublicKey, check_key
from citadel.pki.paths import Certificates
from citadel.pki.pem import parse_certificates

_KEY_TYPES: dict[str, Any] = {"RSA": RSAAlgorithm, "EC": ECAlgorithm}
# A corporate root, or an extra one, may have a key that Citadel would not make and that no JWT-SVID may use.
_ROOT_KEY_TYPES = (*_KEY_TYPES, "OKP")
_PUBLIC_PARAMETERS = ("kty", "n", "e", "crv", "x", "y")
_LONGEST_HINT = timedelta(days=365)
MAX_LISTED_KEYS = 512


class BadBundle(CitadelError):
    """A document is not a SPIFFE bundle."""


@dataclass(frozen=True)
class SkippedKey:
    """A key of a use or a type that is not known. Case counts in both."""

    number: int
    use: str
    kty: str

    def __str__(self) -> str:
        return f"key {self.number} (use {self.use!r}, kty {self.kty!r})"


@dataclass(frozen=True)
class Bundle:
    """What one trust domain's SVIDs are verified with. It does not say which domain that is."""

    roots: Certificates = ()
    jwt_keys: Mapping[str, PublicKey] = field(default_factory=dict)
    """By key ID."""
    sequence: int | None = None
    refresh_hint: timedelta | None = None
    skipped: tuple[SkippedKey, ...] = field(default=(), compare=False)
    """Of the document that it was read from. They are not stored."""


def bundle_json(bundle: Bundle) -> dict[str, Any]:
    roots = [{"use": "x509-svid", **jwk, "x5c": [_base64(root)]} for root in bundle.roots if (jwk := _jwk_in(root))]
    jwt_keys = [{"use": "jwt-svid", "kid": name, **jwk_of(key)} for name, key in bundle.jwt_keys.items()]
    hint = bundle.refresh_hint and int(bundle.refresh_hint.total_seconds())
    about = {"spiffe_sequence": bundle.sequence, "spiffe_refresh_hint": hint}
    return {"keys": [*roots, *jwt_keys], **{name: value for name, value in about.items() if value is not None}}


def bundle_bytes(bundle: Bundle) -> bytes:
    return json.dumps(bundle_json(bundle)).encode()


def jwk_of(key: PublicKey) -> dict[str, Any]:
    jwk = RSAAlgorithm.to_jwk(key, True) if isinstance(key, rsa.RSAPublicKey) else ECAlgorithm.to_jwk(key, True)
    return _public_parameters(jwk)


def _jwk_in(root: x509.Certificate) -> dict[str, Any] | None:
    """Returns None for a key that readers do not know, since one such would make them refuse the whole bundle."""
    key = root.public_key()
    if isinstance(key, ed25519.Ed25519PublicKey):
        return _public_parameters(OKPAlgorithm.to_jwk(key, True))
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1 | ec.SECP521R1):
        return jwk_of(key)
    return jwk_of(key) if isinstance(key, rsa.RSAPublicKey) else None


def parse_bundle(name: str, text: str | bytes, domain: str | None = None) -> Bundle:
    """With `domain`, the text may also be a bundle map, of which only that domain's entry is read."""
    try:
        document = json.loads(text, object_pairs_hook=partial(_unambiguous, name))
    except (ValueError, RecursionError):
        raise BadBundle(f"{name} is not JSON, so it is no SPIFFE bundle") from None
    if domain and isinstance(document, dict) and isinstance(domains := document.get("trust_domains"), dict):
        if domain not in domains:
            raise BadBundle(f"{name} is a bundle map with no entry for {domain}: it has {list(domains)!r:.200}")
        return bundle_of(f"the entry for {domain} in {name}", domains[domain])
    return bundle_of(name, document)


def _unambiguous(name: str, members: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for member, value in members:
        if found.setdefault(member, value) != value:
            raise BadBundle(f"{name} has {member!r:.100} twice, with different values: keep one")
    return found


def bundle_of(name: str, document: Any) -> Bundle:
    """Skips a key of an unknown use or type, as the standard asks. Any other fault refuses the whole bundle."""
    if not isinstance(document, dict) or not isinstance(keys := document.get("keys"), list):
        raise BadBundle(f'{name} has no list of "keys", so it is no SPIFFE bundle')
    if len(keys) > MAX_LISTED_KEYS:
        raise BadBundle(f"{name} lists over {MAX_LISTED_KEYS} keys, which is the limit")
    skipped: list[SkippedKey] = []
    roots: list[x509.Certificate] = []
    jwt_keys: dict[str, PublicKey] = {}
    for number, jwk in enumerate(keys, 1):
        try:
            if jwk.get("use") == "x509-svid" and jwk["kty"] in _ROOT_KEY_TYPES:
                roots.append(_root(jwk))
            elif jwk.get("use") == "jwt-svid" and jwk["kty"] in _KEY_TYPES:
                key, key_id = _public_key(jwk), jwk["kid"]
                if not (isinstance(key_id, str) and key_id) or jwt_keys.setdefault(key_id, key) != key:
                    raise BadBundle('its "kid" is empty, or names another key too')
            else:
                skipped.append(SkippedKey(number, f"{jwk.get('use')!s:.20}", f"{jwk.get('kty')!s:.20}"))
        except (CitadelError, PyJWTError, AttributeError, IndexError, KeyError, *UNREADABLE) as error:
            cause = str(error) if isinstance(error, CitadelError) else "it is incomplete or malformed"
            raise BadBundle(f"key {number} of {name} cannot be used: {cause}") from None
    sequence, hint = _numbers(name, document, ("spiffe_sequence", "spiffe_refresh_hint"))
    refresh_hint = timedelta(seconds=min(hint, _LONGEST_HINT.total_seconds())) if hint else None
    return Bundle(tuple(dict.fromkeys(roots)), jwt_keys, sequence, refresh_hint, tuple(skipped))


def _numbers(name: str, document: dict[str, Any], fields: Iterable[str]) -> Iterable[int | None]:
    for each in fields:
        if (value := document.get(each)) is not None and (type(value) is not int or not 0 <= value < 1 << 64):
            raise BadBundle(f"{each} in {name} is not a whole number")
        yield value


def _root(jwk: dict[str, Any]) -> x509.Certificate:
    certificate = x509.load_der_x509_certificate(base64.b64decode(jwk["x5c"][0], validate=True))
    (root,) = parse_certificates('its "x5c"', certificate.public_bytes(Encoding.PEM))
    return root


def _public_key(jwk: dict[str, Any]) -> PublicKey:
    return check_key(_KEY_TYPES[jwk["kty"]].from_jwk(_public_parameters(jwk)))


def _public_parameters(jwk: Mapping[str, Any]) -> dict[str, Any]:
    return {name: jwk[name] for name in _PUBLIC_PARAMETERS if name in jwk}


def _base64(certificate: x509.Certificate) -> str:
    return base64.b64encode(certificate.public_bytes(Encoding.DER)).decode()
