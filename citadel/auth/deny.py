"""The deny list stops new certificates, whatever credential asks for them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeAlias

from citadel.auth.caller import Grant
from citadel.errors import CitadelError, Unauthenticated
from citadel.pki.spiffe import SpiffeId
from citadel.trust.document import encode
from citadel.trust.state import Denial, State

MAX_LIST_BYTES = 256 << 10  # it shares a Secret with the horizon, which must always have room to be written

Target: TypeAlias = tuple[str, str]
"""A kind of denial, and what it names."""


def target_of(kind: str, value: str) -> Target:
    """An identity is named without its trust domain, or an alias would be a way round."""
    return kind, value.split("/", 3)[-1] if kind == "identity" else value


def targets_covering(identity: SpiffeId, caller: SpiffeId, node: str) -> list[Target]:
    """The node is the caller's: that of a pod that asks for itself, and of a node proxy whoever it asks for."""
    targets = [("node", node)]
    for party in (identity, caller):
        targets += ("namespace", party.namespace), ("identity", f"ns/{party.namespace}/sa/{party.account}")
    return targets


def in_force(denials: Iterable[Denial], now: datetime) -> tuple[Denial, ...]:
    return tuple(denial for denial in denials if denial.expires is None or now < denial.expires)


class _Index:
    def __init__(self, denials: Sequence[Denial]) -> None:
        self.denials = denials
        self.by_target: dict[Target, list[Denial]] = {}
        for denial in denials:
            self.by_target.setdefault(target_of(denial.kind, denial.value), []).append(denial)


_index = _Index(())


def check_not_denied(denials: Sequence[Denial], grant: Grant, now: datetime) -> None:
    """A few look-ups, however long the list. It is indexed once for each object, so it must not change in place."""
    global _index
    if not denials:
        return
    index = _index
    if index.denials is not denials:
        index = _index = _Index(denials)
    for target in targets_covering(grant.identity, grant.caller, grant.node):
        if target in index.by_target and (found := in_force(index.by_target[target], now)):
            detail = f"{found[0].kind} {found[0].value} is on the deny list ({found[0].reason})"
            raise Unauthenticated("denied", detail, "lift it with `citadel deny remove`")


def find_denial(state: State, target: Target, now: datetime) -> Denial | None:
    return next((each for each in in_force(state.denials, now) if target_of(each.kind, each.value) == target), None)


def with_denial(state: State, denial: Denial, now: datetime) -> State:
    """It replaces any other of the same target. Entries that have expired go too."""
    changed = replace(state, denials=(*_others(state, target_of(denial.kind, denial.value), now), denial))
    if list_bytes(changed) > MAX_LIST_BYTES:
        raise CitadelError(
            f"the deny list would be over its limit of {MAX_LIST_BYTES >> 10} KiB: "
            "remove entries, or deny a namespace in place of its identities"
        )
    return changed.noting(now, f"The {denial.kind} {denial.value} is denied")


def without_denial(state: State, target: Target, now: datetime) -> State:
    denial = find_denial(state, target, now)
    if denial is None:
        raise CitadelError(f"that {target[0]} is not on the deny list: see `citadel deny list`")
    changed = replace(state, denials=_others(state, target, now))
    return changed.noting(now, f"The {denial.kind} {denial.value} is no longer denied")


def list_bytes(state: State) -> int:
    """What the list adds to the stored state."""
    return len(encode(state)) - len(encode(replace(state, denials=())))


def _others(state: State, target: Target, now: datetime) -> tuple[Denial, ...]:
    return tuple(each for each in in_force(state.denials, now) if target_of(each.kind, each.value) != target)
