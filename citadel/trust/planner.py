"""Moves the state toward what is wanted, as far as the rules allow now. Any replica may run it at any time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from citadel.errors import Refusal
from citadel.pki.certificates import label_of
from citadel.pki.keys import key_id
from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.crossing import NoCrossing, find_cross, with_bridge
from citadel.trust.revocation import awaits_crl
from citadel.trust.rules import acceptance_lapses, accepts, may_join
from citadel.trust.state import Answer, Epoch, State
from citadel.trust.targets import generate_wish, renewal_time, renewed_wish, successor_policy, unfit_to_sign, with_wish

_MAX_RETIRED = 64


def plan(state: State, now: datetime) -> State:
    return _retire(advance(_renew_when_due(_replaced_by(state, now), now), now), now)


def plan_in_doubt(state: State, now: datetime) -> State:
    """Only the steps that do no harm if `now` turns out to be far ahead. None of them counts on a leaf having ended."""
    if state.live(now) != state.epochs:
        return state
    if now < state.newest.answer.authority.expiry:
        return advance(state, now)
    if state.rotating or not state.wanted.authority.is_root:
        return state
    # The renewed root is valid at either time, so it can take the place of its old copy.
    state = with_wish(state, *renewed_wish(state, now), now, "The root has expired")
    return state.with_epoch(
        replace(state.newest, answer=replace(state.newest.answer, authority=state.wanted.authority))
    )


def advance(state: State, now: datetime) -> State:
    """Opens the epoch nearest to what is wanted that keeps rule 2, unless the newest already is that one."""
    policy, newest = state.policy, state.newest
    outgoing = replace(newest, replaced=now, held=newest.held or policy.hold, published=policy.publishing)
    others = [epoch for epoch in (*state.epochs[:-1], outgoing) if now < epoch.live_until(policy.margin)]
    for answer, note in _answers(state, others, now):
        if answer == newest.answer:
            return state
        if not may_join(answer, others, policy, now):
            continue
        if _only_renews_cross(state, answer):
            return state.with_epoch(replace(newest, answer=answer))
        opened = Epoch(newest.number + 1, answer, opened=now, horizon=now)
        state = replace(state, epochs=(*state.epochs[:-1], outgoing, opened))
        return state.noting(now, describe(opened) + note)
    return state


def describe(epoch: Epoch) -> str:
    answer = epoch.answer
    crossed = ", with a cross-certificate" if answer.cross else ""
    trusted = ", ".join(map(label_of, answer.own_roots))
    return f"Epoch {epoch.number}: {label_of(answer.authority.signer)} signs{crossed}. Trusted: {trusted}"


def without_unused_keys(state: State) -> State:
    needed = {state.wanted.authority.key_id, *(epoch.answer.authority.key_id for epoch in state.epochs)}
    previous = state.previous if state.previous and state.previous.authority.key_id in needed else None
    return replace(
        state,
        keys={name: key for name, key in state.keys.items() if name in needed},
        moved_keys={name: key for name, key in state.moved_keys.items() if name in needed},
        previous=previous,
    )


def _replaced_by(state: State, now: datetime) -> State:
    """An epoch that was replaced while the clock was ahead must not hold up a rotation until that date."""
    for epoch in state.epochs:
        if epoch.replaced and epoch.replaced > now + MAX_CLOCK_SKEW:
            state = state.with_epoch(replace(epoch, replaced=now))
    return state


def _renew_when_due(state: State, now: datetime) -> State:
    due = renewal_time(state.wanted, state.policy)
    if due is None or now < due:
        return state
    # Once a root has expired there is nothing to hand over from, and keeping its key disturbs the least.
    if state.wanted.generated and now < state.wanted.authority.expiry:
        wish, key = generate_wish(successor_policy(state), now, state.surely_past(now))
    else:
        wish, key = renewed_wish(state, now)
    return with_wish(state, wish, key, now, "The root is near its end")


def _answers(state: State, others: Sequence[Epoch], now: datetime) -> Iterator[tuple[Answer, str]]:
    """Nearest first: the wanted signer, then each signer still in use, with a note on why it is no nearer."""
    wanted = state.wanted
    signers = [epoch.answer.authority for epoch in reversed(others)]
    announced = wanted.authority.roots
    note = ""
    if problem := unfit_to_sign(state, wanted.authority, now):
        announced, note = (), f". The wanted signer is refused: {problem}"
    elif awaits_crl(state, now):
        note = ". Proxies are given time to receive the new CRL"
    else:
        signers.insert(0, wanted.authority)

    for authority in dict.fromkeys(signers):
        guests = tuple(root for root in announced if root not in authority.roots)
        answer = Answer(authority, None, guests, state.extra_roots)
        # A cross-signed epoch comes last: the root that another one needs may already vouch for it.
        for epoch in sorted(others, key=lambda epoch: epoch.answer.cross is not None):
            if not accepts(answer.own_roots, epoch, state.policy, now):
                answer = replace(answer, guests=tuple(dict.fromkeys((*answer.guests, epoch.answer.authority.root))))
        answer = _in_order_of(state.newest.answer, answer)
        yield answer, note
        if acceptance_lapses(answer, others, state.policy, now):
            try:
                yield replace(answer, cross=find_cross(state, authority, others, now)), note
            except NoCrossing as why:
                note = note or f". This is the slow path: {why}"


def _in_order_of(current: Answer, answer: Answer) -> Answer:
    """The same roots in another order are no reason for a new epoch."""
    return replace(answer, guests=current.guests) if set(answer.guests) == set(current.guests) else answer


def _only_renews_cross(state: State, answer: Answer) -> bool:
    """If the old copy outlives every leaf that it was sent with, the two are interchangeable."""
    current = state.newest.answer
    return bool(
        current.cross
        and answer.cross
        and answer == replace(current, cross=answer.cross)
        and answer.cross.issuer == current.cross.issuer
        and state.newest.horizon + state.policy.margin <= current.cross.not_valid_after_utc
    )


def _retire(state: State, now: datetime) -> State:
    """Forgets the epochs that are over, and the keys that neither are wanted nor sign for a live epoch."""
    before, live = state, state.live(now)
    needed = {state.wanted.authority.key_id, *(epoch.answer.authority.key_id for epoch in live)}
    ended = [epoch for epoch in state.epochs if epoch.answer.authority.key_id not in needed]
    for name, last in {epoch.answer.authority.key_id: epoch for epoch in ended}.items():
        authority = last.answer.authority
        # A root that never stood alone was aborted, and no client can have started with only that one.
        if authority.is_root and any(
            each.answer.stands_alone for each in ended if each.answer.authority.key_id == name
        ):
            try:
                state = with_bridge(state, authority, now)
            except Refusal:
                # Its HSM may be back soon. If not, a bridge is a convenience that nothing else may wait for.
                if now < last.live_until(state.policy.margin) + state.policy.margin:
                    return before
        state = state.noting(now, f"The last leaf of {label_of(authority.signer)} is gone; its key is dropped")
    left = [key_id(epoch.answer.authority.root.public_key()) for epoch in ended]
    retired = tuple(dict.fromkeys((*state.retired, *left)))[-_MAX_RETIRED:]
    return without_unused_keys(replace(state, epochs=live, retired=retired))
