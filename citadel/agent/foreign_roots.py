"""Warns that --spiffe-validator lets every root in the CA's reply vouch for our trust domain, even another party's."""

from collections.abc import Iterable

import structlog
from cryptography import x509

from citadel.agent.identity import Identity
from citadel.pki.certificates import name_of

log = structlog.get_logger()
_FIX = "give the CA no --extra-roots of a party that may not sign this trust domain's identities"


class ForeignRoots:
    """A reply does not say whose a root is, so this goes by names. It only warns, and decides nothing."""

    def __init__(self) -> None:
        self._own_names: set[x509.Name | str | bytes] = set()
        self._reported: list[x509.Certificate] = []
        cause = "--spiffe-validator files every root from the CA under this trust domain, its --extra-roots too"
        log.warning("roots_not_kept_apart", cause=cause, fix=_FIX)

    def check(self, identity: Identity) -> None:
        # A rotation hands out a root before our chain leads to it, and after. Such a root was on an earlier chain, or
        # is named for the trust domain, as Citadel's and istiod's are, or for the organisation behind our chain.
        self._own_names.add(identity.spiffe_id.trust_domain)
        for link in identity.chain:
            self._own_names.update(_names(link.issuer))
        foreign = [root for root in identity.roots if self._own_names.isdisjoint(_names(root.subject))]
        if any(root not in self._reported for root in foreign):
            cause = (
                f"these roots can sign any identity in {identity.spiffe_id.trust_domain}, but this agent's chain "
                "does not lead to them"
            )
            fix = f"nothing, if the CA is rotating to or from them; otherwise {_FIX}"
            log.warning("foreign_roots", roots=[name_of(root) for root in foreign], cause=cause, fix=fix)
        self._reported = foreign


def _names(name: x509.Name) -> Iterable[x509.Name | str | bytes]:
    return [name, *(part.value for part in name.get_attributes_for_oid(x509.NameOID.ORGANIZATION_NAME))]
