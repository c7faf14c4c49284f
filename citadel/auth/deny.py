"""The deny list stops new certificates, whatever credential asks for them."""

from collections.abc import Sequence
from datetime import datetime

from citadel.auth.caller import Grant
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import SpiffeId
from citadel.trust.denials import Target, in_force, target_of
from citadel.trust.state import Denial


def targets_covering(identity: SpiffeId, caller: SpiffeId, node: str) -> list[Target]:
    """The node is the caller's: that of a pod that asks for itself, and of a node proxy whoever it asks for."""
    targets = [("node", node)]
    for party in (identity, caller):
        targets += ("namespace", party.namespace), ("identity", f"ns/{party.namespace}/sa/{party.account}")
    return targets


class _Index:
    def __init__(self, denials: Sequence[Denial]) -> None:
        self.denials = denials
        self.by_target: dict[Target, list[Denial]] = {}
        for denial in denials:
            self.by_target.setdefault(target_of(denial.kind, denial.value), []).append(denial)


_index = _Index(())


def check_not_denied(denials: Sequence[Denial], grant: Grant, now: datetime) -> None:
    """A few look-ups, however long the list. It is indexed once for each object, so it must not change in place."""
    global _index
    if not denials:
        return
    index = _index
    if index.denials is not denials:
        index = _index = _Index(denials)
    for target in targets_covering(grant.identity, grant.caller, grant.node):
        if target in index.by_target and (found := in_force(index.by_target[target], now)):
            detail = f"{found[0].kind} {found[0].value} is on the deny list ({found[0].reason})"
            raise Unauthenticated("denied", detail, "lift it with `citadel deny remove`")
