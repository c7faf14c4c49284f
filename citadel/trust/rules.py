"""The two rules that make a root change safe.

1. No leaf is issued past the stored horizon of its epoch.
2. Any two live epochs accept each other, for as long as a leaf of each can be in use.
"""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from citadel.durations import format_time
from citadel.errors import CannotSign, Unavailable
from citadel.pki.authority import Authority
from citadel.pki.certificates import earliest_expiry, name_of
from citadel.pki.paths import Certificates, InvalidPath, signer_path
from citadel.trust.state import Epoch, PlannedCross, SharedSettings, SigningConfig, State

_SHORTEST_CUT_LEAF = timedelta(minutes=5)


def accepted_until(config: SigningConfig, bundle: Certificates, policy: SharedSettings, now: datetime) -> datetime:
    """Returns until when a holder of `bundle` verifies the leaves of `config`, which is `now` if it does not."""
    try:
        path = signer_path(config.authority.signer, config.chain, bundle, policy.trust_domain, now)
    except InvalidPath:
        if isinstance(cross := config.cross, PlannedCross):
            through_signer = accepted_until(SigningConfig(Authority.of_root(cross.signer)), bundle, policy, now)
            return max(now, min(through_signer, cross.not_valid_after_utc, config.authority.expiry))
        return now
    return earliest_expiry(path)


def accepts(bundle: Certificates, epoch: Epoch, policy: SharedSettings, now: datetime) -> bool:
    """Whether a holder of `bundle` verifies every leaf of a replaced epoch to its end."""
    return accepted_until(epoch.config, bundle, policy, now) >= epoch.live_until(policy.margin)


def acceptance_lapses(
    config: SigningConfig, others: Iterable[Epoch], policy: SharedSettings, now: datetime
) -> datetime | None:
    """Returns when holders of another epoch's bundle will first refuse good leaves of `config`, if ever."""
    lapses = [
        until
        for epoch in others
        if (until := accepted_until(config, epoch.config.own_roots, policy, now))
        < min(epoch.live_until(policy.margin), config.authority.expiry)
    ]
    return min(lapses, default=None)


def may_join(config: SigningConfig, others: Iterable[Epoch], policy: SharedSettings, now: datetime) -> bool:
    """Whether a new epoch keeps rule 2.

    A later lapse is no bar, because the cross-certificate is renewed and the horizon stops short of the lapse.
    """
    others = list(others)
    lapse = acceptance_lapses(config, others, policy, now)
    return (lapse is None or lapse >= now + policy.reach) and all(
        accepts(config.own_roots, epoch, policy, now) for epoch in others
    )


def allowed_lifetime(state: State, requested: timedelta) -> timedelta:
    """Cuts a lifetime to the default during a rotation, since one long leaf would hold up every step."""
    return min(requested, state.policy.lifetime) if state.rotating else requested


def raise_horizon(state: State, lifetime: timedelta, now: datetime) -> State:
    """Makes room for a leaf of `lifetime`, as far as rule 2 allows. The result must be stored before it is used."""
    newest, policy = state.newest, state.policy
    needed = now + allowed_lifetime(state, lifetime)
    if newest.horizon >= min(needed + policy.slack / 2, newest.config.authority.expiry):
        return state
    horizon = needed + policy.slack
    if lapse := acceptance_lapses(newest.config, state.older_live(now), policy, now):
        horizon = min(horizon, lapse - policy.margin)
    return state.with_epoch(replace(newest, horizon=horizon)) if horizon > newest.horizon else state


def leaf_end(state: State, requested: timedelta, now: datetime) -> datetime:
    """Returns when a leaf that is issued now from this stored state must end, by rule 1."""
    authority, horizon = state.newest.config.authority, state.newest.horizon
    expiry = authority.expiry
    if expiry - now < timedelta(seconds=1):
        first = min(authority.path, key=lambda certificate: certificate.not_valid_after_utc)
        detail = f"{name_of(first)} expired at {format_time(expiry)}"
        raise CannotSign("signer_expired", detail, "get new CA files, and run `citadel root rotate --to FILES`")
    lifetime = min(allowed_lifetime(state, requested), expiry - now)
    if horizon - now < min(lifetime, _SHORTEST_CUT_LEAF):
        detail = f"the stored limit on expiry dates (the horizon, {format_time(horizon)}) could not be raised"
        raise Unavailable("horizon_reached", detail, "see `citadel root status`, and let this replica write the state")
    return min(now + lifetime, horizon)
