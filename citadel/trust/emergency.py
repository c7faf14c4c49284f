"""An emergency: every secret that the state has held is taken for stolen. Each section says what it gives up."""

from dataclasses import replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.trust.admission import check_change
from citadel.trust.sections import SECTIONS
from citadel.trust.state import Emergency, JoinKey, NewSigner, State
from citadel.trust.stolen import barred_after
from citadel.trust.targets import unfit_to_sign


def after_emergency(state: State, signer: NewSigner | None, join_key: JoinKey, now: datetime) -> State:
    """Without a signer, the upstream is asked for one. Its answer comes here again, with the same join key."""
    emergency = Emergency(state, signer, join_key, now)
    if signer:
        _check_signer(emergency, signer)
    state = replace(state, emergencies=state.emergencies + (join_key != state.access.join_key))
    for section in SECTIONS:
        state = section.after_emergency(state, emergency)
    check_change(emergency.before, state, now, "the CA's root file")
    return state


def _check_signer(emergency: Emergency, signer: NewSigner) -> None:
    before, authority = emergency.before, signer.target.authority
    if authority.key_id in (*before.rotation.keys, *before.rotation.dropped):
        raise CitadelError("an emergency gives up every key that the state has held, and this is one: use a new key")
    barred = barred_after(before)
    if problem := unfit_to_sign(before.having(replace(before.rotation, barred=barred)), authority, emergency.now):
        raise CitadelError(problem)
