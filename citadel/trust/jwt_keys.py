"""The keys that sign JWT-SVIDs. Each has a stored period of signing, and no token outlives the key's stored end.

A period is cut short no sooner than every replica must have read the state again. So a stale replica can never sign a
token whose key has left the bundle, just as none can pass a horizon.
"""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from citadel.errors import InvalidRequest, Unavailable
from citadel.pki.keys import KeyRef, PublicKey, describe_key
from citadel.trust.needs import NewJwtKey
from citadel.trust.state import JwtKey, State
from citadel.trust.targets import successor


def jwt_terms(state: State, now: datetime) -> tuple[JwtKey, str, datetime]:
    """Returns the key, the issuer and the end of a token that is signed now."""
    if (policy := state.policy.jwt) is None:
        raise InvalidRequest("jwt_disabled", "this CA issues no JWT-SVIDs", "start it with --jwt-issuer")
    for key in reversed(state.federation.jwt_keys):
        if key.signs_from <= now < key.signs_until:
            return key, policy.issuer, min(now + policy.lifetime, key.expires)
    fix = "see `citadel root status`, and let this replica write the state"
    raise Unavailable("jwt_key_missing", "no JWT key may sign just now", fix)


def jwt_key_need(state: State, now: datetime) -> NewJwtKey | None:
    """Returns the need for the next key, when it is time to publish one."""
    if (policy := state.policy.jwt) is None:
        return None
    need = NewJwtKey(policy.key_type, successor(state, now).key_store)
    if not state.federation.jwt_keys:
        return need
    last = state.federation.jwt_keys[-1]
    is_outdated = (
        describe_key(last.public_key) != need.key_type
        or (need.key_store and not last.key.in_hsm)
        or last.expires < last.signs_until + policy.lifetime
        or last.signs_until > now + policy.key_lifetime + state.policy.slack
    )
    is_due = now >= last.signs_until - state.policy.partner_wait - min(state.policy.slack, policy.key_lifetime / 10)
    # A key that still waits for its turn is not overtaken, or replicas with different settings would pile keys up.
    return need if now >= last.signs_from and (is_due or is_outdated) else None


def with_jwt_key(
    state: State, reference: KeyRef, public_key: PublicKey, now: datetime, max_staleness: timedelta
) -> State:
    """Adds a key. The first signs at once. Any other waits until verifiers have had time to fetch it."""
    policy, keys = state.policy.jwt, state.federation.jwt_keys
    assert policy, "a key is made only for a need"
    start = now + state.policy.partner_wait if keys else state.surely_past(now)
    if keys:
        # The present key lasts until then, even if it was due while no replica ran. If it is replaced early, as for
        # one in an HSM, it must not stay trusted for the rest of its period.
        last = _stopped(keys[-1], now + max_staleness, policy.lifetime)
        last = replace(
            last, signs_until=max(last.signs_until, start), expires=max(last.expires, start + policy.lifetime)
        )
        keys = (*keys[:-1], last)
    until = max(start, now) + policy.key_lifetime
    added = JwtKey(reference, public_key, start, until, until + policy.lifetime)
    return _with_keys(state, (*keys, added)).noting(now, f"JWT key {added.id[:8]} is published")


def without_ended_jwt_keys(state: State, now: datetime, max_staleness: timedelta) -> State:
    """Drops the keys whose last token has ended. The newest stays while JWTs are on, as verifiers know no other."""
    if not state.policy.jwt:
        end = now + max_staleness
        state = _with_keys(state, (_stopped(key, end) for key in state.federation.jwt_keys if key.signs_from <= end))
    kept = state.federation.jwt_keys[-1:] if state.policy.jwt else ()
    for key in state.federation.jwt_keys:
        if key not in kept and now >= key.expires + state.policy.margin:
            state = _with_keys(state, (other for other in state.federation.jwt_keys if other != key))
            state = state.noting(now, f"The last token of JWT key {key.id[:8]} has ended; the key is dropped")
    return state


def _with_keys(state: State, keys: Iterable[JwtKey]) -> State:
    return state.having(replace(state.federation, jwt_keys=tuple(keys)))


def _stopped(key: JwtKey, end: datetime, lifetime: timedelta = timedelta(0)) -> JwtKey:
    """Ends a key's turn by `end`. Its last token keeps the time that it would have had, or `lifetime` if longer."""
    until = min(key.signs_until, end)
    return replace(
        key, signs_until=until, expires=min(key.expires, until + max(lifetime, key.expires - key.signs_until))
    )
