"""The timeline tells one copy's story. The history keeps what operators did in either."""

from datetime import datetime, timedelta

from citadel.durations import format_time
from citadel.pki.certificates import label_of
from citadel.trust.actions import latest
from citadel.trust.clock import CONFIRM, MAX_CLOCK_SKEW, is_silent
from citadel.trust.state import Emergency, Journal, Restore, State

_IDLE = timedelta(seconds=10)


def merge(state: State, other: State, now: datetime) -> State:
    ours = state.journal
    return state.having(
        Journal(
            timeline=ours.timeline,
            history=latest((*ours.history, *other.journal.history)),
            planning_problem=ours.planning_problem,
            publication_problem=ours.publication_problem,
            publication_refusal=ours.publication_refusal,
        )
    )


def after_restore(state: State, restore: Restore) -> State:
    old = state.noting(restore.now, "Restored from a backup").journal
    return state.having(
        Journal(
            timeline=old.timeline,
            history=latest((*old.history, *(restore.record or state).journal.history)),
            planning_problem=old.planning_problem,
            publication_problem=old.publication_problem,
            publication_refusal=old.publication_refusal,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    text = f"Emergency: join tokens stop working, and {state.upstream} is asked for a new intermediate"
    if emergency.signer:
        signer = label_of(state.newest.config.authority.signer)
        text = f"Emergency, epoch {state.newest.number}: {signer} signs, and no other key is kept"
    old = state.noting(emergency.now, text).journal
    return state.having(
        Journal(
            timeline=old.timeline,
            history=old.history,
            planning_problem=old.planning_problem,
            publication_problem=old.publication_problem,
            publication_refusal=old.publication_refusal,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    found, newest, journal = [], state.newest, state.journal
    due = min(now + state.policy.lifetime / 2, newest.config.authority.expiry)
    if is_silent(state, now) or now < state.written - MAX_CLOCK_SKEW:
        found.append(
            f"no replica has written the state since {format_time(state.written)}, and this clock says "
            f"{format_time(now)}: check the clock, and that a replica runs and may write. One that doubts its clock "
            f"says so in its log; {CONFIRM}"
        )
    elif newest.opened + _IDLE < now and newest.horizon < due:
        found.append("no replica has written the state lately: check that one is running, and may write it")
    if journal.planning_problem:
        found.append(f"a replica reports: {journal.planning_problem}")
    if journal.publication_problem:
        found.append(f"publishing: {journal.publication_problem}")
    if journal.publication_refusal:
        found.append(f"publishing: no rotation waits for this: {journal.publication_refusal}")
    return found
