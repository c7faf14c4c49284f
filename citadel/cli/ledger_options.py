"""The flags that say where the ledger is."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from citadel.server.places import Place
    from citadel.server.recording import LedgerSettings
    from citadel.trust.state import State


@dataclass(frozen=True)
class LedgerOptions:
    """For `citadel serve`."""

    def settings(self) -> "LedgerSettings":
        from citadel.server.recording import LedgerSettings

        return LedgerSettings()


@dataclass(frozen=True)
class Holders:
    moved: int
    total: int
    behind: tuple[str, ...]
    """Some of those that have not moved, each as one line of text."""


@dataclass(frozen=True)
class LedgerQueryOptions:
    """For commands that read the ledger."""

    def holders(self, place: "Place", state: "State", now: datetime) -> Holders | None:
        """Who has a certificate of the newest epoch. None without a ledger; raises `CitadelError` if it is down."""
        return None
