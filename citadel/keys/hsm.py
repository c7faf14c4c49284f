"""Private keys that stay in an HSM, in the form that `cryptography` signs certificates with."""

import secrets
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from citadel.errors import CannotSign, CitadelError
from citadel.keys.hsm_session import in_session
from citadel.keys.hsm_uri import HsmUri
from citadel.pki.keys import KeyRef, KeyType, PrivateKey, PublicKey, check_key, signature_hash

# isort: split
import pkcs11  # after hsm_session, which says what to install when this is missing
from pkcs11.util.ec import encode_ecdsa_signature, encode_named_curve_parameters
from pkcs11.util.rsa import encode_rsa_public_key

_CURVES = {"P-256": ec.SECP256R1(), "P-384": ec.SECP384R1()}
_SIGN_SECONDS = 3
_GENERATE_SECONDS = 120
_UNUSED_SECONDS = 3600

# A replica that cannot store a new root tries again every second, and must not fill the HSM with keys. So until a
# key has been opened by its reference, which shows that it was stored, it is offered again in place of a new one.
_unused: dict[tuple[HsmUri, KeyType, str], tuple[HsmUri, PublicKey, float]] = {}


class HsmKeys:
    """The `KeyManager` for keys in an HSM."""

    def generate(self, key_store: str, key_type: KeyType, purpose: str = "root") -> tuple[KeyRef, PrivateKey]:
        hsm = HsmUri.parse(key_store).without_key()

        def generate(session: Any) -> tuple[HsmUri, PublicKey, float]:
            made = _unused.get((hsm, key_type, purpose))
            if made is None or time.monotonic() - made[2] > _UNUSED_SECONDS:
                uri = hsm.for_new_key(purpose, secrets.token_bytes(8))
                made = _unused[hsm, key_type, purpose] = uri, _generate(session, uri, key_type), time.monotonic()
            return made

        uri, public_key, _ = in_session(hsm, generate, _GENERATE_SECONDS)
        return KeyRef(uri), _key(uri, public_key)

    def open(self, reference: KeyRef, public_key: PublicKey) -> PrivateKey:
        uri = _key_uri(reference)
        for kind, (unused, _, _) in _unused.copy().items():
            if unused == uri:
                _unused.pop(kind, None)
        return _key(uri, public_key)

    def compare(self, reference: KeyRef, public_key: PublicKey) -> bool:
        uri = _key_uri(reference)
        matches = in_session(uri, lambda session: _matches(session, uri, public_key), _SIGN_SECONDS)
        if matches is False:
            raise _wrong_key(uri)
        return bool(matches)

    def reach(self, key_store: str) -> None:
        in_session(HsmUri.parse(key_store), lambda session: None, seconds=1)

    def destroy(self, reference: KeyRef) -> None:
        uri = _key_uri(reference)

        def destroy(session: Any) -> None:
            for half in list(session.get_objects({pkcs11.Attribute.LABEL: uri.label, pkcs11.Attribute.ID: uri.id})):
                half.destroy()

        in_session(uri, destroy, _SIGN_SECONDS)


def _key_uri(reference: KeyRef) -> HsmUri:
    uri = HsmUri.parse(reference)
    if uri.label is None and uri.id is None:
        raise CitadelError(f"{uri} names no key: add object= or id=")
    return uri


def _matches(session: Any, uri: HsmUri, expected: PublicKey) -> bool | None:
    """Returns None for an EC key that was imported without its public half, which nothing else reveals."""
    if isinstance(expected, rsa.RSAPublicKey):
        private = session.get_key(pkcs11.ObjectClass.PRIVATE_KEY, pkcs11.KeyType.RSA, uri.label, uri.id)
        return int.from_bytes(private[pkcs11.Attribute.MODULUS]) == expected.public_numbers().n
    private = session.get_key(pkcs11.ObjectClass.PRIVATE_KEY, pkcs11.KeyType.EC, uri.label, uri.id)
    # The two halves of a pair share an ID, or else a label.
    name = {"id": private.id} if private.id else {"label": private.label}
    try:
        public = session.get_key(pkcs11.ObjectClass.PUBLIC_KEY, pkcs11.KeyType.EC, **name)
    except (pkcs11.NoSuchKey, pkcs11.MultipleObjectsReturned):
        return None
    point = expected.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
    return bytes(public[pkcs11.Attribute.EC_POINT]).endswith(point)


def _wrong_key(uri: HsmUri) -> CannotSign:
    return CannotSign("signer_invalid", f"{uri} is not the key of the signer's certificate", "name the matching key")


def _generate(session: Any, uri: HsmUri, key_type: KeyType) -> PublicKey:
    common = {
        "store": True,
        "label": uri.label,
        "id": uri.id,
        "capabilities": pkcs11.MechanismFlag.SIGN | pkcs11.MechanismFlag.VERIFY,
        "private_template": {pkcs11.Attribute.SENSITIVE: True, pkcs11.Attribute.EXTRACTABLE: False},
    }
    if key_type in _CURVES:
        curve = {pkcs11.Attribute.EC_PARAMS: encode_named_curve_parameters(_CURVES[key_type].name)}
        pair = session.generate_keypair(pkcs11.KeyType.EC, public_template=curve, **common)
    else:
        pair = session.generate_keypair(pkcs11.KeyType.RSA, int(key_type.removeprefix("RSA-")), **common)
    try:
        return _public_key(pair[0], key_type)
    except Exception:
        # Nothing refers to this pair, so each further attempt would leave one more in the HSM.
        for half in pair:
            with suppress(pkcs11.PKCS11Error):
                half.destroy()
        raise


def _public_key(public: Any, key_type: KeyType) -> PublicKey:
    try:
        if key_type not in _CURVES:
            return check_key(serialization.load_der_public_key(encode_rsa_public_key(public)))
        curve, point = _CURVES[key_type], bytes(public[pkcs11.Attribute.EC_POINT])
        # The standard wraps the point in a DER OCTET STRING, but a module may not. Both forms start with 04.
        size = 1 + 2 * (curve.key_size // 8)
        if len(point) != size:
            point = point.removeprefix(bytes([4, len(point) - 2]))
        return check_key(ec.EllipticCurvePublicKey.from_encoded_point(curve, point))
    except (ValueError, TypeError) as error:
        raise CitadelError(f"the public half of the {key_type} key that it made is unreadable: {error}") from None


def _key(uri: HsmUri, public_key: PublicKey) -> PrivateKey:
    return _RsaKey(uri, public_key) if isinstance(public_key, rsa.RSAPublicKey) else _EcKey(uri, public_key)


class _HsmKey:
    """What EC and RSA keys in an HSM share. They can only sign."""

    def __init__(self, uri: HsmUri, public_key: Any) -> None:
        self._uri = uri
        self._public_key = public_key
        self._found: Any = None

    def public_key(self) -> Any:
        return self._public_key

    @property
    def key_size(self) -> int:
        return int(self._public_key.key_size)

    def _sign(self, data: bytes, key_type: pkcs11.KeyType, mechanism: pkcs11.Mechanism) -> bytes:
        def sign(session: Any) -> bytes:
            if self._found is None or self._found.session is not session:
                self._found = session.get_key(pkcs11.ObjectClass.PRIVATE_KEY, key_type, self._uri.label, self._uri.id)
            return bytes(self._found.sign(data, mechanism=mechanism))

        return in_session(self._uri, sign, _SIGN_SECONDS)

    def _verified(self, signature: bytes, data: bytes, *scheme: object) -> bytes:
        """Verifies a signature, as a name can come to mean another key, and a faulty RSA one gives the key away."""
        try:
            self._public_key.verify(signature, data, *scheme)
        except InvalidSignature:
            raise _wrong_key(self._uri) from None
        return signature

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CitadelError(f"{self._uri} only signs: the key never leaves its HSM")

    private_numbers = private_bytes = exchange = decrypt = _refuse

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _EcKey(_HsmKey, ec.EllipticCurvePrivateKey):
    @property
    def curve(self) -> ec.EllipticCurve:
        curve: ec.EllipticCurve = self._public_key.curve
        return curve

    def sign(self, data: Any, signature_algorithm: ec.EllipticCurveSignatureAlgorithm) -> bytes:
        # Raw ECDSA is the one mechanism that every HSM has.
        digest = hashes.Hash(signature_hash(self))
        digest.update(data)
        raw = self._sign(digest.finalize(), pkcs11.KeyType.EC, pkcs11.Mechanism.ECDSA)
        return self._verified(encode_ecdsa_signature(raw), data, signature_algorithm)


class _RsaKey(_HsmKey, rsa.RSAPrivateKey):
    def sign(self, data: Any, padding: object, algorithm: object) -> bytes:
        mechanism = pkcs11.Mechanism.SHA256_RSA_PKCS  # what `signature_hash` always picks for RSA
        return self._verified(self._sign(data, pkcs11.KeyType.RSA, mechanism), data, padding, algorithm)
