"""Private keys that stay in a PKCS#11 token, in the form that `cryptography` signs certificates with."""

import secrets
from dataclasses import replace
from typing import Any, NoReturn, Self

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from citadel.errors import CitadelError
from citadel.pki.keys import KeyType, PrivateKey, PublicKey, check_key, signature_hash
from citadel.trust.token_session import token_session
from citadel.trust.token_uri import TokenUri

# isort: split
import pkcs11  # after token_session, which says what to install when this is missing
from pkcs11.util.ec import encode_ec_public_key, encode_ecdsa_signature, encode_named_curve_parameters
from pkcs11.util.rsa import encode_rsa_public_key

_CURVES = {"P-256": "secp256r1", "P-384": "secp384r1"}


def token_key(reference: str, public_key: PublicKey) -> PrivateKey:
    uri = TokenUri.parse(reference)
    if uri.label is None and uri.id is None:
        raise CitadelError(f"{uri} names no key: add object= or id=")
    return _RsaKey(uri, public_key) if isinstance(public_key, rsa.RSAPublicKey) else _EcKey(uri, public_key)


def generate_token_key(key_store: str, key_type: KeyType) -> tuple[str, PrivateKey]:
    key_id = secrets.token_bytes(8)
    uri = replace(TokenUri.parse(key_store), label=f"citadel-root-{key_id.hex()}", id=key_id)
    common = {
        "store": True,
        "label": uri.label,
        "id": key_id,
        "capabilities": pkcs11.MechanismFlag.SIGN | pkcs11.MechanismFlag.VERIFY,
        "private_template": {pkcs11.Attribute.SENSITIVE: True, pkcs11.Attribute.EXTRACTABLE: False},
    }
    with token_session(uri) as session:
        if key_type in _CURVES:
            curve = {pkcs11.Attribute.EC_PARAMS: encode_named_curve_parameters(_CURVES[key_type])}
            public, _ = session.generate_keypair(pkcs11.KeyType.EC, public_template=curve, **common)
            der = encode_ec_public_key(public)
        else:
            public, _ = session.generate_keypair(pkcs11.KeyType.RSA, int(key_type.removeprefix("RSA-")), **common)
            der = encode_rsa_public_key(public)
    return str(uri), token_key(str(uri), check_key(serialization.load_der_public_key(der)))


class _TokenKey:
    """What both kinds share. Only signing is possible."""

    def __init__(self, uri: TokenUri, public_key: Any) -> None:
        self._uri = uri
        self._public_key = public_key
        self._found: Any = None

    def public_key(self) -> Any:
        return self._public_key

    @property
    def key_size(self) -> int:
        return int(self._public_key.key_size)

    def _sign(self, data: bytes, mechanism: pkcs11.Mechanism) -> bytes:
        with token_session(self._uri) as session:
            if self._found is None or self._found.session is not session:
                self._found = session.get_key(pkcs11.ObjectClass.PRIVATE_KEY, label=self._uri.label, id=self._uri.id)
            return bytes(self._found.sign(data, mechanism=mechanism))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CitadelError(f"{self._uri} only signs: the key never leaves its token")

    private_numbers = private_bytes = exchange = decrypt = _refuse

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _EcKey(_TokenKey, ec.EllipticCurvePrivateKey):
    @property
    def curve(self) -> ec.EllipticCurve:
        curve: ec.EllipticCurve = self._public_key.curve
        return curve

    def sign(self, data: Any, signature_algorithm: ec.EllipticCurveSignatureAlgorithm) -> bytes:
        # Raw ECDSA is the one mechanism that every token has.
        digest = hashes.Hash(signature_hash(self))
        digest.update(data)
        return encode_ecdsa_signature(self._sign(digest.finalize(), pkcs11.Mechanism.ECDSA))


class _RsaKey(_TokenKey, rsa.RSAPrivateKey):
    def sign(self, data: bytes, padding: object, algorithm: object) -> bytes:
        return self._sign(data, pkcs11.Mechanism.SHA256_RSA_PKCS)  # what `signature_hash` always picks for RSA
