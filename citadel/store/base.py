"""The protocols for a trust state and for CA files. Every write is conditional, so no writer needs to lead."""

import asyncio
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol

from citadel.durations import format_time, utc_now
from citadel.errors import CitadelError
from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.state import State

_ATTEMPTS = 20


class Conflict(CitadelError):
    """Someone else wrote first."""


@dataclass(frozen=True, slots=True)
class Stored:
    """A state, and the version that a write must name to replace it."""

    state: State
    version: str


@dataclass(frozen=True, slots=True)
class Reading:
    """What one read of the store found."""

    stored: Stored | None
    clock: datetime | None = None
    """The time according to the store, if it has a clock of its own."""

    def clock_problem(self, now: datetime) -> str | None:
        if self.clock is None or abs(self.clock - now) <= MAX_CLOCK_SKEW:
            return None
        return f"this clock says {format_time(now)} and the API server's {format_time(self.clock)}: correct it"


class Store(Protocol):
    """Keeps one trust state. `str` of it is its location, as users write it."""

    async def read(self) -> Reading:
        """Reads the state, and raises `DamagedState` for one that is there but cannot be used."""

    async def write(self, state: State, version: str | None) -> Stored:
        """Replaces `version`, or creates the state if that is None. Raises `Conflict` if that is not what is there."""


class Files(Protocol):
    """A set of CA files. `str` of it is its location, as users write it."""

    async def read(self) -> Mapping[str, bytes]:
        """Returns the files by name, or none if the location does not exist."""

    async def create(self, files: Mapping[str, bytes]) -> None:
        """Writes the files, and refuses to overwrite any."""


async def load(store: Store) -> State:
    return _found(store, await store.read()).state


async def update(store: Store, change: Callable[[State], State]) -> State:
    """Applies `change` to the latest state, and again if another writer gets there first."""
    for attempt in range(_ATTEMPTS):
        reading = await store.read()
        stored = _found(store, reading)
        if problem := reading.clock_problem(utc_now()):
            raise CitadelError(problem)
        try:
            return (await _save(store, stored, change(stored.state))).state
        except Conflict:
            await asyncio.sleep(random.uniform(0, 0.02 * (attempt + 1)))
    raise Conflict(f"{store} keeps changing under other writers: try again")


async def _save(store: Store, stored: Stored, changed: State) -> Stored:
    if changed == stored.state:
        return stored
    return await store.write(replace(changed, generation=stored.state.generation + 1), stored.version)


def _found(store: Store, reading: Reading) -> Stored:
    if reading.stored is None:
        raise CitadelError(
            f"there is no trust state at {store}: check --state, and the log of `citadel serve`, which creates one; "
            "if it was lost, use `citadel root restore`"
        )
    return reading.stored
