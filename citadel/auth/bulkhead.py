"""Limits the outside calls that requests can cause.

Callers that are trusted differently wait in different bulkheads, so that one kind cannot crowd out another.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from citadel.errors import Overloaded, Refusal, Unauthenticated, Unavailable

_Result = TypeVar("_Result")

# Queueing included. A token check and a look-up together stay well inside the time limit of a call.
DEADLINE_SECONDS = 4.0
_MAX_SENDERS = 4096


class Budget:
    """Limits how often each sender's calls may fail. A call is charged before it starts, and refunded on success."""

    def __init__(self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._price = 1 / per_second
        self._credit = (burst - 0.5) * self._price
        self._clock = clock
        self._paid_off_at: dict[Hashable, float] = {}

    def allows(self, sender: Hashable = None) -> bool:
        return self._paid_off_at.get(sender, 0) - self._clock() < self._credit

    def charge(self, sender: Hashable = None) -> None:
        self._paid_off_at[sender] = max(self._paid_off_at.pop(sender, 0), self._clock()) + self._price
        if len(self._paid_off_at) > _MAX_SENDERS:
            del self._paid_off_at[next(iter(self._paid_off_at))]

    def refund(self, sender: Hashable = None) -> None:
        if sender in self._paid_off_at:
            self._paid_off_at[sender] -= self._price


@dataclass(slots=True)
class _Flight(Generic[_Result]):
    """One call, and the number of requests that wait for it."""

    task: asyncio.Task[_Result] = field(init=False)
    waiters: int = 0
    begun: bool = False


class Bulkhead(Generic[_Result]):
    """Allows `running` calls at once and `queue` waiting requests. `failures` limits all senders together."""

    def __init__(self, what: str, *, running: int, queue: int, failures: Budget | None = None) -> None:
        self._what = what
        self._running = asyncio.Semaphore(running)
        self._queue = queue
        self._waiting = 0
        self._flights: dict[object, _Flight[_Result]] = {}
        self._each_sender = Budget(per_second=5, burst=20)
        self._all_senders = failures
        self._outage: str | None = None

    async def run(self, key: object, sender: Hashable, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Requests with the same key share one call, which is dropped when the last of them leaves."""
        if self._waiting >= self._queue:
            raise self._turned_away(f"{self._queue} requests already wait for {self._what}")
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            self._charge(sender)
            flight = self._flights[key] = _Flight()
            flight.task = asyncio.create_task(self._call(flight, sender, call))
            # The last waiter may leave just as the call fails.
            flight.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._waiting += 1
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            self._waiting -= 1
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]

    async def run_afresh(self, key: object, sender: Hashable, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Works like `run`, but the result comes from a call that began after this request did."""
        if (flight := self._flights.get(key)) and flight.begun and not flight.task.done():
            # Waiting it out lets all the latecomers share the next call.
            with suppress(Unauthenticated):
                await self.run(key, sender, call)
        return await self.run(key, sender, call)

    def _charge(self, sender: Hashable) -> None:
        if not self._each_sender.allows(sender) or (self._all_senders and not self._all_senders.allows()):
            raise self._turned_away(f"too many requests have just failed {self._what}")
        self._each_sender.charge(sender)
        if self._all_senders:
            self._all_senders.charge()

    def _turned_away(self, limit: str) -> Refusal:
        """Returns the refusal for a request that is over a limit.

        A caller can fill a bulkhead at will, so that alone must never count as an outage, in which stale caches
        serve.
        """
        if self._outage:
            return Unavailable("auth_unavailable", f"{limit}, and the last got no answer ({self._outage})", "retry")
        return Overloaded("auth_overloaded", limit, "retry")

    async def _call(
        self, flight: _Flight[_Result], sender: Hashable, call: Callable[[], Awaitable[_Result]]
    ) -> _Result:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS), self._running:
                flight.begun = True
                result = await call()
        except (TimeoutError, Unavailable) as error:
            self._each_sender.refund(sender)  # An outage is not the sender's fault.
            if isinstance(error, Unavailable):
                self._outage = error.detail
                raise
            self._outage = f"{self._what} took over {DEADLINE_SECONDS:g} s"
            raise Unavailable("auth_unavailable", self._outage, "retry") from None
        except Refusal:
            self._outage = None
            raise
        self._outage = None
        self._each_sender.refund(sender)
        if self._all_senders:
            self._all_senders.refund()
        return result
