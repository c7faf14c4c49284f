"""Revoked leaves as part of the trust state: adding them, their limit, and keeping them through a recovery."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from cryptography import x509

from citadel.errors import CitadelError
from citadel.pki.authority import Authority
from citadel.pki.certificates import name_of, same_authority
from citadel.pki.keys import key_id
from citadel.pki.paths import Certificates
from citadel.trust.codec import check_room
from citadel.trust.denials import has_moved_past
from citadel.trust.state import Revocations, RevokedLeaf, RevokedName, State

MAX_REVOKED = 2000
"""Every namespace gets a copy of the CRLs, and the entries share a Secret with the horizon."""
TOO_MANY = "name fewer, stop new ones with `citadel deny add`, or replace them all: `citadel root rotate --emergency`"
# The longest that istiod signs for, unless it was told otherwise.
_LONGEST_FOREIGN_LEAF = timedelta(days=90)


def authorities_in_use(state: State, now: datetime) -> list[Authority]:
    """The signers that may have leaves in use, or soon will."""
    every = (*(epoch.config.authority for epoch in state.epochs), state.wanted.authority)
    return [authority for authority in dict.fromkeys(every) if now < authority.expiry]


def revoked_leaves(state: State) -> tuple[RevokedLeaf, ...]:
    """The entries of signers that are still in the state. An emergency leaves none."""
    return tuple(leaf for leaf in state.revocations.leaves if leaf.signer in state.keys) if state.revocations else ()


def revoked_until(state: State) -> datetime | None:
    """When the last certificate that proxies should refuse ends. That includes a signer dropped in an emergency."""
    stolen = (certificate.not_valid_after_utc for certificate in dropped_signers(state))
    return max((*(leaf.expires for leaf in revoked_leaves(state)), *stolen), default=None)


def dropped_signers(state: State) -> list[x509.Certificate]:
    """The stolen intermediates that no longer sign, and whose root is still trusted."""
    bundle = state.newest.config.bundle
    return [
        path[0]
        for path in state.stolen
        if key_id(path[0].public_key()) not in state.keys and any(same_authority(path[-1], root) for root in bundle)
    ]


def to_announce(state: State) -> str:
    """What `announced` must say before a new signer may sign."""
    return state.wanted.authority.digest if revoked_until(state) else ""


def awaits_own_crl(state: State) -> bool:
    """Whether a proxy may hold a set of Citadel's that does not cover the wanted signer.

    Every set covers the signers of all epochs, so going back to one of those need not wait.
    """
    record = state.revocations
    if record is None or any(epoch.config.authority == state.wanted.authority for epoch in state.epochs):
        return False
    return record.announced != to_announce(state) or record.settles is not None


def settled(state: State) -> State:
    """For a forecast: the state once proxies have the wanted signer's CRL."""
    record = state.revocations and replace(state.revocations, announced=to_announce(state), settles=None)
    return replace(state, revocations=record)


def is_revoked(state: State, serial: int) -> bool:
    return state.revocations is not None and any(leaf.serial == serial for leaf in state.revocations.leaves)


def unshared_roots(state: State) -> tuple[str, ...]:
    """The key IDs of the roots under which only Citadel signs: those declared so, and its own unless they are held."""
    own = (*state.generated, *([state.wanted.authority.key_id] if state.wanted.generated else ()))
    held = {epoch.config.authority.key_id for epoch in state.epochs if epoch.held}
    declared = state.revocations.sole_issuer if state.revocations else ()
    return tuple(dict.fromkeys((*declared, *(name for name in own if name not in held))))


def unknown_serial(state: State, serial: int, now: datetime) -> list[RevokedLeaf]:
    """Returns the entries for a serial that the ledger lacks: one for each signer, until its last leaf can end."""
    if not 0 < serial < 1 << 159:
        raise CitadelError(f"{serial:x} is not the serial of a leaf, which has 1 to 40 hexadecimal digits: check it")
    configs = [epoch.config for epoch in state.epochs]
    cas = [ca for config in configs for ca in (*config.chain, *config.bundle)]
    for ca in (*cas, *state.wanted.authority.path):
        if ca.serial_number == serial:
            raise CitadelError(
                f"that is the serial of the CA {name_of(ca)}, not of a leaf: if its key is stolen, use "
                "`citadel root rotate --emergency`"
            )
    ends: dict[str, datetime] = {}
    for epoch in state.epochs:
        authority = epoch.config.authority
        end = max(epoch.horizon, now + _LONGEST_FOREIGN_LEAF) if epoch.held else epoch.horizon
        ends[authority.key_id] = max(ends.get(authority.key_id, now), min(end, authority.expiry))
    return [RevokedLeaf(serial, signer, now, end) for signer, end in ends.items() if now < end]


def with_revoked(state: State, leaves: Iterable[RevokedLeaf], now: datetime, cause: str) -> State:
    """Adds entries, or refuses them all if they would pass the limit."""
    record, new = _record_of(state, now), _new_among(leaves, state)
    if len(record.leaves) + len(new) > MAX_REVOKED:
        raise CitadelError(
            f"at most {MAX_REVOKED} certificates can be revoked at a time, and {len(record.leaves)} are: {TOO_MANY}"
        )
    state = replace(state, revocations=replace(record, leaves=(*record.leaves, *new)))
    try:
        check_room(state)
    except CitadelError:
        raise CitadelError(f"the trust state has no room for these beside its roots and CRLs: {TOO_MANY}") from None
    return state.noting(now, f"{cause}; certificates: {len({leaf.serial for leaf in new})}")


def with_lookup(state: State, lookup: RevokedName, now: datetime) -> State:
    """Has replicas search the ledger again for a name, in place of any earlier search for it."""
    record = _record_of(state, now)
    others = (each for each in record.lookups if (each.kind, each.value) != (lookup.kind, lookup.value))
    return replace(state, revocations=replace(record, lookups=(*others, lookup)))


def with_found(state: State, lookup: RevokedName, leaves: Iterable[RevokedLeaf], now: datetime, *, done: bool) -> State:
    """Stores the result of a replica's search. Nobody is there to be refused, so what passes the limit is reported."""
    if not state.revocations or lookup not in state.revocations.lookups:
        return state
    if new := _new_among(leaves, state):
        fitting = new[: max(0, MAX_REVOKED - len(state.revocations.leaves))]
        try:
            if fitting:
                state = with_revoked(state, fitting, now, f"Revoked later for the {lookup.kind} {lookup.value}")
        except CitadelError:
            fitting = []
        if len(fitting) < len(new):
            state = replace(state, revocations=replace(_record_of(state, now), overflowed=True))
    record = _record_of(state, now)
    lookups = tuple(each for each in record.lookups if not (done and each == lookup))
    return replace(state, revocations=replace(record, lookups=lookups))


def handing_out(state: State, sole_issuer_under: Certificates, now: datetime) -> State:
    """Ends a withdrawal, and records the operator's word that no unknown CA signs under these roots."""
    record = _record_of(state, now)
    declared = dict.fromkeys((*unshared_roots(state), *(key_id(root.public_key()) for root in sole_issuer_under)))
    if record.withdrawn:
        state = state.noting(now, "Citadel's CRLs may be handed out again")
    if declared.keys() - set(unshared_roots(state)):
        state = state.noting(now, "An operator declared that Citadel is the sole issuer under its roots")
    return replace(state, revocations=replace(record, sole_issuer=tuple(declared), withdrawn=False, judged=now))


def withdrawn(state: State, now: datetime) -> State:
    """Takes Citadel's CRLs away from proxies, and forgets that it is the sole issuer. The entries stay."""
    if not state.revocations:
        return state
    record = replace(state.revocations, withdrawn=True, sole_issuer=(), announced=_UNKNOWN)
    return replace(state, revocations=record).noting(now, "Citadel's CRLs are withdrawn")


def with_lost_revocations(state: State, other: State, now: datetime) -> State:
    """Adds what only another copy of the state has revoked. Nothing lifts a revocation, so the two are joined."""
    theirs = other.revocations
    # Every revocation is noted, so a copy that has the other's last note knows of all of them.
    if not theirs or not other.history or other.history[-1] in state.history:
        return state
    latest = max(now, state.last_written)
    lost = _new_among((leaf for leaf in theirs.leaves if latest < leaf.expires), state)
    ours = state.revocations or replace(theirs, leaves=(), lookups=())
    if not has_moved_past(state, other):
        ours = replace(
            ours,
            lookups=tuple(dict.fromkeys((*ours.lookups, *theirs.lookups))),
            sole_issuer=tuple(dict.fromkeys((*ours.sole_issuer, *theirs.sole_issuer))),
            withdrawn=ours.withdrawn or theirs.withdrawn,
        )
    elif not lost:
        return state
    if not lost and ours == state.revocations:
        return state
    leaves = (*ours.leaves, *lost)
    overflowed = ours.overflowed or len(leaves) > MAX_REVOKED
    joined = replace(ours, leaves=leaves[:MAX_REVOKED], overflowed=overflowed, announced=_UNKNOWN)
    return replace(state, revocations=joined).noting(
        now, "Revocations that only another copy of the state had are kept"
    )


_UNKNOWN = "unknown"
"""Stands in `announced` when nobody knows which set proxies have, so that the wait for a new signer starts again."""


def _record_of(state: State, now: datetime) -> Revocations:
    return state.revocations or Revocations(judged=now)


def _new_among(leaves: Iterable[RevokedLeaf], state: State) -> list[RevokedLeaf]:
    known = {(leaf.serial, leaf.signer) for leaf in revoked_leaves(state)}
    by_name = {(leaf.serial, leaf.signer): leaf for leaf in leaves if leaf.signer in state.keys}
    return [leaf for name, leaf in by_name.items() if name not in known]
