"""Which of the supplied CRLs are in force."""

from dataclasses import replace
from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.pki.authority import Authority
from citadel.pki.certificates import name_of
from citadel.pki.crl import Crls, is_from, revoked, uncovered
from citadel.trust.document import check_room
from citadel.trust.state import State


def crls_in_force(state: State) -> Crls:
    """What to publish. A set that leaves out any CA in use is withheld: it would make Envoy refuse good peers."""
    return () if uncovered(state.crls, _authorities(state)) else state.crls


def with_crls(state: State, supplied: Crls | None) -> State:
    """None keeps what there is, and an empty set withdraws it. A CA in use keeps its CRL until it gets another."""
    if supplied is None:
        return state
    lacking = uncovered(supplied, _authorities(state)) if supplied else []
    kept = [crl for crl in state.crls if any(is_from(crl, authority) for authority in lacking)]
    for authority in _in_use(state):
        for certificate in revoked(supplied, authority.path):
            raise CitadelError(
                f"ca-crl.pem revokes {name_of(certificate)}, whose leaves may be in use: rotate away from it first and "
                "supply this CRL when its key is dropped, or cut them off now with `citadel root rotate --emergency`"
            )
    return check_room(replace(state, crls=(*supplied, *kept)))


def awaits_crl(state: State, now: datetime) -> bool:
    """Whether the wanted signer must wait, because proxies may not have its CRL yet."""
    wanted = state.wanted
    if wanted.signs_from is None or wanted.authority == state.newest.answer.authority:
        return False
    return now < wanted.signs_from or bool(state.publication_problem)


def crl_problems(state: State, now: datetime) -> list[str]:
    problems = [
        f"the CRL of {crl.issuer.rfc4514_string()!r} expired at {format_time(crl.next_update_utc)}: supply a new one"
        for crl in state.crls
        if crl.next_update_utc and crl.next_update_utc <= now
    ]
    if state.crls and (lacking := uncovered(state.crls, _authorities(state))):
        problems.append(f"ca-crl.pem is withheld: add a CRL signed by {', '.join(map(name_of, lacking))}")
    return problems


def _in_use(state: State) -> list[Authority]:
    return [state.wanted.authority, *(epoch.answer.authority for epoch in state.epochs)]


def _authorities(state: State) -> list[x509.Certificate]:
    return [certificate for authority in _in_use(state) for certificate in authority.path]
