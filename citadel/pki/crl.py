"""Checks CRLs, and whom they cover, as a proxy would."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.durations import format_time
from citadel.pki.certificates import UNREADABLE, describes, extension, folded, is_self_signed, name_of
from citadel.pki.der import signature_fault

Crls: TypeAlias = tuple[x509.CertificateRevocationList, ...]

_PARTIAL = {
    x509.DeltaCRLIndicator.oid: "is a delta CRL",
    x509.IssuingDistributionPoint.oid: "is limited by an issuing distribution point",
}


def is_from(crl: x509.CertificateRevocationList, issuer: x509.Certificate) -> bool:
    return crl.issuer == issuer.subject and _has_key_of(crl, issuer)


def _has_key_of(crl: x509.CertificateRevocationList, issuer: x509.Certificate) -> bool:
    try:
        return crl.is_signature_valid(issuer.public_key())  # type: ignore[arg-type]
    except UNREADABLE:
        return False


def crl_name(crl: x509.CertificateRevocationList) -> str:
    return f"the CRL of {crl.issuer.rfc4514_string()!r}"


def form_fault(crl: x509.CertificateRevocationList) -> str | None:
    """Says why Envoy would not use this CRL, whoever signed it."""
    fault = _form_fault(crl.public_bytes(Encoding.DER))
    return fault and f"{crl_name(crl)} {fault}"


def webpki_faults(crls: Crls, authorities: Iterable[x509.Certificate]) -> Iterator[str]:
    """Yields what only ztunnel would hold against these CRLs."""
    for crl in crls:
        if not crl.next_update_utc or not len(crl.extensions):
            yield (
                f"{crl_name(crl)} has no extensions or no next update, so ztunnel cannot load it and checks no CRL at "
                "all: ask for a version 2 CRL with a CRL number and a next update"
            )
    for ca in authorities:
        if any(is_from(crl, ca) for crl in crls) and any(crl.issuer == ca.subject for crl in _namesakes(crls, ca)):
            yield (
                f"two CAs named {name_of(ca)} have CRLs, and ztunnel tries only the first of a name: leave out the CRL "
                "of one that is not in use, or ask for a CA with a subject of its own"
            )


def openssl_faults(authorities: Iterable[x509.Certificate]) -> Iterator[str]:
    """Yields a fault for each intermediate that OpenSSL refuses as soon as it checks CRLs, whatever is in them."""
    for ca in authorities:
        if not is_self_signed(ca) and any(point.reasons for point in extension(ca, x509.CRLDistributionPoints) or ()):
            yield (
                f"{name_of(ca)} has a CRL distribution point for only some reasons, so OpenSSL takes no CRL to cover "
                "it: have it reissued without those reasons"
            )


def date_fault(crl: x509.CertificateRevocationList, now: datetime) -> str | None:
    if now < crl.last_update_utc:
        return f"{crl_name(crl)} is not valid until {format_time(crl.last_update_utc)}: wait, or check the clocks"
    if crl.next_update_utc and crl.next_update_utc <= now:
        return f"{crl_name(crl)} expired at {format_time(crl.next_update_utc)}: supply a new one"
    return None


def gaps(
    crls: Crls, authorities: Iterable[x509.Certificate], anchors: Iterable[x509.Certificate] = ()
) -> dict[x509.Certificate, str]:
    """Returns the CAs that these CRLs do not cover, and why. With any CRL, Envoy refuses every peer under those."""
    found = {ca: gap for ca in dict.fromkeys(authorities) if (gap := _gap(crls, ca))}
    for anchor in anchors:
        if not is_self_signed(anchor):
            found[anchor] = (
                f"{name_of(anchor)} is trusted as a root but is not self-signed, so Envoy can find no CRL that covers "
                "it: supply the path up to a self-signed root, with that root's CRL"
            )
    return found


def revoked(crls: Crls, path: tuple[x509.Certificate, ...]) -> list[x509.Certificate]:
    """Returns the certificates of a path that the CRLs list. Envoy looks the root up in its own CRL too."""
    return [
        certificate
        for certificate, issuer in pairwise((*path, *filter(is_self_signed, path[-1:])))
        for crl in crls
        if is_from(crl, issuer) and is_listed(crl, certificate.serial_number)
    ]


def is_listed(crl: x509.CertificateRevocationList, serial: int) -> bool:
    if serial < 0:  # RFC 5280 forbids it, and the library's search refuses it
        return any(entry.serial_number == serial for entry in crl)
    return crl.get_revoked_certificate_by_serial_number(serial) is not None


def entries_of(crl: x509.CertificateRevocationList) -> Mapping[int, datetime]:
    """Returns each listed serial, and when it was revoked."""
    return _entries_of(crl.public_bytes(Encoding.DER))


@lru_cache(maxsize=32)
def _entries_of(der: bytes) -> Mapping[int, datetime]:
    return {entry.serial_number: entry.revocation_date_utc for entry in x509.load_der_x509_crl(der)}


def number_of(crl: x509.CertificateRevocationList) -> int:
    return next((item.value.crl_number for item in crl.extensions if isinstance(item.value, x509.CRLNumber)), 0)


def may_sign_crls(ca: x509.Certificate) -> bool:
    usage = extension(ca, x509.KeyUsage)
    return usage is None or usage.crl_sign


def crls_pem(crls: Iterable[x509.CertificateRevocationList]) -> bytes:
    return b"".join(crl.public_bytes(Encoding.PEM) for crl in crls)


def _gap(crls: Crls, ca: x509.Certificate) -> str | None:
    if not may_sign_crls(ca):
        return f"{name_of(ca)} may not sign CRLs, so Envoy would refuse its peers: have it reissued with cRLSign"
    faults = []
    for crl in crls:
        if is_from(crl, ca):
            if not (fault := form_fault(crl) or _identifier_fault(crl, ca)):
                return _namesake_fault(crls, ca)
            faults.append(fault)
        elif crl.issuer == ca.subject:
            another = f"{crl_name(crl)} is signed with another key: ask for one from the CA that is in use"
            faults.append(form_fault(crl) or another)
    return faults[0] if faults else f"add a CRL signed by {name_of(ca)}"


def _namesakes(crls: Crls, ca: x509.Certificate) -> Iterator[x509.CertificateRevocationList]:
    """Yields the usable CRLs that have a CA's name and another key."""
    named = (crl for crl in crls if folded(crl.issuer) == folded(ca.subject))
    return (crl for crl in named if not _has_key_of(crl, ca) and not form_fault(crl))


def _namesake_fault(crls: Crls, ca: x509.Certificate) -> str | None:
    if all(_identifier_fault(crl, ca) for crl in _namesakes(crls, ca)):
        return None
    return (
        f"two CAs named {name_of(ca)} have CRLs that no key identifier tells apart, so Envoy may check a peer against "
        "the wrong one: ask for CRLs with an authority key identifier, or leave out that of a CA that is not in use"
    )


def _identifier_fault(crl: x509.CertificateRevocationList, ca: x509.Certificate) -> str | None:
    for item in crl.extensions:
        if isinstance(item.value, x509.AuthorityKeyIdentifier) and not describes(item.value, ca):
            return f"{crl_name(crl)} has another certificate's authority key identifier: ask for a new CRL"
    return None


@lru_cache(maxsize=32)  # a replica asks on every pass, and a CRL may have thousands of entries
def _form_fault(der: bytes) -> str | None:
    crl = x509.load_der_x509_crl(der)
    try:
        extensions = [*crl.extensions, *(item for entry in crl for item in entry.extensions)]
    except UNREADABLE:
        return "has an entry that cannot be read: ask for a new CRL"
    for item in extensions:
        if item.oid in _PARTIAL:
            return f"{_PARTIAL[item.oid]}, and Envoy needs a whole one: ask for a full CRL without that extension"
        if item.critical or item.oid == x509.CertificateIssuer.oid:
            return f"has extension {item.oid.dotted_string}, which proxies refuse: ask for a CRL without it"
    return signature_fault(crl)
