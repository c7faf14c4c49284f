"""Holds and publication, which keep an epoch live beyond its horizon, and the settings that replicas store."""

from dataclasses import fields, replace
from datetime import datetime

from citadel.errors import CitadelError
from citadel.trust.state import Epoch, JwtPolicy, SharedSettings, State


def oldest_held(state: State, now: datetime) -> Epoch | None:
    return next((epoch for epoch in state.live(now) if epoch.held), None)


def release(state: State, now: datetime) -> State:
    """Ends the oldest hold, once other CAs have left that epoch. Their last leaves get one more lifetime."""
    epoch = oldest_held(state, now)
    if epoch is None:
        raise CitadelError("nothing is on hold, so there is nothing to release")
    latest = max(now, state.written)  # a clock that is behind must not shorten the wait
    released = replace(epoch, held=False, horizon=max(epoch.horizon, latest + state.policy.lifetime))
    return state.with_epoch(released).noting(now, f"Epoch {epoch.number} is released")


def release_all(state: State, now: datetime) -> State:
    state = release(state, now)
    while oldest_held(state, now):
        state = release(state, now)
    return state


def hold_for_export(state: State, now: datetime) -> State:
    """Holds the newest epoch, since whoever is given its key can sign leaves that the horizon does not bound."""
    if state.rotating:
        raise CitadelError("a rotation is under way, which istiod could not carry on: let it finish, or abort it")
    if state.rotation.keys[state.target.authority.key_id].in_hsm:
        raise CitadelError("the key never leaves its HSM: first rotate to CA files, with --to")
    return state.with_epoch(replace(state.newest, held=True)).noting(now, "The signing key was exported")


def mark_published(state: State, epoch_number: int, now: datetime, refusal: str = "") -> State:
    """Records that every published object shows this epoch. The margin of each earlier one runs from now."""
    epochs = tuple(
        replace(epoch, published=False, replaced=now) if epoch.published and epoch.number < epoch_number else epoch
        for epoch in state.rotation.epochs
    )
    if (record := state.revocation.own) and record.unpublished:
        propagated_at = record.propagated_at and max(record.propagated_at, now + state.policy.margin)
        own = replace(record, unpublished=False, propagated_at=propagated_at)
        state = state.having(replace(state.revocation, own=own))
    return with_publisher_report(state.having(replace(state.rotation, epochs=epochs)), refusal=refusal)


def with_publisher_report(state: State, *, problem: str = "", refusal: str = "") -> State:
    """Records what troubles the publisher, unless publishing has been turned off: nothing would then clear it."""
    if not state.policy.publishing:
        problem = refusal = ""
    return state.having(replace(state.journal, publication_problem=problem, publication_refusal=refusal))


def mark_unpublished(state: State, now: datetime) -> State:
    """Records that a cluster may still show the earlier live epochs, so that a rotation under way waits for it."""
    if state.rotating and state.policy.publishing:
        for epoch in state.older_live(now):
            state = state.with_epoch(replace(epoch, published=True))
    return state


def check_same_mesh(stored: SharedSettings, own: SharedSettings) -> None:
    """Refuses a replica of another trust domain, unless one side lists the other as an alias."""
    if stored.trust_domain not in (own.trust_domain, *own.aliases) and own.trust_domain not in stored.aliases:
        raise CitadelError(
            f"this trust state serves {stored.trust_domain}, and TRUST_DOMAIN is {own.trust_domain}: correct it, or to "
            f"change the mesh's domain also give --trust-domain-aliases {stored.trust_domain}"
        )


def with_policy(state: State, policy: SharedSettings, now: datetime) -> State:
    changes = [
        f"{field.name.replace('_', ' ')} from {_shown(old)} to {_shown(new)}"
        for field in fields(policy)
        if (old := getattr(state.policy, field.name)) != (new := getattr(policy, field.name))
    ]
    if not changes:
        return state
    if not policy.publishing:
        state = mark_published(state, state.newest.number, now)
    if state.policy.crl_file and not policy.crl_file:
        state = state.having(replace(state.revocation, supplied=(), checked_at=None))
    return replace(state, policy=policy).noting(now, f"A replica changed the settings: {', '.join(changes)}")


def _shown(setting: object) -> str:
    if isinstance(setting, JwtPolicy):
        return f"{setting.issuer} ({setting.lifetime}, {setting.key_type} for {setting.key_lifetime})"
    if isinstance(setting, bool):
        return "on" if setting else "off"
    if isinstance(setting, tuple):
        setting = " and ".join(setting)
    return "none" if setting in ("", None) else str(setting)
