"""The strict verdict, for new input: what OpenSSL, Go, Envoy or ztunnel's webpki would hold against a path or a bundle.

`paths.py` finds a path and checks what no CA can do without. A state that is already stored needs only that to sign.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from cryptography import x509

from citadel.pki import profile
from citadel.pki.certificates import (
    extension,
    fingerprint,
    folded,
    key_identifiers_agree,
    name_of,
    same_authority,
)
from citadel.pki.names import allows, describe, host_name, names_in
from citadel.pki.paths import Certificates, InvalidPath, check_constraints
from citadel.pki.signatures import signature_fault


@dataclass(frozen=True, slots=True)
class Fault:
    certificate: x509.Certificate
    text: str
    """The certificate's name, the cause, and what to ask for."""
    only_webpki: bool = False

    @classmethod
    def of(cls, certificate: x509.Certificate, rest: str, only_webpki: bool = False) -> "Fault":
        return cls(certificate, f"{name_of(certificate)} {rest}", only_webpki)


def root_faults(root: x509.Certificate) -> Iterator[Fault]:
    """No verifier checks the signature on a root."""
    yield from _broken(root, profile.RULES)
    yield from _broken(root, profile.WEBPKI_RULES, only_webpki=True)


def path_faults(path: Certificates, trust_domain: str, hosts: Sequence[str] = ()) -> Iterator[Fault]:
    """`path` runs from the signer up to the root. Its leaves name the trust domain, or else `hosts`."""
    try:
        check_constraints(path, trust_domain)
    except InvalidPath as error:
        yield Fault(path[-1], str(error))
    for below, ca in enumerate(path[:-1]):
        yield from _broken(ca, [signature_fault])
        yield from _explicit_policy(ca, below)
        yield from _broken(ca, [profile.critical_in_webpki], only_webpki=True)
    for below, ca in enumerate(path):
        yield from _forbidden_names(ca, path[:below], trust_domain, hosts)
        yield from root_faults(ca)


def link_faults(path: Certificates) -> Iterator[Fault]:
    for child, issuer in pairwise(path):
        if not key_identifiers_agree(child, issuer):
            yield Fault.of(
                child,
                f"has an authority key identifier that does not describe {name_of(issuer)}, so OpenSSL and Envoy pass "
                "that issuer over: have it reissued with only the issuer's key identifier",
            )


def rival_faults(path: Certificates, bundle: Certificates, trust_domain: str, hosts: Sequence[str]) -> Iterator[Fault]:
    """OpenSSL and Envoy take the first certificate that looks like the issuer, and never try another."""
    for position, issuer in enumerate(path):
        child = path[position - 1] if position else None
        for rival in dict.fromkeys((*bundle, *path[position + 1 :])):
            if rival == issuer or not _looks_like(rival, issuer, child):
                continue
            if same_authority(rival, issuer):
                for fault in path_faults((*path[:position], rival), trust_domain, hosts):
                    yield Fault(rival, fault.text, fault.only_webpki)
            else:
                yield _namesakes(rival, issuer, child)


def bundle_faults(bundle: Certificates) -> Iterator[Fault]:
    """The pairs of roots that no authority key identifier could tell apart."""
    by_subject: dict[object, list[x509.Certificate]] = {}
    for root in bundle:
        by_subject.setdefault(folded(root.subject), []).append(root)
    for roots in by_subject.values():
        for one, other in combinations(roots, 2):
            if one.public_key() != other.public_key() and _looks_like(other, one, None):
                yield _namesakes(other, one, None)


def _broken(ca: x509.Certificate, rules: Iterable[profile.Rule], only_webpki: bool = False) -> Iterator[Fault]:
    return (Fault.of(ca, rest, only_webpki) for rule in rules if (rest := rule(ca)))


def _explicit_policy(ca: x509.Certificate, cas_below: int) -> Iterator[Fault]:
    constraints = extension(ca, x509.PolicyConstraints)
    skipped = constraints.require_explicit_policy if constraints else None
    if skipped is not None and skipped <= cas_below + 1:
        yield Fault.of(
            ca,
            "has a policy constraint that requires an explicit policy, which no leaf has, so Go and Envoy refuse "
            "them: have it reissued without requireExplicitPolicy",
        )


def _forbidden_names(
    ca: x509.Certificate, below: Certificates, trust_domain: str, hosts: Sequence[str]
) -> Iterator[Fault]:
    needed: list[tuple[x509.GeneralName, str, str]] = [
        (x509.UniformResourceIdentifier(f"spiffe://{trust_domain}"), "the trust domain", "correct TRUST_DOMAIN"),
        *((host_name(host), "the host name", "use another name for the CA or istiod") for host in hosts),
    ]
    for lower in below:
        fix = f"have {name_of(lower)} reissued with names inside them"
        needed += [(name, "the name", fix) for name in names_in(lower)]
    for name, kind, fix in needed:
        if not allows(ca, name):
            yield Fault.of(ca, f"has name constraints that forbid {kind} {describe(name)}: have them widened, or {fix}")


def _looks_like(rival: x509.Certificate, issuer: x509.Certificate, child: x509.Certificate | None) -> bool:
    """With no `child`, it is a leaf, whose authority key identifier is the issuer's subject key identifier."""
    if folded(rival.subject) != folded(issuer.subject):
        return False
    if child:
        return key_identifiers_agree(child, rival)
    named, own = (extension(ca, x509.SubjectKeyIdentifier) for ca in (issuer, rival))
    return named is None or own is None or named == own


def _namesakes(rival: x509.Certificate, issuer: x509.Certificate, child: x509.Certificate | None) -> Fault:
    if child and not extension(child, x509.AuthorityKeyIdentifier):
        cause, fix = f"{name_of(child)} has no authority key identifier", f"{name_of(child)} reissued with one"
    else:
        cause, fix = "no key identifier tells them apart", "each reissued with its own subject key identifier"
    prints = " and ".join(sorted(fingerprint(ca)[:6] for ca in (rival, issuer)))
    return Fault(
        rival,
        f"two CAs ({prints}) have the same subject, {name_of(issuer)}, and {cause}, so OpenSSL and Envoy would try "
        f"only the first: ask for a CA with a subject of its own, or have {fix}",
    )
