"""Moves the state toward what is wanted, as far as the rules allow now. Any replica may run it at any time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from citadel.errors import Refusal
from citadel.pki.certificates import label_of
from citadel.pki.keys import KeyRef, key_id
from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.crossing import NoCrossing, find_cross, with_bridge
from citadel.trust.needs import Need, Supplies, Unmet, supplied
from citadel.trust.revocation.supplied import awaits_crl
from citadel.trust.rules import acceptance_lapses, accepts, may_join
from citadel.trust.state import Epoch, SigningConfig, State
from citadel.trust.stolen import is_destroyable
from citadel.trust.targets import (
    generated_target,
    renewal,
    renewal_time,
    renewed_target,
    successor,
    unfit_to_sign,
    with_target,
)

_MAX_RETIRED, _MAX_DROPPED, _MAX_DROPPED_INTERMEDIATES = 64, 128, 8


def plan(state: State, now: datetime, supplies: Supplies, *, clock_in_doubt: bool = False) -> State | Need:
    """Returns the state after every step that is due, or else the first thing that must be signed for them."""
    try:
        if clock_in_doubt:
            return _plan_in_doubt(state, now, supplies)
        state = _renew_when_due(_replaced_by(state, now), now, supplies)
        return _retire(advance(state, now, supplies), now, supplies)
    except Unmet as unmet:
        return unmet.need


def _plan_in_doubt(state: State, now: datetime, supplies: Supplies) -> State:
    """Takes only the steps that do no harm if `now` turns out to be far ahead. None counts on a leaf having ended."""
    if now < state.newest.config.authority.expiry:
        unsure = [epoch for epoch in state.older_live(state.surely_past(now)) if not epoch.held]
        if any(epoch.config.authority.expiry <= now for epoch in state.rotation.epochs):
            return state
        # Holding them for this one step makes the planner keep all that their leaves would need.
        state = advance(_holding(state, unsure, held=True), now, supplies)
        return _holding(state, unsure, held=False)
    if state.rotating or not state.target.authority.is_root:
        return state
    # The renewed root is valid at either time, so it can take the place of its old copy.
    state = with_target(
        state, *renewed_target(state, supplied(renewal(state, now), supplies)), now, "The root has expired"
    )
    renewed = replace(state.newest.config, authority=state.target.authority)
    return state.with_epoch(replace(state.newest, config=renewed))


def advance(state: State, now: datetime, supplies: Supplies | None) -> State:
    """Opens the epoch nearest to what is wanted that keeps rule 2, unless the newest already is that one."""
    policy, newest = state.policy, state.newest
    outgoing = replace(newest, replaced=now, held=newest.held or policy.hold, published=policy.publishing)
    if policy.refresh_hint:
        # A partner holds this epoch's roots until it has polled, just as a proxy does until it has renewed.
        outgoing = replace(outgoing, horizon=max(outgoing.horizon, now + policy.partner_wait))
    others = [epoch for epoch in (*state.rotation.epochs[:-1], outgoing) if now < epoch.live_until(policy.margin)]
    for config, note in _configs(state, others, now, supplies):
        if config == newest.config:
            return state
        if not may_join(config, others, policy, now):
            continue
        if _only_renews_cross(state, config):
            return state.with_epoch(replace(newest, config=config))
        opened = Epoch(newest.number + 1, config, opened=now, horizon=now)
        state = state.having(replace(state.rotation, epochs=(*state.rotation.epochs[:-1], outgoing, opened)))
        return state.noting(now, describe(opened) + note)
    return state


def describe(epoch: Epoch) -> str:
    config = epoch.config
    crossed = ", with a cross-certificate" if config.cross else ""
    trusted = ", ".join(map(label_of, config.own_roots))
    return f"Epoch {epoch.number}: {label_of(config.authority.signer)} signs{crossed}. Trusted: {trusted}"


def without_unused_keys(state: State, ended: Sequence[Epoch], now: datetime) -> State:
    """Backups still hold them, so what they were is remembered for an emergency."""
    old = state.rotation
    needed = {authority.key_id for authority in old.authorities}
    gone = {name: key if key.in_hsm else KeyRef() for name, key in old.keys.items() if name not in needed}
    signers = (*(epoch.config.authority for epoch in ended), *([old.previous.authority] if old.previous else ()))
    paths = (*old.dropped_intermediates, *(each.path for each in signers if each.key_id in gone and not each.is_root))
    valid = [path for path in dict.fromkeys(paths) if now < path[0].not_valid_after_utc]
    rotation = replace(
        old,
        keys={name: key for name, key in old.keys.items() if name in needed},
        moved_keys={name: key for name, key in old.moved_keys.items() if name in needed},
        previous=old.previous if old.previous and old.previous.authority.key_id in needed else None,
        generated=tuple(name for name in old.generated if name in needed),
        dropped=dict([*{**old.dropped, **gone}.items()][-_MAX_DROPPED:]),
        dropped_intermediates=tuple(valid[-_MAX_DROPPED_INTERMEDIATES:]),
        doomed={**old.doomed, **{key: now for name, key in gone.items() if name in old.barred and is_destroyable(key)}},
    )
    return state.having(rotation)


def _holding(state: State, epochs: Sequence[Epoch], *, held: bool) -> State:
    for epoch in epochs:
        state = state.with_epoch(replace(epoch, held=held))
    return state


def _replaced_by(state: State, now: datetime) -> State:
    """Corrects the date of an epoch that was replaced while the clock was ahead, or rotations would wait for it."""
    for epoch in state.rotation.epochs:
        if epoch.replaced and epoch.replaced > now + MAX_CLOCK_SKEW:
            state = state.with_epoch(replace(epoch, replaced=now))
    return state


def _renew_when_due(state: State, now: datetime, supplies: Supplies) -> State:
    due = renewal_time(state.target, state.policy)
    if due is None or now < due:
        return state
    # Once a root has expired there is nothing to hand over from, and keeping its key disturbs the least.
    # A mesh that is on its way to an upstream gets no other root meanwhile.
    if state.target.generated and not state.upstream and now < state.target.authority.expiry:
        target, key = generated_target(supplied(successor(state, now), supplies))
    else:
        target, key = renewed_target(state, supplied(renewal(state, now), supplies))
    return with_target(state, target, key, now, "The root is near its end")


def _configs(
    state: State, others: Sequence[Epoch], now: datetime, supplies: Supplies | None
) -> Iterator[tuple[SigningConfig, str]]:
    """Yields the possible signing configs, nearest to the target first, each with a note on why it is no nearer."""
    wanted = state.target
    signers = [epoch.config.authority for epoch in reversed(others)]
    announced = wanted.authority.roots
    note = ""
    if problem := unfit_to_sign(state, wanted.authority, now):
        announced, note = (), f". The new signer is refused: {problem}"
    elif awaits_crl(state, now):
        note = ". Proxies are given time to receive the new CRL"
    else:
        signers.insert(0, wanted.authority)

    for authority in dict.fromkeys(signers):
        transition_roots = tuple(root for root in announced if root not in authority.roots)
        config = SigningConfig(authority, None, transition_roots, state.inputs.extra_roots)
        # A cross-signed epoch comes last: the root that another one needs may already vouch for it.
        for epoch in sorted(others, key=lambda epoch: epoch.config.cross is not None):
            if not accepts(config.own_roots, epoch, state.policy, now):
                config = replace(
                    config,
                    transition_roots=tuple(dict.fromkeys((*config.transition_roots, epoch.config.authority.root))),
                )
        config = _in_order_of(state.newest.config, config)
        yield config, note
        if acceptance_lapses(config, others, state.policy, now):
            try:
                yield replace(config, cross=find_cross(state, authority, others, now, supplies)), note
            except NoCrossing as why:
                note = note or f". This is the slow path: {why}"


def _in_order_of(current: SigningConfig, config: SigningConfig) -> SigningConfig:
    """Keeps the current order of roots, since the same roots in another order are no reason for a new epoch."""
    return (
        replace(config, transition_roots=current.transition_roots)
        if set(config.transition_roots) == set(current.transition_roots)
        else config
    )


def _only_renews_cross(state: State, config: SigningConfig) -> bool:
    """Whether a fresh cross-certificate can replace the old one within the epoch, as the old outlives its leaves."""
    current = state.newest.config
    return bool(
        current.cross
        and config.cross
        and config == replace(current, cross=config.cross)
        and config.cross.issuer == current.cross.issuer
        and state.newest.horizon + state.policy.margin <= current.cross.not_valid_after_utc
    )


def _retire(state: State, now: datetime, supplies: Supplies) -> State:
    """Forgets the epochs that are over, and the keys that neither are wanted nor sign for a live epoch."""
    before, live = state, state.live(now)
    needed = {state.target.authority.key_id, *(epoch.config.authority.key_id for epoch in live)}
    ended = [epoch for epoch in state.rotation.epochs if epoch.config.authority.key_id not in needed]
    for name, last in {epoch.config.authority.key_id: epoch for epoch in ended}.items():
        authority = last.config.authority
        # A root that never stood alone was aborted, and no client can have started with only that one.
        stood_alone = any(each.config.stands_alone for each in ended if each.config.authority.key_id == name)
        if authority.is_root and stood_alone:
            try:
                state = with_bridge(state, authority, now, supplies)
            except Refusal:
                # Its HSM may be back soon. If not, a bridge is a convenience that nothing else may wait for.
                if now < last.live_until(state.policy.margin) + state.policy.margin:
                    return before
        state = state.noting(
            now, f"The last certificate from {label_of(authority.signer)} has expired, so its key is deleted"
        )
    left = [key_id(epoch.config.authority.root.public_key()) for epoch in ended]
    retired = tuple(dict.fromkeys((*state.rotation.retired, *left)))[-_MAX_RETIRED:]
    stolen = tuple(path for path in state.rotation.stolen if now < path[0].not_valid_after_utc)
    state = state.having(replace(state.rotation, epochs=live, retired=retired, stolen=stolen))
    return without_unused_keys(state, ended, now)
