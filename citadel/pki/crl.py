"""Revocation lists are supplied by the operator and passed on. Citadel only checks whom they cover."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.pki.keys import check_key

Crls: TypeAlias = tuple[x509.CertificateRevocationList, ...]


def is_from(crl: x509.CertificateRevocationList, issuer: x509.Certificate) -> bool:
    return crl.issuer == issuer.subject and crl.is_signature_valid(check_key(issuer.public_key()))


def uncovered(crls: Crls, authorities: Iterable[x509.Certificate]) -> list[x509.Certificate]:
    """Once Envoy has any CRL, it refuses every peer whose path holds one of these."""
    return [ca for ca in dict.fromkeys(authorities) if not any(is_from(crl, ca) for crl in crls)]


def revoked(crls: Crls, path: tuple[x509.Certificate, ...]) -> list[x509.Certificate]:
    return [
        certificate
        for certificate, issuer in pairwise(path)
        for crl in crls
        if is_from(crl, issuer) and is_listed(crl, certificate.serial_number)
    ]


def is_listed(crl: x509.CertificateRevocationList, serial: int) -> bool:
    if serial < 0:  # RFC 5280 forbids it, and the library's search refuses it
        return any(entry.serial_number == serial for entry in crl)
    return crl.get_revoked_certificate_by_serial_number(serial) is not None


def crls_pem(crls: Iterable[x509.CertificateRevocationList]) -> bytes:
    return b"".join(crl.public_bytes(Encoding.PEM) for crl in crls)
