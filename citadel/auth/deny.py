"""The deny list stops new certificates, whatever credential asks for them."""

from collections.abc import Sequence
from datetime import datetime

from citadel.auth.caller import Grant
from citadel.errors import Unauthenticated
from citadel.pki.spiffe import SpiffeId
from citadel.trust.denials import DenialKey, denial_key, in_force
from citadel.trust.state import Denial


def keys_covering(identity: SpiffeId, caller: SpiffeId, node: str) -> list[DenialKey]:
    """The node is the caller's: that of a pod that asks for itself, and of a node proxy whoever it asks for."""
    keys = [("node", node)]
    for party in (identity, caller):
        keys += ("namespace", party.namespace), ("identity", f"ns/{party.namespace}/sa/{party.account}")
    return keys


class _Index:
    def __init__(self, denials: Sequence[Denial]) -> None:
        self.denials = denials
        self.by_key: dict[DenialKey, list[Denial]] = {}
        for denial in denials:
            self.by_key.setdefault(denial_key(denial.kind, denial.value), []).append(denial)


_index = _Index(())


def check_not_denied(denials: Sequence[Denial], grant: Grant, now: datetime) -> None:
    """A few look-ups, however long the list. It is indexed once for each object, so it must not change in place."""
    global _index
    if not denials:
        return
    index = _index
    if index.denials is not denials:
        index = _index = _Index(denials)
    for key in keys_covering(grant.identity, grant.caller, grant.node):
        if key in index.by_key and (found := in_force(index.by_key[key], now)):
            detail = f"{found[0].kind} {found[0].value} is on the deny list ({found[0].reason})"
            raise Unauthenticated("denied", detail, "lift it with `citadel deny remove`")
