"""A pending request: a key that waits in the state while another CA signs it, and the move to what comes back."""

from dataclasses import replace
from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.answers import SourcedCertificates, read_answer, roots_in
from citadel.pki.authority import Authority
from citadel.pki.certificates import folded, name_of
from citadel.pki.material import Material
from citadel.pki.paths import Certificates
from citadel.trust import targets
from citadel.trust.crossing import enclosed_cross
from citadel.trust.needs import NewRequest
from citadel.trust.room import check_incident_room
from citadel.trust.state import Document, KeyRequest, RenewalJob, SharedSettings, State, Target, Unstarted

BY_HAND = "run `citadel root csr`, have that signed, and run `citadel root rotate --signed FILE`"


def request_need(document: State | Unstarted, policy: SharedSettings, now: datetime) -> NewRequest:
    """Returns the need for the next signer's key. `policy` counts only where there is no state."""
    root = targets.successor(document, now) if isinstance(document, State) else targets.first_root(policy, now)
    return NewRequest(root.trust_domain, root.key_type, root.key_store, now)


def upstream_of(document: State | Unstarted) -> str:
    if isinstance(document, State):
        return document.upstream
    return document.renewal.job.upstream if document.renewal.job else ""


def check_no_upstream(document: State | Unstarted, what: str) -> None:
    if upstream := upstream_of(document):
        advice = "run `citadel root rotate` alone to renew now, or first take --upstream off the replicas"
        raise CitadelError(f"replicas get their signer from {upstream}, and would undo {what}: {advice}")


def with_request(document: Document, request: KeyRequest, now: datetime) -> Document:
    changed = document.having(replace(document.renewal, request=request))
    if isinstance(changed, State):
        noted = changed.noting(now, f"A request is made for {subject_of(request)}")
        # A renewal's request is small, and is the way out for a state that its signer's chain has filled.
        return noted if noted.renewal.job else check_incident_room(noted)
    return changed


def without_request(state: State, now: datetime) -> State:
    if state.renewal.request is None:
        raise CitadelError("no request is pending, so there is nothing to withdraw")
    return state.having(replace(state.renewal, request=None)).noting(
        now, f"The request for {subject_of(state.renewal.request)} is withdrawn"
    )


def pending(document: State | Unstarted) -> KeyRequest:
    if document.renewal.request is None:
        raise CitadelError(f"no request is pending, so Citadel has no key for this certificate: {BY_HAND}")
    return document.renewal.request


def by_hand(
    document: State | Unstarted,
    answer: SourcedCertificates,
    roots: SourcedCertificates | None,
    domain: str,
    now: datetime,
) -> Material:
    """Reads what an operator brings back. `roots` are all trusted. Without them, a root that is in use will do."""
    chosen = document.target.authority if isinstance(document, State) and not document.renewal.request else None
    if chosen and not chosen.is_root and chosen.signer in answer.certificates:
        raise CitadelError(f"{name_of(chosen.signer)} is the chosen signer already. To renew it, {BY_HAND}")
    request, known = pending(document), _own_roots(document)
    candidates = roots or SourcedCertificates("--roots", (*roots_in(answer).certificates, *known))
    material = read_answer(answer, candidates, request.csr, request.key, domain, now)
    if roots:
        return replace(material, authority=Authority(material.authority.path, roots.certificates))
    return with_known_roots(document, material)


def with_known_roots(document: State | Unstarted, material: Material) -> Material:
    """Keeps the roots that came with the present signer, as a renewal under one of them must not drop the others."""
    authority, known = material.authority, _own_roots(document)
    return replace(material, authority=Authority(authority.path, known)) if authority.root in known else material


def with_signed(document: Document, material: Material) -> Document:
    request = pending(document)
    if request.key_id != material.authority.key_id:
        raise CitadelError("another request has replaced the one that this certificate is for: see `citadel root csr`")
    cross = enclosed_cross(document, material) if isinstance(document, State) else None
    return document.having(replace(document.renewal, request=replace(request, signed=material.authority, cross=cross)))


def signed_material(document: State | Unstarted) -> Material:
    request = pending(document)
    signed = request.signed
    assert signed, "callers ask only once an answer is stored"
    sources = dict.fromkeys((*signed.path, *signed.roots), "the signed chain")
    return Material(signed, request.key, sources=sources, crosses=(request.cross,) if request.cross else ())


def with_origin(target: Target, renewal: RenewalJob | None, now: datetime) -> Target:
    if renewal is None:
        return replace(target, corporate=True)
    renews_at = targets.half_life(target.authority, now)
    return replace(target, corporate=True, upstream=renewal.upstream, renews_at=renews_at)


def shares_a_subject(state: State, subject: x509.Name) -> bool:
    return any(folded(authority.signer.subject) == folded(subject) for authority in state.rotation.authorities)


def subject_of(request: KeyRequest) -> str:
    return repr(request.csr.subject.rfc4514_string())


def waiting_for(document: State | Unstarted) -> str:
    """Says what a request or a renewal waits for, or nothing if there is neither."""
    request, renewal = document.renewal.request, document.renewal.job
    if request and request.signed:
        return f"the certificate for {subject_of(request)} has come, and a running replica will take it up"
    if renewal and renewal.problem:
        return f"asking {renewal.upstream} failed: {renewal.problem}"
    if renewal:
        return f"{renewal.upstream} is being asked for an intermediate" + (
            renewal.undecided and f": {renewal.undecided}"
        )
    if request:
        return (
            f"the request for {subject_of(request)}, made at {format_time(request.made)}, waits to be signed: "
            "`citadel root csr` prints it, and `citadel root rotate --signed FILE` takes the certificate"
        )
    return ""


def _own_roots(document: State | Unstarted) -> Certificates:
    return document.target.authority.roots if isinstance(document, State) else ()
