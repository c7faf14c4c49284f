"""Which CRLs proxies are given."""

from dataclasses import dataclass
from datetime import datetime

from citadel.pki.crl import Crls
from citadel.trust.state import State


@dataclass(frozen=True, slots=True)
class CrlSet:
    """The CRLs that one kind of proxy is given. It is handed out whole, and an empty one turns checking off."""

    crls: Crls = ()
    leaf_only: bool = False
    """Whether Envoy is to check the leaf's issuer alone, and not the CAs above it."""
    until: datetime | None = None
    """When the last revoked leaf ends. An agent then drops the set, even with the CA away. Supplied CRLs have none."""


def crls_for_agents(state: State, now: datetime) -> CrlSet:
    """Returns what Citadel's agents are given.

    Supplied CRLs do not reach them unasked. The first release gave agents none, so an upgrade could otherwise start
    to refuse rightful peers, such as those of a sibling cluster whose CRL nobody supplied.
    """
    return CrlSet()
