"""Keeps a valid identity in hand, whether or not anyone is asking for it."""

import random
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

import structlog

from citadel.agent.identity import Identity, check_successor
from citadel.agent.issuer import Issuer
from citadel.agent.schedule import TICK, Plan, after_failure, after_success
from citadel.agent.settings import AgentSettings
from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError

log = structlog.get_logger()


class Renewer:
    def __init__(
        self,
        settings: AgentSettings,
        issuer: Issuer,
        deliver: Callable[[Identity], Awaitable[None]],
        now: Callable[[], datetime] = utc_now,
        draw: Callable[[], float] = random.random,
    ) -> None:
        self._settings, self._issuer, self._deliver, self._now, self._draw = settings, issuer, deliver, now, draw
        self._may_resume = True
        self.plan = Plan(now(), now())
        self.current: Identity | None = None
        self.problem = ""
        self.successes = 0
        self.failures = 0

    async def step(self) -> timedelta:
        """Renews if that is due, and says how long to wait before the next step."""
        # A VM's stored certificate says who it is. Elsewhere the token does, so the files are only a fallback.
        if self._settings.mtls_addr or self.problem:
            await self._resume()
        new_token = await self._issuer.poll_token()
        if await self._roots_are_new() or new_token or self.plan.is_due(self._now()):
            await self._renew()
        return min(TICK, self.plan.due - self._now())

    async def _roots_are_new(self) -> bool:
        roots = await self._issuer.poll_roots()
        known = frozenset(self.current.roots) if self.current and not self.problem else None
        return roots is not None and roots != known

    async def _resume(self) -> None:
        if self.current or not self._may_resume:
            return
        self._may_resume = False
        try:
            stored = await self._issuer.stored()
        except CitadelError as error:
            log.warning("resume_failed", cause=str(error), fix="a new token is needed, unless the present one is valid")
            return
        if stored:
            await self._adopt(stored, "resumed")

    async def _renew(self) -> None:
        try:
            identity = await self._issuer.issue(self.current)
            if self.current:
                check_successor(self.current, identity)
        except Exception as error:  # even a fault of our own must end in a later retry, not an immediate one
            self._failed(error)
            return
        ratio, jitter = self._settings.grace_ratio, self._settings.grace_jitter
        self.plan = after_success(self._now(), identity.expires, ratio, jitter, self._draw())
        self.problem = ""
        self.successes += 1
        await self._adopt(identity, "renewed")

    def _failed(self, error: Exception) -> None:
        expires = self.current.expires if self.current else None
        self.plan = after_failure(self.plan, self._now(), expires, self._draw())
        self.problem = str(error) or type(error).__name__
        self.failures += 1
        log.warning(
            "renewal_failed",
            cause=self.problem,
            expires=expires and format_time(expires),
            next_attempt=format_time(self.plan.due),
            exc_info=not isinstance(error, CitadelError),
        )

    async def _adopt(self, identity: Identity, event: str) -> None:
        self.current = identity
        await self._deliver(identity)
        log.info(
            event,
            identity=str(identity.spiffe_id),
            serial=identity.serial,
            expires=format_time(identity.expires),
            roots=len(identity.roots),
            next_attempt=format_time(self.plan.due),
        )
