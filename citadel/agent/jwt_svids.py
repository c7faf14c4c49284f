"""Gets JWT-SVIDs from the CA, and keeps each for half of its life, so that a workload may ask for every request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from citadel.agent.client import NoJwtSvid
from citadel.agent.identity import Identity
from citadel.durations import utc_now
from citadel.errors import CitadelError
from citadel.pki.jwt_svid import unverified

MAX_KEPT = 64
RENEWAL_SECONDS = 1.0
_REST = timedelta(seconds=5)
Audiences = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Kept:
    token: str = field(repr=False)
    subject: str
    key_id: str
    received: datetime
    expires: datetime

    def is_usable(self, identity: Identity, now: datetime) -> bool:
        """An emergency withdraws the key, and with it every token."""
        keys = identity.jwt_keys[identity.spiffe_id.trust_domain]
        return self.subject == str(identity.spiffe_id) and self.key_id in keys and self.received <= now < self.expires

    def is_fresh(self, identity: Identity, now: datetime) -> bool:
        return self.is_usable(identity, now) and now - self.received < self.expires - now


class JwtSvids:
    """The tokens of one agent, by their audiences."""

    def __init__(
        self, issue: Callable[[Identity, Sequence[str]], Awaitable[str]], now: Callable[[], datetime] = utc_now
    ) -> None:
        self._issue, self._now = issue, now
        self._kept: dict[Audiences, _Kept] = {}
        self._failed: datetime | None = None
        # One call at a time, so that a busy workload costs the CA one connection, and asks for each token once.
        self._turn = asyncio.Lock()

    async def token(self, identity: Identity, audiences: Audiences) -> str:
        """While the CA is away or being asked, a token is given until it expires. After a refusal it is not."""
        kept, now = self._kept.get(audiences), self._now()
        if kept and kept.is_usable(identity, now):
            is_resting = self._failed is not None and abs(now - self._failed) < _REST
            if kept.is_fresh(identity, now) or self._turn.locked() or is_resting:
                return kept.token
            try:
                # A CA that hangs must not use up the deadline of a workload whose token is still good.
                async with asyncio.timeout(RENEWAL_SECONDS):
                    return await self._fetch(identity, audiences)
            except NoJwtSvid:
                raise
            except (CitadelError, TimeoutError):
                self._failed = self._now()
            if kept.is_usable(identity, self._now()):
                return kept.token
        return await self._fetch(identity, audiences)

    async def _fetch(self, identity: Identity, audiences: Audiences) -> str:
        async with self._turn:
            if (kept := self._kept.get(audiences)) and kept.is_fresh(identity, self._now()):
                return kept.token
            try:
                return self._keep(identity, audiences, await self._issue(identity, audiences))
            except NoJwtSvid:
                self._kept.clear()
                raise

    def _keep(self, identity: Identity, audiences: Audiences, token: str) -> str:
        header, claims = unverified(token)
        if claims.get("sub") != str(identity.spiffe_id):
            raise NoJwtSvid(f"the CA named {claims.get('sub')!r:.300}, but this agent serves {identity.spiffe_id}")
        try:
            expires = datetime.fromtimestamp(claims["exp"], UTC)
        except (KeyError, OSError, OverflowError, TypeError, ValueError):
            raise CitadelError("the CA's token has no expiry") from None
        self._kept.pop(audiences, None)
        self._kept[audiences] = _Kept(token, claims["sub"], str(header.get("kid")), self._now(), expires)
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]
        return token
