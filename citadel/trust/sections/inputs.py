"""Replicas read their files again, so one copy's findings will do. No root stays whose key is barred."""

from datetime import datetime

from citadel.trust.admission import new_faults
from citadel.trust.extra_roots import extra_root_problems, trusting, without_barred
from citadel.trust.state import Emergency, Inputs, Restore, State


def merge(state: State, other: State, now: datetime) -> State:
    ours, roots = state.inputs, without_barred(state, state.inputs.extra_roots)
    return trusting(state, roots).having(
        Inputs(
            extra_roots=roots,
            extra_roots_empty=ours.extra_roots_empty,
            applied_digests=ours.applied_digests,
            cacerts=ours.cacerts,
        )
    )


def after_restore(state: State, restore: Restore) -> State:
    old, later = state.inputs, (restore.record or state).inputs
    roots = without_barred(state, tuple(root for root in old.extra_roots if root in later.extra_roots))
    return trusting(state, roots).having(
        Inputs(
            extra_roots=roots,
            extra_roots_empty=old.extra_roots_empty,
            applied_digests=old.applied_digests,
            cacerts=old.cacerts,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    """An extra root that would make proxies refuse the new signer goes too, since an emergency cannot wait."""
    old, now = state.inputs, emergency.now
    state = trusting(state, without_barred(state, old.extra_roots))
    for fault in new_faults(emergency.before, state, now):
        if fault.certificate in (roots := state.inputs.extra_roots):
            state = trusting(state, tuple(root for root in roots if root != fault.certificate))
            state = state.noting(now, f"An extra root is dropped: {fault.text}")
    return state.having(
        Inputs(
            extra_roots=state.inputs.extra_roots,
            extra_roots_empty=old.extra_roots_empty,
            applied_digests=old.applied_digests,
            cacerts=old.cacerts,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    found, cacerts = extra_root_problems(state), state.inputs.cacerts
    if cacerts and cacerts.problem:
        found.append(f"--cacerts is refused: {cacerts.problem}")
    elif cacerts and cacerts.digest != state.target.authority.digest:
        found.append("the files at --cacerts differ from the chosen signer, and are not used: bring them up to date")
    return found
