"""Everything that an operator can choose about an agent."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from citadel.addresses import Address
from citadel.pki.keys import KeyType


@dataclass(frozen=True, kw_only=True)
class CaSettings:
    """How to ask the CA for a certificate."""

    ca_addr: Address
    ca_root: Path
    token_file: Path
    ca_server_name: str | None = None
    cluster_id: str | None = None
    ttl: timedelta = timedelta(hours=24)
    key_type: KeyType = "P-256"


@dataclass(frozen=True, kw_only=True)
class AgentSettings(CaSettings):
    """How the agent gets its certificate, and where it serves it."""

    socket: Path | None = None
    socket_mode: int = 0o600
    mtls_addr: Address | None = None
    grace_ratio: float = 0.5
    grace_jitter: float = 0.01
    output_certs: Path | None = None
    key_mode: int = 0o600
    on_change: str | None = None
    secret_folders: tuple[Path, ...] = ()
    crl_file: Path | None = None
    spiffe_validator: bool = False
    monitoring: Address | None = None
