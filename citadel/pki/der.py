"""The bytes of a certificate's fields. Verifiers compare these, where the library shows only what they mean."""

from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

_VERSION_TAG = 0xA0


class Element(NamedTuple):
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
