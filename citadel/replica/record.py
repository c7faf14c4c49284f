"""A replica's uses of the public record: to notice a state that was lost or went back, and to mend the record."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

import structlog

from citadel.ca.signer import new_join_key
from citadel.errors import CitadelError, Forbidden
from citadel.store.base import Store, read_record, replace_record
from citadel.trust.codec import DamagedState, encode_record
from citadel.trust.recovery import BeforeEmergency, inheriting, restored_state
from citadel.trust.state import Restore, State, Unstarted

log = structlog.get_logger()
_LOOK_SECONDS, _RECHECK_SECONDS = 1.0, 10.0
_WAYS_ON = "put it back with `citadel root restore`, or give --new-root to start afresh without its denials"


async def check_nothing_is_lost(store: Store, *, new_root: bool) -> State | None:
    """Call this where there is no state. Returns the record that a fresh start inherits from, if there is one."""
    try:
        record = await read_record(store, "")
    except Forbidden as error:
        log.warning("cannot read the public record, which would show that a state was lost", problem=str(error))
        return None
    except DamagedState:
        if new_root:
            return None
        raise CitadelError(f"there is no trust state, but {store.record} shows that one was lost: {_WAYS_ON}") from None
    if record and not new_root:
        raise CitadelError(f"there is no trust state, but {store.record} shows that {record.id} was lost: {_WAYS_ON}")
    return record


def afresh(first: State | Unstarted, record: State | None) -> State | Unstarted:
    try:
        return inheriting(first, record) if record and isinstance(first, State) else first
    except CitadelError as error:
        raise CitadelError(f"the mesh cannot start afresh with this CA, as {error}: give it another") from None


def caught_up(store: Store, copy: State, record: State, now: datetime) -> State:
    try:
        return restored_state(copy, {}, Restore(now, record, new_join_key(), is_unattended=True))
    except BeforeEmergency as error:
        raise CitadelError(
            f"this copy of the trust state is older than {store.record}, and {error}: restore a later backup in its "
            "place, or if that record is wrong, delete it"
        ) from None


async def keep_record(store: Store, latest: Callable[[], State | Unstarted | None]) -> None:
    """Writers may overtake each other or lack the right, so the record is compared after each change."""
    checked, checked_at, problem = None, 0.0, ""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        state = latest()
        if not isinstance(state, State) or (state == checked and time.monotonic() - checked_at < _RECHECK_SECONDS):
            continue
        checked, checked_at = state, time.monotonic()
        try:
            await _mend(store, state)
            problem = ""
        except CitadelError as error:
            if str(error) != problem:
                log.warning("cannot mend the public record", problem=str(error))
            problem = str(error)


async def _mend(store: Store, state: State) -> None:
    if await store.record.read() != encode_record(state):
        reading = await store.read()
        # A record that outlives its state must stay as it is, and a replica that lags must not take it back.
        if reading.document == state and not reading.is_outdated:
            await replace_record(store, state)
