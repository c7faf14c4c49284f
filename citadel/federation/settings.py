"""What an operator can choose about the bundle endpoint."""

from dataclasses import dataclass
from pathlib import Path

from citadel.addresses import Address


@dataclass(frozen=True)
class EndpointSettings:
    """Where the bundle endpoint listens, and what it shows."""

    address: Address
    files: tuple[Path, Path] | None = None
    """A supplied chain and its key. Without them, the CA signs the endpoint's certificate itself."""
