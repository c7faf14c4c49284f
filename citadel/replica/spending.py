"""Stores the use of one-time join tokens, many in one write."""

import asyncio
from collections.abc import Awaitable, Callable

from citadel.errors import CitadelError, Unavailable
from citadel.trust.join_tokens import Spend, spent
from citadel.trust.state import State


class Spender:
    """One write is under way at a time. With one for each request, a fleet that joins at once would only conflict."""

    def __init__(
        self, update: Callable[[Callable[[State], State]], Awaitable[State]], read_again: Callable[[], Awaitable[None]]
    ) -> None:
        self._update, self._read_again, self._turn = update, read_again, asyncio.Lock()
        self._waiting: list[Spend] = []

    async def spend(self, spend: Spend) -> None:
        self._waiting.append(spend)
        try:
            async with self._turn:
                if spend in self._waiting:
                    batch, self._waiting = self._waiting, []
                    await self._update(lambda state: spent(state, batch))
                    await self._read_again()
        except CitadelError as error:
            raise Unavailable("join_token_unspent", f"the use of a one-time token cannot be stored: {error}") from None
        finally:
            if spend in self._waiting:  # Its caller has given up, and keeps the token.
                self._waiting.remove(spend)
