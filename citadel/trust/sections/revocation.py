"""Nothing lifts a revocation, so entries are joined. CRLs follow from them, and replicas sign those again."""

from dataclasses import astuple, replace
from datetime import datetime

from citadel.trust import tombstones
from citadel.trust.revocation import entries, supplied
from citadel.trust.revocation.problems import revocation_problems, stolen_signer_advice
from citadel.trust.state import Emergency, OwnCrls, Revocation, RevokedLeaf, State


def merge(state: State, other: State, now: datetime) -> State:
    ours, theirs = state.revocation, other.revocation
    unexpired = (leaf for leaf in theirs.leaves if max(now, state.written) < leaf.expires)
    leaves = _each_once(_unbarred(state, (*ours.leaves, *unexpired)))
    names, searched = tombstones.joined(
        (({entries.key_of(name): name for name in each.names}, each.searched) for each in (ours, theirs)),
        lambda name: (name.began, name.expires),
    )
    order, own = max(filter(None, (ours.order, theirs.order)), key=astuple, default=None), ours.own
    has_new_entries = not {*leaves, *names.values()} <= {*ours.leaves, *ours.names}
    if has_new_entries or (searched, order) != (ours.searched, ours.order):
        # Proxies may have been given the other copy's CRLs.
        own = own or OwnCrls(checked_at=now)
        own = replace(own, announced=entries.UNKNOWN, overflowed=own.overflowed or len(leaves) > entries.MAX_REVOKED)
    return state.having(
        Revocation(
            leaves=tuple(leaves[: entries.MAX_REVOKED]),
            names=tuple(names.values()),
            searched=searched,
            order=order,
            own=own,
            supplied=ours.supplied,
            checked_at=ours.checked_at,
        )
    )


def after_restore(state: State, now: datetime) -> State:
    """Signers that the backup does not know of may have leaves in use, and its CRLs would have those refused."""
    state = entries.withdrawn(state, now)
    old = state.revocation
    return state.having(
        Revocation(
            leaves=old.leaves,
            names=old.names,
            searched=old.searched,
            order=old.order,
            own=old.own,
            supplied=old.supplied,
            checked_at=old.checked_at,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    """No leaf of a barred signer is accepted any more, so its entries make room for others."""
    if emergency.signer:
        state = supplied.with_emergency_crls(state, emergency.signer.crls, emergency.now)
    old = state.revocation
    return state.having(
        Revocation(
            leaves=_unbarred(state, old.leaves),
            names=old.names,
            searched=old.searched,
            order=old.order,
            own=old.own,
            supplied=old.supplied,
            checked_at=old.checked_at,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    own = dict.fromkeys((*revocation_problems(state, now), *stolen_signer_advice(state, now)))
    return [*supplied.crl_problems(state, now), *supplied.crl_cautions(state), *own]


def _each_once(leaves: tuple[RevokedLeaf, ...]) -> list[RevokedLeaf]:
    """Of two entries for one certificate, keeps the one that lasts longer. Returns the earliest revoked first."""
    by_end = sorted(leaves, key=lambda leaf: (leaf.expires, leaf.revoked))
    kept = {(leaf.serial, leaf.signer): leaf for leaf in by_end}
    return sorted(kept.values(), key=lambda leaf: (leaf.revoked, leaf.serial, leaf.signer))


def _unbarred(state: State, leaves: tuple[RevokedLeaf, ...]) -> tuple[RevokedLeaf, ...]:
    return tuple(leaf for leaf in leaves if leaf.signer not in state.rotation.barred)
