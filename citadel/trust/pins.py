"""Which roots an upstream's answer may lead to. Whoever controls the upstream must not choose the mesh's root."""

from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.answers import SourcedCertificates, read_answer, roots_in
from citadel.pki.certificates import fingerprint, is_signed_by, name_of, same_authority
from citadel.pki.keys import key_id
from citadel.pki.material import Material
from citadel.pki.paths import Certificates, InvalidPath, check_ca, check_constraints
from citadel.pki.pem import BadFile
from citadel.trust.requests import pending
from citadel.trust.state import SharedSettings, State, Unstarted

_FLAG = "--upstream-roots"


def read_pinned(
    document: State | Unstarted, answer: SourcedCertificates, given: Certificates, trust_domain: str, now: datetime
) -> Material:
    """Reads an answer that leads to a `given` root or, with none given, to the root of the present intermediate."""
    request, offered, present = pending(document), roots_in(answer).certificates, _present_root(document)
    pins = given or (_copies(present, offered) if present else offered)
    if not pins:
        raise BadFile(f"its answer has no root: supply that with {_FLAG}")

    def read(roots: Certificates) -> Material:
        return read_answer(answer, SourcedCertificates(_FLAG, roots), request.csr, request.key, trust_domain, now)

    try:
        return read(pins)
    except BadFile:
        if not offered or set(offered) & set(pins):
            raise
    pinned = f"is not in {_FLAG}" if given or not present else f"is not the mesh's, {_described(present)}"
    raise BadFile(
        f"its answer leads to the root {_described(read(offered).authority.root)}, which {pinned}: "
        f"if the mesh is meant to trust that root, put it in {_FLAG}"
    )


def check_pins(document: State | Unstarted, given: Certificates, policy: SharedSettings, now: datetime) -> None:
    """Refuses roots of which none could be above a usable intermediate."""
    barred = document.rotation.barred if isinstance(document, State) else ()
    obstacles = [_obstacle(root, barred, policy, now) for root in given]
    if obstacles and all(obstacles):
        raise CitadelError(f"no root in {_FLAG} can be used, so nothing is asked: {obstacles[0]}")


def _present_root(document: State | Unstarted) -> x509.Certificate | None:
    """A new mesh has none, and nor has one that signs with a root: to name an upstream is to ask for its root."""
    if isinstance(document, Unstarted):
        return None
    if not document.target.authority.is_root:
        return document.target.authority.root
    # An emergency that left the upstream's root is no reason to take whichever root it offers next.
    return document.rotation.stolen[-1][-1] if document.rotation.stolen else None


def _copies(root: x509.Certificate, offered: Certificates) -> Certificates:
    """Returns a root and its reissues, longest-lived first. Anyone can copy a name and a key, so the key must sign."""
    reissues = (each for each in offered if same_authority(each, root) and is_signed_by(each, root))
    return tuple(sorted(dict.fromkeys((root, *reissues)), key=lambda each: each.not_valid_after_utc, reverse=True))


def _obstacle(root: x509.Certificate, barred: tuple[str, ...], policy: SharedSettings, now: datetime) -> str:
    try:
        check_ca(root, cas_below=1)
        check_constraints([root], policy.trust_domain)
    except InvalidPath as error:
        return str(error)
    if (end := root.not_valid_after_utc) < now + policy.lifetime:
        return f"{name_of(root)} ends at {format_time(end)}, within one leaf lifetime: supply its successor"
    if key_id(root.public_key()) in barred:
        return f"the key of {name_of(root)} was dropped in an emergency for good: supply another root"
    return ""


def _described(root: x509.Certificate) -> str:
    return f"{name_of(root):.200} (SHA-256 {fingerprint(root)})"
