"""Stores the use of one-time join tokens, many in one write."""

import asyncio

from citadel.ca.reconciler import Reconciler
from citadel.errors import CitadelError, Unavailable
from citadel.trust.join_tokens import Spend, spent


class Spender:
    """One write is under way at a time. With one for each request, a fleet that joins at once would only conflict."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler, self._turn = reconciler, asyncio.Lock()
        self._waiting: list[Spend] = []

    async def spend(self, spend: Spend) -> None:
        """Returns once a write has been tried for it. The replica's state then says whose the token is, if anyone's."""
        self._waiting.append(spend)
        try:
            async with self._turn:
                if spend in self._waiting:
                    batch, self._waiting = self._waiting, []
                    await self._reconciler.update(lambda state: spent(state, batch))
                    await self._reconciler.next_pass()
        except CitadelError as error:
            raise Unavailable("join_token_unspent", f"the use of a one-time token cannot be stored: {error}") from None
        finally:
            if spend in self._waiting:  # Its caller has given up, and keeps the token.
                self._waiting.remove(spend)
