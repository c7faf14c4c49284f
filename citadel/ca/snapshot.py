"""What a request sees of its replica."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

from citadel.ca.signer import Issuer
from citadel.errors import Refusal, Unavailable
from citadel.trust.join_tokens import Spend
from citadel.trust.state import State


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One state, and the issuer that signs for it."""

    state: State
    confirmed: datetime
    """When the store was last known to hold this state."""
    issuer: Issuer | Refusal | None
    """None while a new signer is being tried."""

    def usable_issuer(self) -> Issuer:
        if isinstance(self.issuer, Issuer):
            return self.issuer
        refusal = self.issuer or Unavailable("signer_unavailable", "a new signer is being tried")
        raise type(refusal)(refusal.reason, refusal.detail, refusal.fix)  # a copy, or its traceback would grow for ever


class Replica(Protocol):
    """Keeps the snapshot current, and stores what must be stored before a leaf is signed."""

    def current(self, now: datetime) -> Snapshot:
        """Returns the snapshot, or raises `Unavailable` if it may not be acted on."""

    async def catch_up(self) -> None:
        """Waits until the snapshot holds all that was stored before this call."""

    async def make_room(self, requested: timedelta) -> bool:
        """Waits until the snapshot can sign a leaf of this lifetime, if waiting helps. Says whether it waited."""

    async def spend(self, spend: Spend) -> None:
        """Returns once a write has been tried for it. The snapshot then says whose the token is, if anyone's."""
