"""The certificates that another CA sent back for a CSR, read into the same checked value as CA files."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from cryptography import x509

from citadel.pki.assembly import Names, cautions, crosses_in, find_path
from citadel.pki.authority import Authority
from citadel.pki.certificates import is_self_signed, name_of
from citadel.pki.keys import KeyRef, key_id
from citadel.pki.material import Material
from citadel.pki.paths import Certificates
from citadel.pki.pem import BadFile, PartialRead


class SourcedCertificates(NamedTuple):
    """Certificates, and what messages call the place that they came from."""

    name: str
    certificates: Certificates


def read_answer(
    answer: SourcedCertificates,
    roots: SourcedCertificates,
    csr: x509.CertificateSigningRequest,
    key: KeyRef,
    trust_domain: str,
    now: datetime,
) -> Material:
    """Finds the certificate for the CSR's key, and its path to one of `roots`, which alone is then trusted."""
    signer = _signer(answer, csr)
    sources: Mapping[x509.Certificate, str] = {
        certificate: place.name for place in (roots, answer) for certificate in place.certificates
    }
    names = Names(answer.name, roots.name)
    found = find_path(
        signer, answer.certificates, PartialRead(roots.certificates, ()), sources, names, trust_domain, now
    )
    authority = Authority(found.path, (found.root,))
    warnings, crosses = (
        cautions(authority, answer.certificates, trust_domain),
        crosses_in(answer.certificates, authority),
    )
    return Material(authority, key, warnings=warnings, sources=sources, crosses=crosses)


def roots_in(answer: SourcedCertificates) -> SourcedCertificates:
    return SourcedCertificates(answer.name, tuple(filter(is_self_signed, answer.certificates)))


def _signer(answer: SourcedCertificates, csr: x509.CertificateSigningRequest) -> x509.Certificate:
    wanted = key_id(csr.public_key())
    matching = [each for each in answer.certificates if key_id(each.public_key()) == wanted]
    if len(matching) > 1:
        raise BadFile(f"{answer.name} holds {len(matching)} certificates for the request's key: keep only one")
    if matching:
        return matching[0]
    issuers = {each.issuer for each in answer.certificates}
    lowest = [each for each in answer.certificates if each.subject not in issuers] or answer.certificates
    found = "".join(f"{name_of(each)} is for key {key_id(each.public_key())[:16]}, but " for each in lowest[:1])
    raise BadFile(
        f"{answer.name} holds no certificate for the pending key: {found}the request for "
        f"{csr.subject.rfc4514_string()!r} has key {wanted[:16]}; have that request signed"
    )
