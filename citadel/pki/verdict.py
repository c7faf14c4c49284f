"""Judges new input strictly: what OpenSSL, Go, Envoy or ztunnel's webpki would hold against a path or a bundle.

`paths.py` finds a path and checks what no CA can do without. A state that is already stored needs only that.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import chain, pairwise

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.durations import format_time
from citadel.pki import ca_rules, der
from citadel.pki.certificates import (
    earliest_expiry,
    extension,
    fingerprint,
    folded,
    is_self_signed,
    is_signed_by,
    key_identifiers_agree,
    name_of,
    same_authority,
)
from citadel.pki.der import signature_fault
from citadel.pki.names import allows, describe, host_name, names_in
from citadel.pki.paths import MAX_INTERMEDIATES, Certificates, InvalidPath, check_constraints, issued_by

# Clients bound a handshake, OpenSSL at 100 KiB. The state bounds it more, as each of up to 24 epochs holds its chain.
MAX_CHAIN_BYTES = 16 * 1024


@dataclass(frozen=True, slots=True)
class Fault:
    """One thing that a verifier would hold against a certificate."""

    certificate: x509.Certificate
    text: str
    """The certificate's name, the cause, and what to ask for."""
    only_webpki: bool = False

    @classmethod
    def of(cls, certificate: x509.Certificate, rest: str, only_webpki: bool = False) -> "Fault":
        return cls(certificate, f"{name_of(certificate)} {rest}", only_webpki)


@lru_cache(maxsize=512)  # a replica judges refused input again on every pass
def root_faults(root: x509.Certificate) -> tuple[Fault, ...]:
    """Returns the faults of a root. Its signature is not judged, as no verifier checks it."""
    return (*_broken(root, ca_rules.RULES), *_broken(root, ca_rules.WEBPKI_RULES, only_webpki=True))


def path_faults(path: Certificates, trust_domain: str, hosts: Sequence[str] = ()) -> Iterator[Fault]:
    """Yields the faults of a path from a signer up to a root. Its leaves name the trust domain, or else `hosts`."""
    try:
        check_constraints(path, trust_domain)
    except InvalidPath as error:
        yield Fault(path[-1], str(error))
    for below, ca in enumerate(path[:-1]):
        yield from _broken(ca, [signature_fault])
        yield from _explicit_policy(ca, below)
        yield from _broken(ca, [ca_rules.critical_in_webpki], only_webpki=True)
    for below, ca in enumerate(path):
        yield from _forbidden_names(ca, path[:below], trust_domain, hosts)
        yield from root_faults(ca)


def size_faults(certificates: Certificates) -> Iterator[Fault]:
    """Yields a fault if a root, or the certificates that go with each leaf, are too large. It blames the largest."""
    sizes = {ca: len(ca.public_bytes(Encoding.DER)) for ca in certificates}
    if (total := sum(sizes.values())) > MAX_CHAIN_BYTES:
        extent = f"takes {total} bytes{' with the rest of its chain' if len(sizes) > 1 else ''}"
        yield Fault.of(
            max(sizes, key=sizes.__getitem__),
            f"{extent}, over the limit of {MAX_CHAIN_BYTES // 1024} KiB: have it reissued with fewer extensions",
        )


def usage_faults(sent: Certificates) -> Iterator[Fault]:
    """Yields a fault for each certificate that goes with a leaf, and that proxies take but SPIFFE libraries do not."""
    for ca in sent:
        if not extension(ca, x509.KeyUsage):
            yield Fault.of(
                ca,
                "has no key usage, so a workload with a SPIFFE library cannot load its own SVID: "
                "have it reissued with keyCertSign and cRLSign",
            )


def link_faults(path: Certificates) -> Iterator[Fault]:
    for child, issuer in pairwise(path):
        if not key_identifiers_agree(child, issuer):
            yield Fault.of(
                child,
                f"has an authority key identifier that does not describe {name_of(issuer)}, so OpenSSL and Envoy pass "
                "that issuer over: have it reissued with only the issuer's key identifier",
            )


def rival_faults(path: Certificates, bundle: Certificates, trust_domain: str, hosts: Sequence[str]) -> Iterator[Fault]:
    """Yields faults from look-alike issuers. OpenSSL and Envoy take the first that fits, and never try another."""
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


def stale_copies(path: Certificates, bundle: Certificates, now: datetime) -> Iterator[Fault]:
    """Yields faults from out-of-date copies of a CA. Envoy takes the first among the roots, whatever its dates."""
    for root in bundle:
        valid = root.not_valid_before_utc <= now < root.not_valid_after_utc
        if not valid and root not in path and any(same_authority(root, ca) for ca in path):
            yield Fault.of(
                root,
                f"has a second copy among the roots ({fingerprint(root)[:6]}) that has expired or not begun, and Envoy "
                "may try only that one: remove it",
            )


def ending_copies(path: Certificates, bundle: Certificates, now: datetime, until: datetime) -> Iterator[Fault]:
    """Yields faults from copies of a CA that will be stale before `until`, while the path is still valid."""
    for root in bundle:
        end = root.not_valid_after_utc
        if now < end < min(until, earliest_expiry(path)) and any(same_authority(root, ca) for ca in path):
            yield Fault.of(
                root,
                f"has a second copy among the roots ({fingerprint(root)[:6]}) that expires at {format_time(end)}, and "
                "Envoy may try only that one even then: remove it",
            )


def stranded_intermediates(paths: Sequence[Certificates], bundle: Certificates) -> Iterator[Fault]:
    """Yields faults from intermediates among the roots. From such a one on, verifiers ignore the peer's chain."""
    anchors = [path[-1] for path in paths]
    for root in bundle:
        if is_self_signed(root) or root in anchors or not any(same_authority(root, ca) for ca in chain(*paths)):
            continue
        if not any(issued_by(root, other) for other in bundle):
            yield Fault.of(
                root,
                "is an intermediate, and is among the roots without its issuer, so OpenSSL refuses its leaves, as does "
                "Envoy once it has CRLs: take it out of the roots",
            )


def bundle_faults(bundle: Certificates) -> Iterator[Fault]:
    """Yields a fault for each pair of roots that no authority key identifier could tell apart."""
    seen: dict[object, dict[object, x509.Certificate]] = {}
    for root in bundle:
        by_identifier = seen.setdefault(folded(root.subject), {})
        own = extension(root, x509.SubjectKeyIdentifier)
        alike = [by_identifier.get(own), by_identifier.get(None)] if own else list(by_identifier.values())
        for other in alike:
            if other and other.public_key() != root.public_key():
                yield _namesakes(root, other, None)
                break
        by_identifier[own] = root


def _broken(ca: x509.Certificate, rules: Iterable[ca_rules.Rule], only_webpki: bool = False) -> Iterator[Fault]:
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
        if allows(ca, name):
            continue
        if isinstance(name, x509.IPAddress):
            cause = f"has IP constraints, under which Envoy and gRPC refuse any address, such as {describe(name)}"
            yield Fault.of(ca, f"{cause}: have it reissued without them, or use DNS names only")
        else:
            yield Fault.of(ca, f"has name constraints that forbid {kind} {describe(name)}: have them widened, or {fix}")


def _looks_like(rival: x509.Certificate, issuer: x509.Certificate, child: x509.Certificate | None) -> bool:
    """Says whether a verifier could take `rival` for the issuer of `child`.

    With no `child`, it is a leaf, whose authority key identifier is the issuer's subject key identifier.
    """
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


def explain_gap(highest: x509.Certificate, supplied: Sequence[x509.Certificate], roots_file: str) -> str:
    """Says why a path stops short of a root, so that nobody is told to add a certificate that is already there.

    `highest` is as far as the path got, and `supplied` is every certificate in the files.
    """
    name, issuer = name_of(highest), repr(highest.issuer.rfc4514_string())
    missing = f"{name} was issued by {issuer}, which is not among the roots"
    namesakes = [ca for ca in supplied if ca != highest and folded(ca.subject) == folded(highest.issuer)]
    signers = [ca for ca in namesakes if is_signed_by(highest, ca)]
    if is_self_signed(highest):
        if any(ca.public_key() != highest.public_key() for ca in signers):
            return (
                f"{name} has the same subject as its issuer and no key identifiers that tell them apart, so OpenSSL "
                "and Envoy take it for a root: have it reissued with a subject of its own"
            )
        return f"{name} is self-signed but not among the roots: add it to {roots_file}"
    if not namesakes:
        return f"{missing} or in the chain: add that certificate"
    for ca in signers:
        if issued_by(highest, ca):
            if is_self_signed(ca):
                return f"{missing}, only in the chain: copy it to {roots_file} if the mesh should trust it"
            return f"the chain goes round in a circle or has over {MAX_INTERMEDIATES} intermediates: use a shorter one"
    if signers:
        return (
            f"{name} has an authority key identifier that does not describe the {issuer} that was supplied, so "
            "OpenSSL and Envoy pass that issuer over: have it reissued, or supply the copy that it names"
        )
    if fault := signature_fault(highest):
        return f"{name} {fault}"
    if all(der.fields(ca).subject != der.fields(highest).issuer for ca in namesakes):
        return (
            f"{name} spells or encodes its issuer's name differently from {name_of(namesakes[0])} itself, so Go and "
            "ztunnel cannot link them: have it reissued with the name copied byte for byte"
        )
    return f"{missing} or in the chain; the one of that name there has another key: ask for the one that signed it"
