"""Join tokens that end before they expire: those that were withdrawn, and one-time tokens that were spent.

A token is stored only once it has ended, so making one needs no write.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from citadel.durations import format_time
from citadel.errors import CitadelError
from citadel.trust.revocation.entries import revoked_leaves
from citadel.trust.room import check_incident_room, check_room
from citadel.trust.state import State

MAX_ENDED = 2000
WITHDRAWN = ""
"""Stands in `State.ended_tokens` where a spent token has its `Spend`."""
# A replica whose clock is behind still takes a token for unexpired.
_KEPT_PAST_EXPIRY = timedelta(hours=1)
_RETRIED_WITHIN = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Spend:
    """The use of a one-time token. It names the key, so that a holder who missed the reply can ask again."""

    token: str
    request: str
    key_id: str = ""
    at: datetime | None = None

    @classmethod
    def parse(cls, token: str, stored: str) -> "Spend":
        """A stored spend may name only its request. No key can repeat that."""
        if not (found := re.fullmatch(r"(\S+) (\w+) ([0-9]{1,11})", stored)):
            return cls(token, stored)
        return cls(token, found[1], found[2], datetime.fromtimestamp(int(found[3]), UTC))

    def __str__(self) -> str:
        return f"{self.request} {self.key_id} {int(self.at.timestamp())}" if self.at else self.request

    def may_be_repeated(self, state: State, now: datetime) -> bool:
        """Whoever steals a VM's key finds its token beside it. So a retry must come soon, and before any revocation."""
        if not self.at or now >= self.at + _RETRIED_WITHIN:
            return False
        return all(leaf.revoked < self.at for leaf in revoked_leaves(state))


def token_id(expiry: int, digest: bytes) -> str:
    """An ID begins with the token's expiry, so that the ID alone says how long it must be remembered."""
    return f"{expiry:08x}-{digest[:6].hex()}"


def expiry_of(token: str) -> datetime:
    return datetime.fromtimestamp(int(token.partition("-")[0], 16), UTC)


def withdrawn(state: State, token: str, now: datetime) -> State:
    if now >= expiry_of(token):
        raise CitadelError(f"that token expired at {format_time(expiry_of(token))}, so it needs no withdrawal")
    if state.access.ended_tokens.get(token) == WITHDRAWN:
        raise CitadelError(
            "that token was withdrawn already, and works no more. `citadel revoke` ends what it was given"
        )
    changed = state.having(replace(state.access, ended_tokens={**state.access.ended_tokens, token: WITHDRAWN}))
    return check_incident_room(changed).noting(now, f"The join token {token} is withdrawn")


def spent(state: State, spends: Iterable[Spend]) -> State:
    """Gives each one-time token that has not ended to its first spend, as far as there is room."""
    ended = dict(state.access.ended_tokens)
    for spend in spends:
        if spend.token not in ended:
            _check_count(state)
            if len(ended) < MAX_ENDED:
                ended[spend.token] = str(spend)
    if ended == state.access.ended_tokens:
        return state
    return check_room(state, state.having(replace(state.access, ended_tokens=ended)))


def without_expired_tokens(state: State, now: datetime) -> State:
    kept = {token: by for token, by in state.access.ended_tokens.items() if now < expiry_of(token) + _KEPT_PAST_EXPIRY}
    return state if kept == state.access.ended_tokens else state.having(replace(state.access, ended_tokens=kept))


def _check_count(state: State) -> None:
    if len(state.access.ended_tokens) >= MAX_ENDED:
        raise CitadelError(
            f"{MAX_ENDED} join tokens are spent or withdrawn, which is the limit: wait until some have expired, "
            "and give tokens a shorter --ttl"
        )
