"""Lets calls through in batches, which under load takes far less CPU.

The code for one whole call does not fit in a core's caches, but that for each step does. So calls wait to start
together, and at `next_step` each waits for the rest of its batch.
"""

import asyncio
from collections import deque

BATCH = 64
# gRPC hands over one call at a time. Taking in more than are served moves a backlog from its queue into this one,
# where --max-calls and the metrics see it. Taking in many more would leave no time for anything but refusals.
_MOST_ARRIVALS = BATCH * 5 // 4
_TICK_SECONDS = 0.002
_MOST_TICKS = 20
# The last batch keeps new calls out for the first tick.
_TICKS_IN_A_LULL = 2


class Batches:
    """Holds calls as they arrive, and starts up to `BATCH` of them together."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._arrivals = 0
        self._dispatcher: asyncio.Task[None] | None = None

    def count_arrival(self) -> None:
        """Counts a call, even one that is refused at once."""
        self._arrivals += 1

    async def turn(self) -> None:
        """Waits for this call's batch, in order of arrival. A call that comes alone waits for one tick."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        if self._dispatcher is None or self._dispatcher.done():
            self._dispatcher = asyncio.create_task(self._let_all_through())
        await turn

    async def _let_all_through(self) -> None:
        while self._waiting:
            await self._gather()
            self._arrivals = 0
            for _ in range(min(BATCH, len(self._waiting))):
                if not (turn := self._waiting.popleft()).cancelled():
                    turn.set_result(None)

    async def _gather(self) -> None:
        quiet_ticks = 0
        for _ in range(_MOST_TICKS):
            before = self._arrivals
            await asyncio.sleep(_TICK_SECONDS)
            quiet_ticks = quiet_ticks + 1 if self._arrivals == before else 0
            if self._arrivals >= _MOST_ARRIVALS or quiet_ticks >= min(_TICKS_IN_A_LULL, len(self._waiting)):
                return


async def next_step() -> None:
    await asyncio.sleep(0)
