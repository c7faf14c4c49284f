"""Keeps Citadel's own CRLs in step with what is revoked, and makes a new signer wait until proxies have its CRL."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TypeAlias

from cryptography import x509

from citadel.errors import Refusal
from citadel.pki.authority import Authority
from citadel.pki.certificates import name_of
from citadel.pki.crl import entries_of, is_from, may_sign_crls, number_of
from citadel.trust.clock import MAX_CLOCK_SKEW
from citadel.trust.needs import NewCrl
from citadel.trust.revocation.coverage import Coverage
from citadel.trust.revocation.entries import (
    authorities_in_use,
    revoked_leaves,
    revoked_until,
    to_announce,
    unshared_roots,
)
from citadel.trust.state import Revocations, State

Supplies: TypeAlias = Mapping[NewCrl, x509.CertificateRevocationList | Refusal]


@dataclass(frozen=True, slots=True)
class ReplicaView:
    """What the replica that plans knows, and the state does not."""

    max_staleness: timedelta
    clock_in_doubt: bool = False
    was_away: bool = False
    """It has just started, or has been frozen or cut off. For all it knows, no replica has been serving agents."""


def plan_crls(state: State, now: datetime, view: ReplicaView, supplies: Supplies) -> State | NewCrl:
    """Returns the state with its revocations brought up to date, or else the first CRL that must be signed."""
    if not (record := state.revocations):
        return state
    # A root of Citadel's own stays unshared for the incident, even if a rotation or a write-back then holds its epoch.
    record = replace(
        record, leaves=revoked_leaves(state), sole_issuer=() if record.withdrawn else unshared_roots(state)
    )
    if not view.clock_in_doubt:
        record = _without_expired(record, now - state.policy.margin)
    state = replace(state, revocations=record)
    needs = [_need(state, authority, now) for authority in unlisted(state, now)]
    for need in needs:
        if need not in supplies:
            return need
    record = _with_crls(state, record, {need: supplies[need] for need in needs})
    record = _announced(replace(state, revocations=record), record, now, view)
    state = replace(state, revocations=record)
    if view.clock_in_doubt:
        return state
    if not (revoked_until(state) or record.lookups or record.settles):
        return replace(state, revocations=None).noting(now, "No certificate is revoked any longer")
    then, at_present = (Coverage(state, at).handout(stock=True) for at in (record.judged, now))
    return state if then == at_present else replace(state, revocations=replace(record, judged=now))


def unlisted(state: State, now: datetime) -> list[Authority]:
    """The signers that can sign a CRL, and have none that lists exactly what it should."""
    if not state.revocations or not revoked_until(state):
        return []
    needs = {authority: _need(state, authority, now) for authority in _crl_signers(state, now)}
    crls = state.revocations.crls
    return [authority for authority, need in needs.items() if not any(_is_current(crl, need, now) for crl in crls)]


def _without_expired(record: Revocations, moment: datetime) -> Revocations:
    leaves = tuple(leaf for leaf in record.leaves if moment < leaf.expires)
    return replace(record, leaves=leaves, lookups=tuple(each for each in record.lookups if moment < each.expires))


def _with_crls(state: State, record: Revocations, results: Supplies) -> Revocations:
    if not revoked_until(state):
        return replace(record, crls=(), problem="")
    crls, problems = list(record.crls), []
    for need, result in results.items():
        if isinstance(result, Refusal):
            # Its last CRL stays, and the other signers' revocations must not wait for it.
            problems.append(f"{name_of(need.issuer)} cannot sign its CRL ({result.reason})")
        else:
            crls = [*(crl for crl in crls if not is_from(crl, need.issuer)), result]
    # A root's last CRL outlives its key for as long as leaves are sent with a cross-certificate that it signed.
    crossing = {epoch.config.cross.issuer for epoch in state.epochs if epoch.config.cross}
    signers = [authority.signer for authority in (state.wanted.authority, *(e.config.authority for e in state.epochs))]
    kept = (crl for crl in crls if crl.issuer in crossing or any(is_from(crl, signer) for signer in signers))
    return replace(record, crls=tuple(kept), problem="; ".join(problems))


def _crl_signers(state: State, now: datetime) -> list[Authority]:
    """One authority for each name and key. Of a root and its renewal, the CRL must last as long as the later."""
    able = (each for each in authorities_in_use(state, state.surely_past(now)) if may_sign_crls(each.signer))
    by_end = sorted(able, key=lambda authority: authority.signer.not_valid_after_utc)
    return list({(authority.signer.subject, authority.key_id): authority for authority in by_end}.values())


def _need(state: State, authority: Authority, now: datetime) -> NewCrl:
    """The CRL takes the place of any that was supplied for this signer, so it carries that one's entries."""
    signer = authority.signer
    supplied = [crl for crl in state.crls if is_from(crl, signer)]
    entries = {leaf.serial: leaf.revoked for leaf in revoked_leaves(state) if leaf.signer == authority.key_id}
    entries |= {serial: date for crl in supplied for serial, date in entries_of(crl).items() if 0 < serial < 1 << 159}
    # The generation rises with every write and every restore, so the number does too, from one incident to the next.
    own = [crl for crl in (state.revocations.crls if state.revocations else ()) if is_from(crl, signer)]
    number = max([state.generation + max(map(number_of, supplied), default=0), *(number_of(crl) + 1 for crl in own)])
    start, end = state.surely_past(now), signer.not_valid_after_utc
    return NewCrl(signer, state.keys[authority.key_id], number, tuple(sorted(entries.items())), start, end)


def _is_current(crl: x509.CertificateRevocationList, need: NewCrl, now: datetime) -> bool:
    return (
        is_from(crl, need.issuer)
        and crl.last_update_utc <= now
        and (crl.next_update_utc or now) >= need.end
        and entries_of(crl).keys() == {serial for serial, _ in need.entries}
    )


def _announced(state: State, record: Revocations, now: datetime, view: ReplicaView) -> Revocations:
    """Starts, restarts or ends the time that proxies are given to receive the set, or its withdrawal.

    A replica that is cut off goes on giving agents its old set until it is stale, so the wait includes that. It is
    counted only while the CA runs, since agents that could not connect have learnt nothing.
    """
    policy, wanted, due = state.policy, state.wanted.authority, to_announce(state)
    wait = policy.margin + min(view.max_staleness, policy.lifetime)
    if record.announced != due:
        if wanted.key_id in (each.key_id for each in unlisted(state, now)):
            return record
        if due and any(epoch.config.authority == wanted for epoch in state.epochs):
            return replace(record, announced=due, settles=None, unpublished=False)  # every set has covered it
        record = replace(record, announced=due, settles=now + wait, unpublished=policy.publishing)
    if record.settles is None or view.clock_in_doubt:
        return record
    # A few refused handshakes are better than a signer that expires with no successor.
    if now + policy.margin >= state.newest.config.authority.expiry:
        return replace(record, settles=None, unpublished=False)
    if view.was_away or record.settles > now + wait + MAX_CLOCK_SKEW:
        return replace(record, settles=now + wait)
    return record if record.unpublished or now < record.settles else replace(record, settles=None)
