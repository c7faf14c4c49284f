"""Finds a certificate path, and checks what every path needs. New input must also pass `verdict.py`.

The verifier in `cryptography` refuses URI name constraints, which SPIFFE allows. It also needs a finished leaf and
answers for one instant, while rotation asks for how long every leaf of a signer will verify.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage
from cryptography.x509.oid import ExtensionOID

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.certificates import (
    UNREADABLE,
    earliest_expiry,
    extension,
    is_self_signed,
    is_signed_by,
    name_of,
    same_authority,
)

Certificates: TypeAlias = tuple[x509.Certificate, ...]

MAX_INTERMEDIATES = 6  # the most that ztunnel's verifier follows
_UNDERSTOOD = {
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.CERTIFICATE_POLICIES,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.INHIBIT_ANY_POLICY,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.NAME_CONSTRAINTS,
    ExtensionOID.POLICY_CONSTRAINTS,
    ExtensionOID.POLICY_MAPPINGS,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
}


# The library prints this on each look at a serial number below 1. `check_ca` has the last word on those.
warnings.filterwarnings("ignore", "Parsed a serial number which wasn't positive")


class InvalidPath(CitadelError):
    """A certificate does not verify. The message says why."""


class NoPath(InvalidPath):
    """No chain of issuers leads from a certificate to a root."""

    def __init__(self, highest: x509.Certificate) -> None:
        super().__init__(
            f"{name_of(highest)} was issued by {highest.issuer.rfc4514_string()!r}, which is not among the roots or in "
            "the chain, or does not verify it"
        )
        self.highest = highest
        """The certificate at which the path stops."""


def verify_leaf(
    leaf: x509.Certificate,
    chain: Sequence[x509.Certificate],
    roots: Sequence[x509.Certificate],
    trust_domain: str,
    now: datetime,
) -> Certificates:
    """Returns the CAs from the leaf's issuer up to a root, on the valid path that lasts longest."""
    check_dates([leaf], now)
    constraints = extension(leaf, x509.BasicConstraints)
    if constraints and constraints.ca:
        raise InvalidPath(f"{name_of(leaf)} is a CA certificate, not a workload's")
    return _best_path(leaf, partial(_issued_by, leaf), chain, roots, trust_domain, now)


def signer_path(
    signer: x509.Certificate,
    chain: Sequence[x509.Certificate],
    roots: Sequence[x509.Certificate],
    trust_domain: str,
    now: datetime | None,
) -> Certificates:
    """Returns the path for any leaf that `signer` signs and that is sent with `chain`. No `now` ignores dates."""

    def stands_for_signer(issuer: x509.Certificate) -> bool:
        named = extension(signer, x509.SubjectKeyIdentifier)
        own = extension(issuer, x509.SubjectKeyIdentifier)
        return same_authority(issuer, signer) and (named is None or own is None or named == own)

    return _best_path(signer, stands_for_signer, chain, roots, trust_domain, now)


@lru_cache(maxsize=256)
def issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Says whether `issuer` issued the certificate. It is cached for CAs: leaves would only crowd them out."""
    return _issued_by(certificate, issuer)


def _issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    # OpenSSL passes over an issuer that the authority key identifier does not describe, whatever the signature says.
    named = extension(certificate, x509.AuthorityKeyIdentifier)
    own = extension(issuer, x509.SubjectKeyIdentifier)
    if named and own and named.key_identifier not in (None, own.key_identifier):
        return False
    if named and named.authority_cert_serial_number not in (None, issuer.serial_number):
        return False
    return is_signed_by(certificate, issuer)


def check_dates(certificates: Sequence[x509.Certificate], now: datetime) -> None:
    for certificate in certificates:
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if now < start:
            raise InvalidPath(
                f"{name_of(certificate)} is not valid until {format_time(start)}, and it is now {format_time(now)}: "
                "wait until then, or check the clocks"
            )
        if now >= end:
            raise InvalidPath(f"{name_of(certificate)} expired at {format_time(end)}: replace it")


def check_constraints(path: Sequence[x509.Certificate], trust_domain: str) -> None:
    """Checks the constraints of a path that runs from the CA that signs leaves up to the root."""
    if len(path) - 1 > MAX_INTERMEDIATES:
        raise InvalidPath(f"the chain has over {MAX_INTERMEDIATES} intermediates: use a shorter one")
    for below, certificate in enumerate(path):
        check_ca(certificate, below)
        _check_names(certificate, trust_domain)
    for certificate in path[:-1]:
        _check_hash(certificate)
        if certificate.version is x509.Version.v1:
            raise InvalidPath(f"{name_of(certificate)} is of version 1, which only a root may be: have it reissued")


def check_ca(certificate: x509.Certificate, cas_below: int = 0) -> None:
    name = name_of(certificate)
    constraints = extension(certificate, x509.BasicConstraints)
    key_usage = extension(certificate, x509.KeyUsage)
    # Version 1 has no extensions in which to say that it is a CA. Verifiers take such a root for one.
    is_ca = constraints.ca if constraints else certificate.version is x509.Version.v1 and is_self_signed(certificate)
    if not is_ca or (key_usage and not key_usage.key_cert_sign):
        raise InvalidPath(f"{name} may not sign other certificates: use one with CA:TRUE and keyCertSign")
    if constraints and constraints.path_length is not None and constraints.path_length < cas_below:
        raise InvalidPath(
            f"{name} has path length {constraints.path_length}, but {cas_below} CAs would be below it: "
            "have it reissued with a greater one, or use a shorter chain"
        )
    if certificate.serial_number < 0:
        raise InvalidPath(f"{name} has a negative serial number, which Go programs refuse: reissue it")
    usages = extension(certificate, x509.ExtendedKeyUsage)
    if usages is not None and not {Usage.SERVER_AUTH, Usage.CLIENT_AUTH} <= set(usages):
        raise InvalidPath(f"{name} limits extended key usage: reissue it with serverAuth and clientAuth, or with none")
    for item in certificate.extensions:
        if item.critical and item.oid not in _UNDERSTOOD:
            raise InvalidPath(f"{name} has critical extension {item.oid.dotted_string}: reissue it without that")


def _uri_constraints(certificate: x509.Certificate) -> tuple[list[str], list[str]]:
    """Returns the permitted and the excluded hosts."""

    def hosts(subtrees: list[x509.GeneralName] | None) -> list[str]:
        return [name.value for name in subtrees or () if isinstance(name, x509.UniformResourceIdentifier)]

    constraints = extension(certificate, x509.NameConstraints)
    return (hosts(constraints.permitted_subtrees), hosts(constraints.excluded_subtrees)) if constraints else ([], [])


def _check_hash(certificate: x509.Certificate) -> None:
    try:
        algorithm = certificate.signature_hash_algorithm
    except UNREADABLE:
        raise InvalidPath(f"{name_of(certificate)} has an unknown kind of signature: reissue it with SHA-256") from None
    if isinstance(algorithm, hashes.SHA1 | hashes.MD5):
        raise InvalidPath(f"{name_of(certificate)} is signed with SHA-1 or MD5: reissue it with SHA-256")


def _check_names(certificate: x509.Certificate, trust_domain: str) -> None:
    def covers(host: str) -> bool:
        return trust_domain.endswith(host.lower()) if host.startswith(".") else trust_domain == host.lower()

    permitted, excluded = _uri_constraints(certificate)
    if (permitted and not any(map(covers, permitted))) or any(map(covers, excluded)):
        raise InvalidPath(
            f"{name_of(certificate)} has URI name constraints (permitted {permitted}, excluded {excluded}) that do not "
            f"cover the trust domain {trust_domain!r}: reissue it, or correct TRUST_DOMAIN"
        )


def _best_path(
    start: x509.Certificate,
    is_first: Callable[[x509.Certificate], bool],
    chain: Sequence[x509.Certificate],
    roots: Sequence[x509.Certificate],
    trust_domain: str,
    now: datetime | None,
) -> Certificates:
    highest = start

    def extend(path: Certificates, is_next: Callable[[x509.Certificate], bool]) -> Iterator[Certificates]:
        nonlocal highest
        yield from ((*path, root) for root in roots if is_next(root))
        for link in chain:
            if (
                len(path) <= MAX_INTERMEDIATES
                and not any(same_authority(link, seen) for seen in path)
                and is_next(link)
            ):
                highest = link
                yield from extend((*path, link), partial(issued_by, link))

    valid, problems = [], []
    for path in extend((), is_first):
        try:
            check_constraints(path, trust_domain)
            if now:
                check_dates(path, now)
            valid.append(path)
        except InvalidPath as problem:
            problems.append(problem)
    if valid:
        return max(valid, key=earliest_expiry)
    if problems:
        raise problems[0]
    raise NoPath(highest)
