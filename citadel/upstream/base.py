"""What Citadel asks of an upstream CA: a CSR goes in, and certificates come out."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from cryptography import x509

from citadel.errors import CitadelError
from citadel.pki.paths import Certificates


class Undecided(CitadelError):
    """The upstream has the order and has not answered yet, as when it waits for approval. This is no failure."""


class Rejected(CitadelError):
    """The upstream will never sign this order, so the next attempt needs a new one."""


class Unreadable(Rejected):
    """The upstream says that it has signed, and what it sent cannot be read. Asking again would cost a signature."""


@dataclass(frozen=True, slots=True)
class Order:
    """One request for an intermediate."""

    name: str
    """A DNS label. Every attempt by every replica has the same one, until the order is answered or rejected."""
    csr: x509.CertificateSigningRequest
    lifetime: timedelta


class Upstream(Protocol):
    """A CA that signs intermediates. Its errors are `CitadelError`s, and never hold a credential.

    The caller sets the deadline, so a call must clean up when it is cancelled.
    """

    takes_ca_extensions: bool
    """Whether the CSR may ask for a CA's basic constraints and key usage."""

    async def sign(self, order: Order) -> Certificates:
        """Returns the new certificate and all that the upstream gave of its chain and roots, in any order."""

    async def check(self) -> str:
        """Reaches the upstream and logs in, but has nothing signed. Returns what it found."""
