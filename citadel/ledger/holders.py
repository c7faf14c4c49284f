"""Counts who has moved to the newest epoch, as far as the ledger knows."""

from dataclasses import dataclass
from datetime import datetime

from citadel.durations import format_time
from citadel.ledger.database import Database
from citadel.ledger.entry import Entry, time_of
from citadel.ledger.queries import progress
from citadel.pki.certificates import fingerprint
from citadel.trust.state import State

_MOST_NAMED = 20


@dataclass(frozen=True)
class Holders:
    """How many holders of valid certificates have one of the newest epoch."""

    moved: int
    total: int
    behind: tuple[str, ...]
    """Some of those that have not moved, each as one line of text."""


def count_holders(database: Database, state: State, now: datetime) -> Holders:
    signer = fingerprint(state.newest.config.authority.signer)
    moved, total, behind = progress(database, state.newest.number, signer, now, _MOST_NAMED)
    return Holders(moved, total, tuple(map(_describe_holder, behind)))


def _describe_holder(entry: Entry) -> str:
    where = f"in pod {entry.pod}" if entry.pod else f"at {entry.peer}"
    if entry.caller != entry.identity:
        where = f"held by {entry.pod}"
    node = f" on node {entry.node}" if entry.node else ""
    return f"{entry.identity} {where}{node}: epoch {entry.epoch}, until {format_time(time_of(entry.expires_at))}"
