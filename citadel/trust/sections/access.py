"""The latest word on each denial and name holds. A token that has ended in either copy has ended.

The join key is that of the latest emergency.
"""

from datetime import datetime

from citadel.trust import tombstones
from citadel.trust.denials import by_name
from citadel.trust.join_tokens import expiry_of
from citadel.trust.state import Access, Emergency, State


def merge(state: State, other: State, now: datetime) -> State:
    ours, theirs = state.access, other.access
    denials, lifted = tombstones.joined(
        ((by_name(each.denials), each.lifted) for each in (ours, theirs)),
        lambda denial: (denial.added, denial.expires is None, denial.expires, denial.reason, denial.value),
    )
    vm_names, removed_names = tombstones.joined(
        ((each.vm_names, each.removed_names) for each in (ours, theirs)), lambda name: (name.given, name.owner)
    )
    # A withdrawal is the empty text, so it wins over any spend.
    ended = {
        token: min(how, ours.ended_tokens.get(token, how))
        for token, how in theirs.ended_tokens.items()
        if max(now, state.written) < expiry_of(token)
    }
    return state.having(
        Access(
            join_key=max((each.emergencies, each.access.join_key) for each in (state, other))[1],
            denials=tuple(denials.values()),
            lifted=lifted,
            vm_names=vm_names,
            removed_names=removed_names,
            ended_tokens={**ours.ended_tokens, **ended},
            restored=max(ours.restored, theirs.restored),
        )
    )


def after_restore(state: State, now: datetime) -> State:
    """Every one-time token ends, since the backup cannot say which were used."""
    old = state.access
    return state.having(
        Access(
            join_key=old.join_key,
            denials=old.denials,
            lifted=old.lifted,
            vm_names=old.vm_names,
            removed_names=old.removed_names,
            ended_tokens=old.ended_tokens,
            restored=state.generation,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    """A new key ends every join token."""
    old = state.access
    return state.having(
        Access(
            join_key=emergency.join_key,
            denials=old.denials,
            lifted=old.lifted,
            vm_names=old.vm_names,
            removed_names=old.removed_names,
            ended_tokens=old.ended_tokens,
            restored=old.restored,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    return []
