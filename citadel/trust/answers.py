"""Moves to the certificate that came back for a request, by hand or from an upstream."""

from datetime import datetime

from cryptography import x509

from citadel.errors import CitadelError
from citadel.pki.material import Material
from citadel.trust import renewal, requests, targets
from citadel.trust.emergency import after_emergency
from citadel.trust.state import JoinKey, NewSigner, Renewal, RenewalJob, State
from citadel.trust.stolen import check_no_return


def rotate_to_signed(
    state: State,
    material: Material,
    now: datetime,
    *,
    job: RenewalJob | None = None,
    cross: x509.Certificate | None = None,
    emergency_join_key: JoinKey | None = None,
) -> State:
    """Makes the certificate the target, which ends the request. Without a `job`, it came by hand."""
    if job and not job.resumes:
        check_no_return(state, material.authority, "--resume-upstream")
    state = requests.with_signed(state, material)
    target = requests.with_origin(targets.supplied_target(state, material, cross), job, now)
    state = state.having(Renewal(paused=state.renewal.paused))
    if emergency_join_key:
        return after_emergency(state, NewSigner(target, material.key), emergency_join_key, now)
    cause = f"Signed by {job.upstream}" if job else "Signed by hand"
    return targets.want(state, target, material.key, None, now, cause)


def with_answer_taken(state: State, now: datetime) -> State:
    """Takes up the stored answer once it is usable. A job for an upstream that is no longer named is dropped."""
    job = state.renewal.job
    if job and job.upstream != state.upstream:
        return _abandoned(state, job, now)
    if not renewal.answer_is_usable(state, now):
        return state
    # The command that asked for an emergency has already replaced the join key.
    join_key = state.access.join_key if state.renewal.is_emergency else None
    try:
        return rotate_to_signed(state, requests.signed_material(state), now, job=job, emergency_join_key=join_key)
    except CitadelError as error:
        if job is None:
            raise
        return renewal.refused(state, f"its answer is refused: {error}", state.policy, now)


def _abandoned(state: State, job: RenewalJob, now: datetime) -> State:
    """An emergency outlasts a change of upstream, since the stolen signer must still go."""
    if job.urgency != "emergency":
        return state.having(Renewal()).noting(now, f"{job.upstream} is no longer asked")
    upstream = state.upstream
    return state.having(Renewal(job=RenewalJob(upstream, "emergency"))) if upstream else state
