"""Join tokens that end before they expire: those that were withdrawn, and one-time tokens that were spent.

A token is stored only once it has ended, so making one needs no write.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.trust.codec import check_room
from citadel.trust.state import State

MAX_ENDED = 2000
WITHDRAWN = ""
"""Stands in `State.ended_tokens` where a spent token has the request that spent it."""
# A replica whose clock is behind still takes a token for unexpired.
_KEPT_PAST_EXPIRY = timedelta(hours=1)


def token_id(expiry: int, digest: bytes) -> str:
    """An ID begins with the token's expiry, so that the ID alone says how long it must be remembered."""
    return f"{expiry:08x}-{digest[:6].hex()}"


def expiry_of(token: str) -> datetime:
    return datetime.fromtimestamp(int(token.partition("-")[0], 16), UTC)


def withdrawn(state: State, token: str, now: datetime) -> State:
    if now >= expiry_of(token):
        raise CitadelError(f"that token expired at {format_time(expiry_of(token))}, so it needs no withdrawal")
    if token in state.ended_tokens:
        how = "withdrawn" if state.ended_tokens[token] == WITHDRAWN else "used"
        raise CitadelError(f"that token was {how} already, and works no more. `citadel revoke` ends what it was given")
    return _ended(state, token, WITHDRAWN).noting(now, f"The join token {token} is withdrawn")


def spent(state: State, token: str, request_id: str) -> State:
    """Gives a one-time token to a request, unless it has ended. The first such write to be stored wins."""
    return state if token in state.ended_tokens else _ended(state, token, request_id)


def without_expired_tokens(state: State, now: datetime) -> State:
    kept = {token: by for token, by in state.ended_tokens.items() if now < expiry_of(token) + _KEPT_PAST_EXPIRY}
    return state if kept == state.ended_tokens else replace(state, ended_tokens=kept)


def with_lost_endings(state: State, other: State, now: datetime) -> State:
    """Takes over what another copy of the state knows. No ending is ever undone, so a missing one was lost."""
    if other.restored > state.restored:  # That mark ends every one-time token from before the restore.
        state = replace(state, restored=other.restored)
    missing = other.ended_tokens.keys() - state.ended_tokens.keys()
    lost = {token: other.ended_tokens[token] for token in missing if now < expiry_of(token)}
    return replace(state, ended_tokens={**state.ended_tokens, **lost}) if lost else state


def _ended(state: State, token: str, by: str) -> State:
    if len(state.ended_tokens) >= MAX_ENDED:
        raise CitadelError(
            f"{MAX_ENDED} join tokens are spent or withdrawn, which is the limit: wait until some have expired, "
            "and give tokens a shorter --ttl"
        )
    return check_room(replace(state, ended_tokens={**state.ended_tokens, token: by}))
