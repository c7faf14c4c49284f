"""Signers, epochs and keys come from one copy, whole. What either copy gave up in an emergency stays given up."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise, starmap

from citadel.durations import format_time
from citadel.pki.certificates import fingerprint, name_of
from citadel.pki.keys import KeyRef, key_id
from citadel.pki.paths import issued_by
from citadel.trust.admission import certificate_problems
from citadel.trust.crossing import ONLY_AN_EMERGENCY, can_bridge
from citadel.trust.renewal import renews_at
from citadel.trust.revocation.entries import dropped_signers
from citadel.trust.rules import acceptance_lapses
from citadel.trust.state import Emergency, Epoch, Restore, Rotation, SigningConfig, State
from citadel.trust.stolen import (
    MAX_STOLEN,
    barred_after,
    is_destroyable,
    secrets_held,
    stolen_after,
    to_revoke,
    unrevoked,
)

_EXPIRY_WARNING = timedelta(days=30)


def merge(state: State, other: State, now: datetime) -> State:
    ours, theirs = state.rotation, other.rotation
    stolen = {*ours.stolen, *(path for path in theirs.stolen if max(now, state.written) < path[0].not_valid_after_utc)}
    by_age = sorted(stolen, key=lambda path: (path[0].not_valid_before_utc, [*map(fingerprint, path)]))
    return state.having(
        Rotation(
            target=ours.target,
            epochs=ours.epochs,
            keys=ours.keys,
            previous=ours.previous,
            moved_keys=ours.moved_keys,
            generated=ours.generated,
            bridges=ours.bridges,
            retired=ours.retired,
            barred=tuple(sorted({*ours.barred, *theirs.barred})),
            left=tuple(sorted({*ours.left, *theirs.left})),
            dropped=ours.dropped,
            dropped_intermediates=ours.dropped_intermediates,
            doomed=ours.doomed,
            stolen=tuple(by_age[-MAX_STOLEN:]),
            split_until=ours.split_until,
            fresh_starts=ours.fresh_starts,
        )
    )


def after_restore(state: State, restore: Restore) -> State:
    """Every epoch is held, since nobody knows what was issued after this copy was made."""
    old, later = state.rotation, (restore.record or state).rotation
    lost = [name for name in (*later.dropped, *later.keys) if name not in old.keys and name not in old.dropped]
    paths = (*later.dropped_intermediates, *(each.path for each in later.authorities if each.key_id in lost))
    roots = {root for authority in old.authorities for root in authority.roots}
    ours = (path for path in paths if path[1:] and path[-1] in roots and all(starmap(issued_by, pairwise(path))))
    return state.having(
        Rotation(
            target=old.target,
            epochs=tuple(replace(epoch, held=True) for epoch in old.epochs),
            keys=old.keys,
            previous=old.previous,
            moved_keys=old.moved_keys,
            generated=old.generated,
            bridges=old.bridges,
            retired=tuple(dict.fromkeys((*old.retired, *later.retired))),
            barred=tuple(dict.fromkeys((*old.barred, *later.barred))),
            left=old.left,
            dropped={**old.dropped, **dict.fromkeys(lost, KeyRef())},
            dropped_intermediates=tuple(dict.fromkeys((*old.dropped_intermediates, *ours))),
            doomed=old.doomed,
            stolen=old.stolen,
            split_until=old.split_until,
            fresh_starts=old.fresh_starts,
        )
    )


def after_emergency(state: State, emergency: Emergency) -> State:
    """Every key that the state or a backup has held is barred. The new signer signs at once, against rule 2."""
    old, now, signer = state.rotation, emergency.now, emergency.signer
    held, barred = secrets_held(state), barred_after(state)
    replaced = (key for name, key in held if signer or name not in old.keys)
    doomed = {**old.doomed, **{str(key): now for key in replaced if is_destroyable(key)}}
    roots = [root for epoch in old.epochs for root in epoch.config.own_roots] if signer else []
    kept = {key_id(root.public_key()) for root in (signer.target if signer else old.target).authority.roots}
    going = (name for name in (*old.retired, *(key_id(root.public_key()) for root in roots)) if name not in kept)
    left, stolen = tuple(dict.fromkeys((*old.left, *going))), stolen_after(state, now)
    if signer is None:  # The present one goes on until the upstream answers.
        return state.having(replace(old, barred=barred, left=left, dropped={}, doomed=doomed, stolen=stolen))
    config = SigningConfig(signer.target.authority, extra_roots=state.inputs.extra_roots)
    return state.having(
        Rotation(
            target=replace(signer.target, cross=None),
            epochs=(Epoch(state.newest.number + 1, config, opened=now, horizon=now),),
            keys={config.authority.key_id: signer.key},
            previous=None,
            moved_keys={},
            generated=(),
            bridges=(),
            retired=old.retired,
            barred=barred,
            left=left,
            dropped={},
            dropped_intermediates=(),
            doomed=doomed,
            stolen=stolen,
            split_until=max(old.split_until or now, *(dropped.horizon for dropped in old.epochs)),
            fresh_starts=old.fresh_starts + 1,
        )
    )


def warnings(state: State, now: datetime) -> list[str]:
    found = [*certificate_problems(state, now), *_ztunnel_restart(state, now), *_expiring(state, now)]
    found += [
        f"proxies accept a stolen intermediate: {to_revoke(each)}; then supply that CRL"
        for each in unrevoked(state, now)
    ]
    if (split_until := state.rotation.split_until) and now < split_until:
        effect = "trust the old root and refuse the rest"
        if dropped_signers(state):
            effect = "hold certificates from the dropped signer"
        found.append(
            f"after the emergency, workloads that have not renewed or restarted {effect}, until "
            f"{format_time(split_until)} at the latest"
        )
    lapse = acceptance_lapses(state.newest.config, state.older_live(now), state.policy, now)
    if state.newest.config.cross and lapse and lapse < now + state.policy.reach:
        deadline = format_time(lapse - state.policy.margin)
        found.append(
            f"the cross-certificate is not being renewed, so signing stops at {deadline}: "
            f"let a replica use the old root's key, or supply a new --cross-cert; {ONLY_AN_EMERGENCY}"
        )
    if (signer := state.newest.config.authority).key_id in state.rotation.barred and not state.renewal.is_emergency:
        found.append(
            f"the stolen {name_of(signer.signer)} still signs: `citadel root rotate --emergency` ends that now"
        )
    found += [f"the stolen key {uri} has yet to be destroyed in its HSM" for uri in state.rotation.doomed]
    if state.rotation.moved_keys:
        found.append("a signing key has a new place, and its old one stays in use until a replica signs from there")
    return found


def _expiring(state: State, now: datetime) -> Iterator[str]:
    target, due = state.target.authority, renews_at(state)
    for certificate in dict.fromkeys((*target.path, *target.roots, *state.inputs.extra_roots)):
        expiry = certificate.not_valid_after_utc
        # A renewal that fails has a warning of its own, so an upstream's signer needs this one only if nobody asks.
        renews_itself = certificate == target.signer and due and (now < due or state.renewal.job)
        if expiry < now + _EXPIRY_WARNING and not renews_itself:
            yield f"{name_of(certificate)} {'expired' if expiry <= now else 'expires'} at {format_time(expiry)}"


def _ztunnel_restart(state: State, now: datetime) -> list[str]:
    """Warns of a rotation after which a ztunnel that read the roots only at its start could not reach the CA."""
    if not (state.rotating and state.policy.node_proxies):
        return []
    leaving = {epoch.config.authority for epoch in state.live(now)} - {state.target.authority}
    if all(can_bridge(state, authority, now) for authority in leaving):
        return []
    deadline = "the new one signs"
    if state.target.cross:
        deadline += " without a cross-certificate"
    return [
        "the CA's own TLS certificate cannot be made to chain to the old root, and older ztunnels (up to 1.28.5, and "
        "1.29.0 and 1.29.1) read its roots only at start: restart them after both roots are published, and before "
        f"{deadline}. `citadel doctor` looks for them"
    ]
