"""Small questions about one certificate."""

from collections.abc import Iterable
from datetime import datetime
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

_Extension = TypeVar("_Extension", bound=x509.ExtensionType)


def extension(certificate: x509.Certificate, kind: type[_Extension]) -> _Extension | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def same_authority(one: x509.Certificate, other: x509.Certificate) -> bool:
    """True of a root, its renewals and its cross-certificates: what one signed, each verifies."""
    return one.subject == other.subject and one.public_key() == other.public_key()


def earliest_expiry(certificates: Iterable[x509.Certificate]) -> datetime:
    return min(certificate.not_valid_after_utc for certificate in certificates)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def name_of(certificate: x509.Certificate) -> str:
    """For messages. Quoted, because whoever made the certificate chose the text."""
    return repr(certificate.subject.rfc4514_string() or "the leaf")


def label_of(certificate: x509.Certificate) -> str:
    """For timelines: short, yet telling a renewal or a namesake apart."""
    common_names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    name = common_names[0].value if common_names else certificate.subject.rfc4514_string()
    return f"{name!s} [{fingerprint(certificate)[:6]}]"


def certificates_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
