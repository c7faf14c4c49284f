"""What each form of `citadel revoke` does to the state."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.trust.denials import with_denial
from citadel.trust.revocation import entries
from citadel.trust.state import Denial, RevokedLeaf, RevokedName, State


def leaves_with_serial(state: State, serial: int, found: Sequence[RevokedLeaf], now: datetime) -> list[RevokedLeaf]:
    """`found` is what the ledger has. Without that, any signer in use may have issued it."""
    if not (leaves := list(found or entries.unknown_serial(state, serial, now))):
        raise CitadelError("every certificate of this CA has expired, so there is nothing to revoke")
    return leaves


def revoke_serial(state: State, now: datetime, *, serial: int, found: Sequence[RevokedLeaf], reason: str) -> State:
    leaves = leaves_with_serial(state, serial, found, now)
    return entries.with_revoked(state, leaves, now, f"Revoked serial {serial:x} ({reason})")


def name_to_revoke(state: State, denial: Denial, now: datetime) -> RevokedName:
    """No leaf that has been issued to it outlasts the horizons."""
    return RevokedName(denial.kind, denial.value, now, max(now, *(epoch.horizon for epoch in state.rotation.epochs)))


def revoke_name(state: State, now: datetime, *, denial: Denial, found: Sequence[RevokedLeaf], denies: bool) -> State:
    """Revokes what was found of the name in `denial`, and has replicas look for more."""
    if denies:
        state = with_denial(state, replace(denial, added=now), now)
    state = entries.with_revoked(state, found, now, f"Revoked the {denial.kind} {denial.value} ({denial.reason})")
    return entries.with_name(state, name_to_revoke(state, denial, now), now)


def check_switchable(state: State, now: datetime, *, withdrawing: bool) -> datetime:
    """Returns until when Citadel has CRLs to hand out or withdraw."""
    until = entries.revoked_until(state)
    if not until or until <= now or (withdrawing and not state.revocation.own):
        raise CitadelError("nothing is revoked, so Citadel has no CRLs to hand out or withdraw")
    return until
