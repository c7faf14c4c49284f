"""Reads a certificate's fields and signature algorithm as bytes, which verifiers compare and the library hides."""

from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import SignatureAlgorithmOID

_VERSION_TAG = 0xA0
_PSS = (
    "304106092a864886f70d01010a3034a00f300d06096086480165030402{hash}0500"
    "a11c301a06092a864886f70d010108300d06096086480165030402{hash}0500a2030201{salt}"
)
# Whole algorithm identifiers, as Go and webpki match the parameters too. Each line has SHA-256, SHA-384 and SHA-512.
_ACCEPTED = {
    *(f"300a06082a8648ce3d0403{last}" for last in ("02", "03", "04")),  # ECDSA
    *(f"300d06092a864886f70d0101{last}0500" for last in ("0b", "0c", "0d")),  # RSA PKCS#1 v1.5
    *(f"300b06092a864886f70d0101{last}" for last in ("0b", "0c", "0d")),  # the same, without its NULL parameter
    *(_PSS.format(hash=last, salt=salt) for last, salt in (("01", "20"), ("02", "30"), ("03", "40"))),  # RSA-PSS
    "300506032b6570",  # Ed25519
}


class Element(NamedTuple):
    """One DER value: its tag, its content and its whole encoding."""

    tag: int
    content: bytes
    der: bytes

    @property
    def children(self) -> list["Element"]:
        return elements(self.content)


class Fields(NamedTuple):
    """The part of a certificate that is signed, from the algorithm on."""

    algorithm: Element
    issuer: Element
    validity: Element
    subject: Element
    key: Element
    optional: dict[int, Element]
    """By tag: the unique identifiers and the extensions."""


def elements(der: bytes) -> list[Element]:
    """Splits DER values that lie end to end. Raises ValueError if the last is cut off."""
    found, start = [], 0
    while start < len(der):
        tag, length = der[start : start + 2]
        body = start + 2
        if length & 0x80:
            body += length & 0x7F
            length = int.from_bytes(der[start + 2 : body])
        end = body + length
        if end > len(der):
            raise ValueError("a DER value is cut off")
        found.append(Element(tag, der[body:end], der[start:end]))
        start = end
    return found


def fields_of(der: bytes) -> Fields:
    signed, _, _ = elements(der)[0].children
    parts = [part for part in signed.children if part.tag != _VERSION_TAG]
    _, algorithm, issuer, validity, subject, key, *optional = parts
    return Fields(algorithm, issuer, validity, subject, key, {part.tag: part for part in optional})


def fields(certificate: x509.Certificate) -> Fields:
    return fields_of(certificate.public_bytes(Encoding.DER))


def signature_algorithm(signed: x509.Certificate | x509.CertificateRevocationList) -> bytes:
    return elements(signed.public_bytes(Encoding.DER))[0].children[1].der


def extension_value(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> bytes:
    position = [item.oid for item in certificate.extensions].index(oid)
    return fields(certificate).optional[0xA3].children[0].children[position].children[-1].content


def signature_fault(signed: x509.Certificate | x509.CertificateRevocationList) -> str | None:
    """Returns what is wrong with the signature's algorithm, or None if every verifier accepts it."""
    if signature_algorithm(signed).hex() in _ACCEPTED:
        return None
    try:
        digest = signed.signature_hash_algorithm
    except (UnsupportedAlgorithm, ValueError):
        digest = None
    if digest and digest.name not in ("sha256", "sha384", "sha512"):
        kind = digest.name.upper().replace("SHA", "SHA-").replace("-3-", "3-")
    elif signed.signature_algorithm_oid == SignatureAlgorithmOID.RSASSA_PSS:
        return (
            "is signed with RSA-PSS parameters that Go and Envoy refuse: have it signed with SHA-256, MGF1 with "
            "SHA-256 and a salt as long as the hash, or with PKCS#1 v1.5"
        )
    else:
        kind = f"algorithm {signed.signature_algorithm_oid.dotted_string}"
    return f"is signed with {kind}, which not every proxy accepts: have it signed with RSA or ECDSA and SHA-256"
