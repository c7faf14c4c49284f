"""A request belongs with the keys of its own copy. Its key was in the state, so an emergency gives it up."""

from datetime import datetime

from citadel.durations import format_duration
from citadel.pki.certificates import name_of
from citadel.trust.renewal import next_renewal
from citadel.trust.state import Emergency, Renewal, RenewalJob, State


def merge(state: State, other: State, now: datetime) -> State:
    """An emergency that only the other copy has heard of is asked for again."""
    if other.emergencies > state.emergencies:
        upstream = state.policy.upstream or (other.renewal.job.upstream if other.renewal.job else "")
        return state.having(Renewal(request=None, job=RenewalJob(upstream, "emergency") if upstream else None))
    request = state.renewal.request
    is_barred = request and request.key_id in state.rotation.barred
    return state.having(Renewal(request=None if is_barred else request, job=state.renewal.job))


def after_restore(state: State, now: datetime) -> State:
    return state.having(Renewal(request=state.renewal.request, job=state.renewal.job))


def after_emergency(state: State, emergency: Emergency) -> State:
    job = None if emergency.signer else RenewalJob(state.policy.upstream, "emergency")
    return state.having(Renewal(request=None, job=job))


def warnings(state: State, now: datetime) -> list[str]:
    job, target, policy = state.renewal.job, state.target, state.policy
    expiry = state.newest.config.authority.expiry
    left = f"the signer has {format_duration(expiry - now)} left" if now < expiry else "the signer has expired"
    found = []
    if job and job.problem:
        found.append(f"asking {job.upstream} failed (attempt {job.failures}), and {left}: {job.problem}")
    if job and job.urgency == "emergency":
        found.append(f"an emergency waits for {job.upstream}, and the stolen signer signs until it answers")
    if target.upstream and not policy.upstream:
        found.append(f"no replica has --upstream, so nothing renews the intermediate, and {left}")
    if (at := next_renewal(state)) and target.authority.expiry - at < policy.reach:
        found.append(
            f"{name_of(target.authority.signer)} is so short-lived that a change of root could not finish before "
            f"it expires: have the upstream grant {format_duration(2 * policy.reach)} or more"
        )
    return found
