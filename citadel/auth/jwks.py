"""An issuer's published signing keys, kept current."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import structlog

from citadel.auth.tokens import KeySet
from citadel.errors import CitadelError

# Anyone can name an unknown key, so that must not decide how often the issuer is asked.
_PAUSE_SECONDS = 2.0

log = structlog.get_logger()


class JwksCache:
    """Fetches once a period, and sooner when asked. Each fetch replaces the whole set, so a withdrawn key goes."""

    def __init__(self, fetch: Callable[[], Awaitable[KeySet]], period: timedelta) -> None:
        self.current = KeySet("", {})
        self.problem: str | None = None
        self._fetch = fetch
        self._period = period
        self._fetched_at: float | None = None
        self._wanted = asyncio.Event()
        self._next_fetch = asyncio.Event()

    def age(self) -> timedelta:
        return timedelta.max if self._fetched_at is None else timedelta(seconds=time.monotonic() - self._fetched_at)

    def refetch_soon(self) -> None:
        self._wanted.set()

    async def refetched(self) -> None:
        """Waits for a fetch that begins after this call."""
        self.refetch_soon()
        await self._next_fetch.wait()

    async def run(self) -> NoReturn:
        while True:
            self._wanted.clear()
            done, self._next_fetch = self._next_fetch, asyncio.Event()
            await self._update()
            done.set()
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._period.total_seconds() - _PAUSE_SECONDS):
                    await self._wanted.wait()

    async def _update(self) -> None:
        started = time.monotonic()
        try:
            self.current = await self._fetch()
        except CitadelError as error:
            if str(error) != self.problem:
                log.warning("cannot fetch token signing keys", error=str(error))
            self.problem = str(error)
        else:
            self._fetched_at, self.problem = started, None
