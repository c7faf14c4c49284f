"""The deny list as part of the trust state: adding an entry, lifting one, and keeping them through a recovery."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import TypeAlias

from citadel.errors import CitadelError
from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.codec import encode
from citadel.trust.state import MAX_HISTORY, Denial, State

MAX_LIST_BYTES = 256 << 10  # it shares a Secret with the horizon, which must always have room to be written

DenialKey: TypeAlias = tuple[str, str]
"""A kind of denial, and what it names."""


def denial_key(kind: str, value: str) -> DenialKey:
    """Returns what a denial is looked up by. It has no trust domain, or an alias would be a way round."""
    return kind, value.split("/", 3)[-1] if kind == "identity" else value


def in_force(denials: Iterable[Denial], now: datetime) -> tuple[Denial, ...]:
    return tuple(denial for denial in denials if denial.expires is None or now < denial.expires)


def find_denial(state: State, key: DenialKey, now: datetime) -> Denial | None:
    return next((each for each in in_force(state.denials, now) if _key(each) == key), None)


def with_denial(state: State, denial: Denial, now: datetime) -> State:
    """Adds a denial in place of any other with the same key. Entries that have expired go too."""
    changed = replace(state, denials=(*_others(state, _key(denial), now), denial))
    if list_bytes(changed) > MAX_LIST_BYTES:
        raise CitadelError(
            f"the deny list would be over its limit of {MAX_LIST_BYTES >> 10} KiB: "
            "remove entries, or deny a namespace in place of its identities"
        )
    return changed.noting(now, f"The {denial.kind} {denial.value} is denied")


def without_denial(state: State, key: DenialKey, now: datetime) -> State:
    denial = find_denial(state, key, now)
    if denial is None:
        raise CitadelError(f"that {key[0]} is not on the deny list: see `citadel deny list`")
    return replace(state, denials=_others(state, key, now)).noting(now, _lifted(denial))


def list_bytes(state: State) -> int:
    """What the list adds to the stored state."""
    return len(encode(state)) - len(encode(replace(state, denials=())))


def lost_denials(state: State, other: State, now: datetime) -> tuple[Denial, ...]:
    """The denials of another copy of the state that `state` lacks, and has no record of lifting."""
    # Every change of the list is noted, so a copy that has the other's last note knows of all its denials.
    if not other.history or other.history[-1] in state.history:
        return ()
    kept = {_key(denial): denial for denial in state.denials}
    since_parting = [event for event in state.history if event not in other.history]

    def is_lost(denial: Denial) -> bool:
        if same := kept.get(_key(denial)):
            return same.added < denial.added
        earliest = denial.added - MAX_CLOCK_SKEW
        return not any(event.text == _lifted(denial) and event.at > earliest for event in since_parting)

    return tuple(filter(is_lost, in_force(other.denials, now)))


def has_moved_past(state: State, other: State) -> bool:
    """Whether so much has happened since `other` that the history no longer shows what was lifted."""
    return len(state.history) == MAX_HISTORY and bool(other.history) and state.history[0].at > other.history[-1].at


def with_lost_denials(state: State, other: State, now: datetime) -> State:
    lost = {_key(denial): denial for denial in lost_denials(state, other, now)}
    if not lost:
        return state
    state = replace(state, denials=(*(each for each in state.denials if _key(each) not in lost), *lost.values()))
    names = [f"{denial.kind} {denial.value}" for denial in lost.values()]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return state.noting(now, f"Denials that only another copy of the state had are kept: {', '.join(names[:3])}{more}")


def _key(denial: Denial) -> DenialKey:
    return denial_key(denial.kind, denial.value)


def _lifted(denial: Denial) -> str:
    """Returns the note of a lifted denial. Stored histories are searched for this text, so it must not change."""
    return f"The {denial.kind} {denial.value} is no longer denied"


def _others(state: State, key: DenialKey, now: datetime) -> tuple[Denial, ...]:
    return tuple(each for each in in_force(state.denials, state.surely_past(now)) if _key(each) != key)
