"""Everything that `citadel serve` was told, checked once."""

from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from citadel.addresses import Address
from citadel.auth.settings import AuthSettings
from citadel.durations import format_duration
from citadel.errors import CitadelError
from citadel.publish.settings import PublishSettings
from citadel.server.recording import LedgerSettings
from citadel.store.locations import Location, RootNames
from citadel.trust.state import Policy

_SHORTEST = timedelta(seconds=2)


@dataclass(frozen=True)
class ServerSettings:
    state: Location
    listen: Address
    monitoring: Address
    mtls_listen: Address | None = None
    hostnames: tuple[str, ...] = ()
    max_calls: int = 1000
    max_lifetime: timedelta = timedelta(days=90)
    policy: Policy = field(default_factory=Policy)
    cacerts: Location | None = None
    passphrase_file: Path | None = None
    extra_roots: Path | None = None
    new_root: bool = False
    root_names: RootNames = field(default_factory=RootNames)
    auth: AuthSettings = field(default_factory=AuthSettings)
    ledger: LedgerSettings = field(default_factory=LedgerSettings)
    publish: PublishSettings | None = None

    def __post_init__(self) -> None:
        if _resolved(self.state) == _resolved(self.cacerts):
            raise CitadelError(
                "--state and --cacerts are the same place, and one would overwrite the other: separate them"
            )
        lifetime = self.policy.lifetime
        if not _SHORTEST <= lifetime <= self.max_lifetime:
            raise CitadelError(
                f"DEFAULT_WORKLOAD_CERT_TTL is {format_duration(lifetime)}: set it between 2s and "
                f"MAX_WORKLOAD_CERT_TTL ({format_duration(self.max_lifetime)})"
            )
        # A root is replaced with a fifth of its life left, and that must leave time for a leaf.
        if self.policy.root_lifetime < 5 * lifetime:
            raise CitadelError(
                f"CITADEL_SELF_SIGNED_CA_CERT_TTL is too short for leaves of {format_duration(lifetime)}: "
                f"set it to {format_duration(5 * lifetime)} or more"
            )


def _resolved(place: Location | None) -> Location | None:
    return place.resolve() if isinstance(place, Path) else place
