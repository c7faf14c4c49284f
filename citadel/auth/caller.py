"""What a caller presents, and what it is granted."""

from dataclasses import dataclass, field

from cryptography import x509

from citadel.pki.spiffe import SpiffeId


@dataclass(frozen=True, slots=True)
class Credentials:
    """Straight from the wire. Nothing here has been checked, except that TLS verified `certificate`."""

    headers: tuple[tuple[str, str | bytes], ...] = field(default=(), repr=False)
    peer: str = ""
    """The caller's IP address."""
    certificate: x509.Certificate | None = None
    impersonate: str = ""


@dataclass(frozen=True, slots=True)
class Grant:
    identity: SpiffeId
    """What the certificate will name."""
    caller: SpiffeId
    """Who asked. It differs from `identity` only under impersonation."""
    method: str
    cluster: str = ""
    pod: str = ""
    """The caller's pod."""
    node: str = ""
