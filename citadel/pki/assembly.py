"""Finds a signer's path among loose certificates. CA files and another CA's answer are both judged here."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from cryptography import x509

from citadel.pki.authority import Authority
from citadel.pki.certificates import is_self_signed, name_of, same_authority
from citadel.pki.keys import UnsupportedKey, check_key
from citadel.pki.paths import Certificates, InvalidPath, NoPath, check_ca, signer_path
from citadel.pki.pem import BadFile, PartialRead
from citadel.pki.verdict import explain_gap, path_faults


class Names(NamedTuple):
    """What messages call all the certificates together, and the place for roots."""

    whole: str
    roots: str


def find_path(
    signer: x509.Certificate,
    chain: Certificates,
    roots: PartialRead,
    sources: Mapping[x509.Certificate, str],
    names: Names,
    trust_domain: str,
    now: datetime,
) -> Authority:
    """Returns the signer with its path and all of `roots`. Dates only choose between paths, and are not checked."""
    try:
        check_ca(signer)
        # The root file may hold intermediates too. They are anchors only if the path reaches no true root.
        listed = _with_renewal(roots.certificates, signer)
        links = (*chain, *listed)
        try:
            path = _path(signer, links, tuple(filter(is_self_signed, listed)), trust_domain, now)
        except InvalidPath:
            path = _path(signer, links, listed, trust_domain, now)
    except InvalidPath as error:
        problem = f"{names.whole}: {error}"
        if isinstance(error, NoPath):
            problem = f"{sources[error.highest]}: {explain_gap(error.highest, list(sources), names.roots)}"
            if roots.damage:  # What is missing may be in the damaged part, so the only advice is to mend that.
                problem = problem.rpartition(": ")[0]
        raise BadFile("; ".join([problem, *roots.damage])) from None
    for certificate in path:
        try:
            check_key(certificate.public_key())
        except UnsupportedKey as error:
            raise BadFile(f"{sources[certificate]}: in {name_of(certificate)}, {error}") from None
    return Authority(path, listed)


def cautions(authority: Authority, chain: Certificates, trust_domain: str) -> tuple[str, ...]:
    """Returns what an operator should know about certificates that can be used."""
    only_webpki = (fault.text for fault in path_faults(authority.path, trust_domain) if fault.only_webpki)
    others = tuple(each for each in chain if each not in crosses_in(chain, authority))
    return (*_warnings(authority.path, others, authority.roots), *only_webpki)


def crosses_in(chain: Certificates, authority: Authority) -> Certificates:
    """Returns the certificates that other CAs have signed for the root's name and key."""
    root = authority.root
    return tuple(each for each in chain if each != root and same_authority(each, root) and not is_self_signed(each))


def _with_renewal(roots: Certificates, signer: x509.Certificate) -> Certificates:
    """A renewed root replaces the older copy of itself that was left in the root file."""

    def superseded(root: x509.Certificate) -> bool:
        return root.public_key() == signer.public_key() and root.not_valid_after_utc < signer.not_valid_after_utc

    if not is_self_signed(signer):
        return roots
    return tuple(dict.fromkeys(signer if superseded(root) else root for root in roots))


def _path(
    signer: x509.Certificate, chain: Certificates, roots: Certificates, trust_domain: str, now: datetime
) -> Certificates:
    links = [link for link in dict.fromkeys(chain) if not is_self_signed(link)]
    try:
        return signer_path(signer, links, roots, trust_domain, now)
    except InvalidPath:
        return signer_path(signer, links, roots, trust_domain, None)


def _warnings(path: Certificates, chain: Certificates, roots: Certificates) -> tuple[str, ...]:
    warnings = [
        f"{name_of(certificate)} is not on the path from the signer to its root, and is left out"
        for certificate in dict.fromkeys(chain)
        if certificate not in (*path, *roots) and not is_self_signed(certificate)
    ]
    for root in roots:
        try:
            check_ca(root)
        except InvalidPath:
            warnings.append(f"{name_of(root)} is among the roots, but cannot be a CA for workloads: remove it")
    if not is_self_signed(path[-1]):
        warnings.append(
            f"{name_of(path[-1])} is trusted as a root but is not self-signed, which OpenSSL accepts only with "
            "-partial_chain: supply the path up to a self-signed root"
        )
    return tuple(warnings)
