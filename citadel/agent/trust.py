"""Decides which trust update holds, and what an agent serves under it. No I/O and no clock.

Updates come over the stream and with signing replies, from replicas that may lag, so they can arrive in any order.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from cryptography import x509

from citadel.agent.identity import Identity
from citadel.agent.update import Revocations, TrustUpdate
from citadel.errors import CitadelError
from citadel.pki.certificates import is_signed_by, same_authority
from citadel.pki.crl import Crls, date_fault, form_fault, gaps, is_from, revoked
from citadel.pki.paths import Certificates, issued_by


class LatestUpdate:
    """Holds the newest update that the agent has seen."""

    def __init__(self) -> None:
        self.update: TrustUpdate | None = None
        self._since: datetime | None = None
        self.emergency_root: x509.Certificate | None = None
        """The root that the CA has said it moved to in an emergency, which --ca-root may not have yet."""

    def is_behind(self, offered: TrustUpdate | None, now: datetime) -> bool:
        """Whether a replica that offers this may only be lagging. None is from a CA that has no updates.

        No replica answers from a state that was replaced over `max_staleness` ago. After that, an older state is what
        the store really holds, as when the CA has been rolled back.
        """
        held = self.update
        if not held or not self._since or abs(now - self._since) > held.max_staleness:
            return False
        return offered is None or (offered.state_id == held.state_id and offered.generation < held.generation)

    def offer(self, offered: TrustUpdate | None, now: datetime) -> bool:
        """Takes the update unless it is behind, and says whether it did."""
        if self.is_behind(offered, now):
            return False
        if _version(offered) != _version(self.update):
            self._since = now
        if not offered or offered.serving_root != self.emergency_root:
            self.emergency_root = None
        self.update = offered
        return True

    def offer_pushed(self, update: TrustUpdate, identity: Identity, now: datetime) -> bool:
        is_emergency = _signer(identity, update) is None
        if is_emergency and self.update and not update.revocations.crls:
            # The old root stays trusted until a renewal, which may never come. So must what was revoked under it.
            update = update.with_crls_of(self.update)
        if (taken := self.offer(update, now)) and is_emergency:
            self.emergency_root = update.serving_root
        return taken

    def offer_reply(self, identity: Identity, now: datetime) -> None:
        """Takes the update of a signing reply. Refuses a reply that would undo what a newer update has said."""
        if not self.offer(identity.update, now) and (reason := reason_to_renew(identity, self.update)):
            raise CitadelError(f"the replica that answered is behind another, by which {reason}: check its state")


def _version(update: TrustUpdate | None) -> tuple[str, int] | None:
    return (update.state_id, update.generation) if update else None


def reason_to_renew(identity: Identity, update: TrustUpdate | None) -> str | None:
    if update is None:
        return None
    signer = _signer(identity, update)
    if signer is None:
        return "the certificate's signer is no longer in use"
    if revoked(update.revocations.crls, (identity.chain[0], signer)):
        return "the certificate is revoked"
    if not set(identity.roots) <= set(update.roots):
        return "a root is no longer trusted"
    return None


def under_update(identity: Identity, update: TrustUpdate | None, revocations: Revocations) -> Identity:
    """Returns what to serve. An update adds roots at once, but those that came with the leaf stay as long as it does.

    The CA keeps every rightful peer acceptable to a leaf's own roots for as long as that leaf lives. It promises no
    such thing for later roots, so an agent that kept only those and then lost the CA could refuse rightful peers.
    """
    if update is None and identity.update is None:
        return identity
    # Of two copies of one root Envoy uses the first, so the newer goes in front.
    roots = tuple(dict.fromkeys((*(update.roots if update else ()), *identity.roots)))
    return replace(identity, roots=roots, update=update, revocations=revocations)


def usable_revocations(
    identity: Identity, update: TrustUpdate | None, now: datetime, *, checks_whole_chain: bool
) -> Revocations:
    """Returns the update's CRLs while they are needed. Raises if they would make Envoy refuse rightful peers."""
    if update is None:
        return Revocations()
    given = update.revocations
    if not given.crls or (given.until and now >= given.until):
        return Revocations()
    if given.leaf_only and checks_whole_chain:
        raise CitadelError(
            "they cover only the issuers of leaves, and Envoy's SPIFFE validator needs one from every CA of a chain: "
            "give the CA the CRLs of those above its signer, or run the agent without --spiffe-validator"
        )
    # The agent's own chain stands for its peers'.
    signer = _signer(identity, update)
    own = [signer] if signer else []
    if signer and not given.leaf_only:
        own += _cas_above(identity, update.roots)
    faults = [*map(form_fault, given.crls), *gaps(given.crls, (*update.signers, *own) if signer else ()).values()]
    faults += [date_fault(crl, now) for crl in given.crls if any(is_from(crl, ca) for ca in own)]
    if fault := next(filter(None, faults), None):
        raise CitadelError(fault)
    return given


def beside_file(identity: Identity, from_file: Crls) -> Revocations:
    """Adds the CRLs of --crl-file. Envoy uses one CRL of each issuer, so a pushed one replaces the file's."""
    given = identity.revocations
    if not from_file or not identity.update:
        return Revocations(from_file) if from_file else given
    cas = (*identity.update.signers, *identity.chain[1:], *identity.roots)
    covered = [ca for ca in cas if any(is_from(crl, ca) for crl in given.crls)]
    others = (crl for crl in from_file if not any(is_from(crl, ca) for ca in covered))
    # Checking leaves alone would switch off the file's CRLs of intermediates.
    return Revocations((*given.crls, *others))


def _cas_above(identity: Identity, roots: Certificates) -> Iterator[x509.Certificate]:
    """Yields the rest of the leaf's path. A verifier passes over the cross-certificate of a root that it trusts."""
    for link in identity.chain[1:]:
        if any(same_authority(link, root) for root in roots):
            return
        yield link
        yield from (root for root in roots if issued_by(link, root))


def _signer(identity: Identity, update: TrustUpdate) -> x509.Certificate | None:
    return next((signer for signer in update.signers if is_signed_by(identity.chain[0], signer)), None)
