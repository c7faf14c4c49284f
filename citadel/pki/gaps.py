"""Says why a path stops short of a root, so that nobody is told to add a certificate that is already there."""

from collections.abc import Sequence

from cryptography import x509

from citadel.pki import der
from citadel.pki.certificates import folded, is_self_signed, is_signed_by, name_of
from citadel.pki.paths import MAX_INTERMEDIATES, issued_by
from citadel.pki.signatures import signature_fault


def explain_gap(highest: x509.Certificate, supplied: Sequence[x509.Certificate], roots_file: str) -> str:
    """`highest` is as far as the path got, and `supplied` is every certificate in the files."""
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
