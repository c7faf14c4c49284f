"""The latest word on each denial and name holds. A token that has ended in either copy has ended.

The join key is the one that was replaced most often.
"""

from datetime import datetime

from citadel.trust import tombstones
from citadel.trust.denials import by_name, in_force
from citadel.trust.join_tokens import WITHDRAWN, Spend, expiry_of
from citadel.trust.state import Access, Denial, Emergency, Restore, State, VmName


def merge(state: State, other: State, now: datetime) -> State:
    ours, theirs = state.access, other.access
    denials, lifted = tombstones.joined(
        ((by_name(each.denials), each.lifted) for each in (ours, theirs)),
        lambda denial: (denial.added, denial.expires is None, denial.expires, denial.reason, denial.value),
    )
    vm_names, removed_names = tombstones.joined(
        ((each.vm_names, each.removed_names) for each in (ours, theirs)),
        lambda name: (name.given, name.reserved, name.owner),
    )
    # A withdrawal is the empty text, so it wins over any spend.
    ended = {
        token: min(how, ours.ended_tokens.get(token, how))
        for token, how in theirs.ended_tokens.items()
        if max(now, state.written) < expiry_of(token)
    }
    number, join_key = max((each.join_key_number, each.join_key) for each in (ours, theirs))
    return state.having(
        Access(
            join_key=join_key,
            join_key_number=number,
            denials=tuple(denials.values()),
            lifted=lifted,
            vm_names=vm_names,
            removed_names=removed_names,
            ended_tokens={**ours.ended_tokens, **ended},
            restored=max(ours.restored, theirs.restored),
        )
    )


def after_restore(state: State, restore: Restore) -> State:
    """Later denials hold, and so do earlier ones that were lifted. Every one-time token ends: any may be used."""
    old, later, now = state.access, (restore.record or state).access, restore.now
    denials = by_name(old.denials)
    for name, denial in by_name(in_force(later.denials, now)).items():
        if name not in denials or _outlasts(denial, denials[name]):
            denials[name] = denial
    names, removed = dict(old.vm_names), old.removed_names
    for name in old.vm_names.keys() - later.vm_names.keys():
        removed = tombstones.removing(removed, name, names.pop(name).given, now)
    for name, given in later.vm_names.items():
        if old.owner_of(name) != given.owner:
            names[name] = VmName(given.owner, given.given, reserved=True)
    # Only the request is taken of a spend, as its key would let someone ask again.
    ended = {token: Spend.parse(token, how).request for token, how in later.ended_tokens.items()}
    withdrawn = {token: how for token, how in later.ended_tokens.items() if how == WITHDRAWN}
    new_key = restore.join_key if not restore.record or later.join_key_number > old.join_key_number else None
    return state.having(
        Access(
            join_key=new_key or old.join_key,
            join_key_number=later.join_key_number + 1 if new_key else old.join_key_number,
            denials=tuple(denials.values()),
            lifted=tombstones.reviving(old.lifted, *denials),
            vm_names=names,
            removed_names=tombstones.reviving(removed, *names),
            ended_tokens={**ended, **old.ended_tokens, **withdrawn},
            restored=state.generation,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    """A new key ends every join token."""
    old = state.access
    return state.having(
        Access(
            join_key=emergency.join_key,
            join_key_number=old.join_key_number + (emergency.join_key != old.join_key),
            denials=old.denials,
            lifted=old.lifted,
            vm_names=old.vm_names,
            removed_names=old.removed_names,
            ended_tokens=old.ended_tokens,
            restored=old.restored,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    reserved = [name for name, given in state.access.vm_names.items() if given.reserved]
    return [
        f"since a restore, {name} is only reserved for {state.access.owner_of(name)}: give it again with "
        "`citadel token --dns-name`, or run `citadel names remove`"
        for name in reserved[:5]
    ]


def _outlasts(denial: Denial, other: Denial) -> bool:
    return other.expires is not None and (denial.expires is None or denial.expires > other.expires)
