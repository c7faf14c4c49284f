"""Lists in which a removal outlives every older copy of the state.

Each entry has a time, and removing it leaves a tombstone that kills every entry of that name up to some time. So for
each name the latest word wins, in whichever order copies meet. A change is dated after the one that it replaces,
whatever the clock says.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypeVar

from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.state import Tombstones

MAX_BYTES = 32 << 10
"""Of one list's tombstones, which is some hundreds. Past it the oldest give way to one that stands for them all."""
_ALL_EARLIER = ""
"""The name of that one. It kills only the entries that its own list lacks."""
_BYTES_BESIDE_A_NAME = 40
_Entry = TypeVar("_Entry")


def after(now: datetime, *replaced: datetime | None) -> datetime:
    """Returns the time for a new entry."""
    return max([now, *(moment + timedelta(microseconds=1) for moment in replaced if moment)])


def reach(tombstones: Tombstones, name: str) -> datetime | None:
    """Returns the time that a new entry of this name must be after."""
    return max(filter(None, map(tombstones.get, (name, _ALL_EARLIER))), default=None)


def lifting(tombstones: Tombstones, name: str, added: datetime, now: datetime) -> Tombstones:
    """Removes what takes trust away. One that another copy added unseen, within clock skew of this, stays."""
    return _newest({**tombstones, name: max(added, now - MAX_CLOCK_SKEW)})


def removing(tombstones: Tombstones, name: str, added: datetime, now: datetime) -> Tombstones:
    """Removes what gives trust. One that another copy added unseen, within clock skew of this, goes too."""
    return _newest({**tombstones, name: max(added, now + MAX_CLOCK_SKEW)})


def reviving(tombstones: Tombstones, *names: str) -> Tombstones:
    """Drops the tombstones of names that have a later entry."""
    return {name: until for name, until in tombstones.items() if name not in names}


def joined(
    lists: Iterable[tuple[Mapping[str, _Entry], Tombstones]], version: Callable[[_Entry], tuple[Any, ...]]
) -> tuple[dict[str, _Entry], Tombstones]:
    """Returns the latest word on each name, oldest first. An entry's `version` begins with its time."""
    copies = list(lists)
    floors = [(listed, floor) for listed, tombstones in copies if (floor := tombstones.get(_ALL_EARLIER))]
    entries: list[tuple[str, _Entry]] = []
    dead: dict[str, datetime] = {}
    for listed, tombstones in copies:
        entries += [
            (name, entry)
            for name, entry in listed.items()
            if all(name in other or version(entry)[0] > floor for other, floor in floors)
        ]
        dead |= {name: max(until, dead.get(name, until)) for name, until in tombstones.items()}
    living: dict[str, _Entry] = {}
    for name, entry in sorted(entries, key=lambda item: (version(item[1]), item[0])):
        if name not in dead or version(entry)[0] > dead[name]:
            living.pop(name, None)
            living[name] = entry
    return living, _newest(reviving(dead, *living))


def _newest(tombstones: Tombstones) -> Tombstones:
    kept: dict[str, datetime] = {}
    size = 0
    for name, until in sorted(tombstones.items(), key=lambda item: item[::-1], reverse=True):
        if name == _ALL_EARLIER or (size := size + len(name) + _BYTES_BESIDE_A_NAME) > MAX_BYTES:
            return {**kept, _ALL_EARLIER: until}
        kept[name] = until
    return kept
