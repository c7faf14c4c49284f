"""The deny list stops new certificates, whatever credential asks for them."""

from collections.abc import Iterable
from datetime import datetime

from citadel.auth.caller import Grant
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import SpiffeId
from citadel.trust.state import Denial


def check_not_denied(denials: Iterable[Denial], grant: Grant, now: datetime) -> None:
    for denial in denials:
        if (denial.expires is None or now < denial.expires) and _covers(denial, grant):
            detail = f"{denial.kind} {denial.value} is on the deny list ({denial.reason})"
            raise Unauthenticated("denied", detail, "lift it with `citadel deny remove`")


def _covers(denial: Denial, grant: Grant) -> bool:
    if denial.kind == "node":
        return denial.value == grant.node
    parties = (grant.identity, grant.caller)
    if denial.kind == "namespace":
        return any(party.namespace == denial.value for party in parties)
    # The trust domain is left out, or an alias would be a way round.
    denied = SpiffeId.parse(denial.value)
    return any((party.namespace, party.account) == (denied.namespace, denied.account) for party in parties)
