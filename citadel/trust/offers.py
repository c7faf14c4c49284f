"""What CA files that a replica finds mounted do to the state."""

from dataclasses import replace
from datetime import datetime

from citadel.pki.material import Material
from citadel.trust.revocation import with_crls
from citadel.trust.state import State
from citadel.trust.targets import check_no_root_lost, supplied_target, want

_MAX_SEEN = 128


def with_offer(state: State, material: Material, now: datetime, *, witnessed: bool) -> State:
    """Contents count once, so a replica with an older mount undoes nothing. Raises if they are refused.

    The exception is CRLs that a replica has `witnessed` change: they may well go back to an earlier, empty file.
    """
    check_no_root_lost(state, material)
    digests = (material.digest, material.authority.digest)
    if material.digest in state.seen and not witnessed:
        return state
    if material.authority.digest in state.seen:
        state = with_crls(state, material.crls, now)
    else:
        state = want(state, supplied_target(state, material), material.key, material.crls, now, "New --cacerts")
    return replace(state, seen=(*(digest for digest in state.seen if digest not in digests), *digests)[-_MAX_SEEN:])
