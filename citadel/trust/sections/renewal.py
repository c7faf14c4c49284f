"""A request belongs with the keys of its own copy. Its key was in the state, so an emergency gives it up."""

from datetime import datetime

from citadel.durations import format_duration
from citadel.pki.certificates import name_of
from citadel.trust.renewal import next_renewal
from citadel.trust.state import Emergency, Renewal, RenewalJob, Restore, State


def merge(state: State, other: State, now: datetime) -> State:
    """An emergency that only the other copy has heard of is asked for again."""
    ours = state.renewal
    if other.emergencies > state.emergencies:
        upstream = state.upstream or (other.renewal.job.upstream if other.renewal.job else "")
        job = RenewalJob(upstream, "emergency") if upstream else None
        return state.having(Renewal(request=None, job=job, paused=ours.paused))
    is_barred = ours.request and ours.request.key_id in state.rotation.barred
    return state.having(Renewal(request=None if is_barred else ours.request, job=ours.job, paused=ours.paused))


def after_restore(state: State, restore: Restore) -> State:
    old = state.renewal
    return state.having(Renewal(request=old.request, job=old.job, paused=old.paused))


def after_emergency(state: State, emergency: Emergency) -> State:
    """An upstream that is left would bring back a root under which the stolen intermediate is valid."""
    before, signer = emergency.before, emergency.signer
    if signer is None:
        return state.having(Renewal(request=None, job=RenewalJob(state.policy.upstream, "emergency"), paused=False))
    had_one = before.policy.upstream or before.target.upstream or before.renewal.paused
    return state.having(Renewal(request=None, job=None, paused=bool(had_one and not signer.target.upstream)))


def warnings(state: State, now: datetime) -> list[str]:
    job, target, policy = state.renewal.job, state.target, state.policy
    expiry = state.newest.config.authority.expiry
    left = f"the signer has {format_duration(expiry - now)} left" if now < expiry else "the signer has expired"
    found = []
    if job and job.problem:
        found.append(f"asking {job.upstream} failed (attempt {job.failures}), and {left}: {job.problem}")
    if job and job.urgency == "emergency":
        found.append(f"an emergency waits for {job.upstream}, and the stolen signer signs until it answers")
    if state.renewal.paused and policy.upstream:
        found.append(
            f"an emergency left {policy.upstream}, which is not asked: take --upstream off the replicas or, once it "
            "has revoked what was stolen, go back with `citadel root rotate --resume-upstream`"
        )
    if target.upstream and not policy.upstream:
        found.append(f"no replica has --upstream, so nothing renews the intermediate, and {left}")
    if (at := next_renewal(state)) and target.authority.expiry - at < policy.reach:
        found.append(
            f"{name_of(target.authority.signer)} is so short-lived that a change of root could not finish before "
            f"it expires: have the upstream grant {format_duration(2 * policy.reach)} or more"
        )
    return found
