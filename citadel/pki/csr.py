"""A certificate request gives a public key and proof of holding it. The identity never comes from here."""

from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.errors import InvalidRequest
from citadel.pki.certificates import UNREADABLE
from citadel.pki.keys import PrivateKey, PublicKey, UnsupportedKey, check_key, signature_hash

MAX_CSR_BYTES = 16 * 1024


@dataclass(frozen=True, slots=True)
class VerifiedCsr:
    """The public key of a request whose signature has been verified."""

    public_key: PublicKey
    wants_common_name: bool = False
    uris: tuple[str, ...] = ()
    """What the caller thought it would be named. For the audit line only."""


def verify_csr(text: str) -> VerifiedCsr:
    data = text.encode(errors="replace")
    if len(data) > MAX_CSR_BYTES:
        raise InvalidRequest("csr_too_large", "the CSR is over the limit of 16 KiB", "leave out its extensions")
    try:
        csr = x509.load_pem_x509_csr(data)
        # The key is checked first: verifying with an enormous one is itself costly.
        key = check_key(csr.public_key())
        signed = csr.is_signature_valid
        wants_common_name = bool(csr.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))
    except UnsupportedKey as error:
        raise InvalidRequest("csr_key", str(error)) from None
    except UNREADABLE:
        raise InvalidRequest("csr_malformed", "the CSR cannot be parsed", "send one PEM PKCS#10 request") from None
    if not signed:
        raise InvalidRequest("csr_signature", "the CSR's signature is wrong", "sign it with the key that it holds")
    return VerifiedCsr(key, wants_common_name, _requested_uris(csr))


def make_csr(key: PrivateKey) -> str:
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, signature_hash(key))
    return request.public_bytes(Encoding.PEM).decode()


def _requested_uris(csr: x509.CertificateSigningRequest) -> tuple[str, ...]:
    try:
        names = csr.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (x509.ExtensionNotFound, *UNREADABLE):
        return ()
    return tuple(names.get_values_for_type(x509.UniformResourceIdentifier))
