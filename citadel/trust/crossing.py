"""Cross-certificates: the new root's name and key, signed by an old root."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from cryptography import x509

from citadel.durations import format_time
from citadel.errors import CitadelError, Refusal
from citadel.pki.authority import Authority
from citadel.pki.certificates import extension, name_of, same_authority
from citadel.pki.crl import revoked
from citadel.pki.der import signature_fault
from citadel.pki.material import Material
from citadel.pki.names import allowed_hosts
from citadel.pki.paths import Certificates, InvalidPath, NoPath, check_dates, issued_by, signer_path
from citadel.trust.admission import check_crossed, check_crossing
from citadel.trust.needs import Reissue, Supplies, supplied
from citadel.trust.rules import acceptance_lapses
from citadel.trust.state import Epoch, PlannedCross, SigningConfig, State

MAX_BRIDGES = 4
ONLY_AN_EMERGENCY = "if it is lost for good, only `citadel root rotate --emergency` is left, with --to or --key-store"


class NoCrossing(Exception):
    """Why a rotation has to take the slow path."""


def find_cross(
    state: State, authority: Authority, others: Sequence[Epoch], now: datetime, supplies: Supplies | None
) -> x509.Certificate | PlannedCross:
    """Returns a certificate that shows `authority` to every live epoch. A forecast has no `supplies`.

    There is only one because, given two issuers of one name, OpenSSL and BoringSSL follow the first and never return.
    """
    policy = state.policy
    strangers = [epoch for epoch in others if acceptance_lapses(SigningConfig(authority), [epoch], policy, now)]
    obstacle = "Citadel does not have the key of a root that every workload trusts, and no --cross-cert was given"
    if state.target.cross and authority == state.target.authority:
        try:
            return _operators_cross(state, state.target.cross, strangers, now)
        except NoCrossing as why:
            obstacle = str(why)

    current = state.newest.config
    if current.cross and current.authority == authority:
        lapse = acceptance_lapses(current, strangers, policy, now)
        fresh_until = now + 1.5 * policy.reach
        if current.cross.not_valid_after_utc >= fresh_until and (lapse is None or lapse >= fresh_until):
            return current.cross

    for issuer in (epoch.config.authority for epoch in others):
        if issuer.is_root and all(_trusts(epoch, issuer.root) for epoch in strangers):
            try:
                need = _cross_need(state, authority, issuer, now, now + max(3 * policy.lifetime, 2 * policy.reach))
                return PlannedCross(issuer.root, need.end) if supplies is None else supplied(need, supplies).certificate
            except InvalidPath as error:
                obstacle = f"a cross-certificate would not verify ({error})"
            except Refusal as refusal:
                obstacle = f"the key of {name_of(issuer.root)} cannot cross-sign ({refusal.detail})"
    raise NoCrossing(obstacle)


def check_supplied_cross(state: State, cross: x509.Certificate, authority: Authority) -> None:
    if not same_authority(cross, authority.root):
        raise CitadelError(
            f"the cross-certificate is for {name_of(cross)}, not for the name and key of {name_of(authority.root)}: "
            "have the old root sign the new root"
        )
    old_roots = tuple(root for root in state.newest.config.own_roots if root not in authority.roots)
    chain = SigningConfig(authority, cross).chain
    try:
        path = signer_path(authority.signer, chain, old_roots, state.policy.trust_domain, None)
        check_crossed(path, old_roots, state.policy)
    except NoPath as error:
        if error.highest != cross or not any(root.subject == cross.issuer for root in old_roots):
            cause = f"does not lead to a root that is trusted now ({error})"
        else:
            cause = signature_fault(cross) or (
                "names the old root, but its signature or its authority key identifier is another's: "
                "sign a request for the new root, not a copy of its certificate"
            )
        raise CitadelError(f"the certificate at --cross-cert {cause}") from None
    except InvalidPath as error:
        raise CitadelError(f"--cross-cert would not verify: {error}; or rotate without it, by the slow path") from None


def enclosed_cross(state: State, material: Material) -> x509.Certificate | None:
    """Returns a cross-certificate that came with the chain and would do as --cross-cert. The longest-lived wins."""
    crls, roots = (*state.revocation.supplied, *(material.crls or ())), state.newest.config.own_roots
    for cross in sorted(material.crosses, key=lambda each: each.not_valid_after_utc, reverse=True):
        if not any(issued_by(cross, root) and cross in revoked(crls, (cross, root)) for root in roots):
            with suppress(CitadelError):
                check_supplied_cross(state, cross, material.authority)
                return cross
    return None


def with_bridge(state: State, leaving: Authority, now: datetime, supplies: Supplies) -> State:
    """Adds a long-lived cross-certificate from a root whose key is about to be dropped.

    It is for the CA's own TLS chain, as a running pilot-agent checks the CA against the root that it started with.
    """
    authority = state.newest.config.authority
    try:
        signer_path(authority.signer, authority.intermediates, [leaving.root], state.policy.trust_domain, now)
    except InvalidPath:
        try:
            need = _cross_need(state, authority, leaving, now, min(authority.root.not_valid_after_utc, leaving.expiry))
        except InvalidPath:
            return state
        bridge = supplied(need, supplies).certificate
        older = [other for other in state.rotation.bridges if not same_authority(other, bridge)]
        return state.having(replace(state.rotation, bridges=(bridge, *older)[:MAX_BRIDGES]))
    return state


def can_bridge(state: State, leaving: Authority, now: datetime) -> bool:
    """Says whether the CA's own TLS chain will still lead to the root of `leaving` once the wanted signer is alone."""
    wanted = state.target.authority
    with suppress(InvalidPath):
        signer_path(wanted.signer, wanted.intermediates, [leaving.root], state.policy.trust_domain, None)
        return True
    if leaving.is_root:
        with suppress(InvalidPath):
            _cross_need(state, wanted, leaving, now, leaving.expiry)
            return True
    return False


def serving_chain(state: State, now: datetime) -> Certificates:
    """Returns the chain for the CA's own TLS certificate: that of a leaf, then bridges to earlier roots."""
    config = state.newest.config
    chain, top = list(config.chain), config.signed_cross or config.authority.root
    for bridge in state.rotation.bridges:
        repeats = any(bridge.issuer == link.subject for link in (*chain, config.authority.root))
        if bridge.subject == top.issuer and now < bridge.not_valid_after_utc and not repeats:
            chain.append(top := bridge)
    return tuple(chain)


def servable_hosts(state: State, hosts: Sequence[str], now: datetime) -> list[str]:
    """Leaves out the hosts that a name constraint forbids, since one of those would spoil the whole certificate."""
    config = state.newest.config
    chain = (*config.authority.path, *serving_chain(state, now))
    above = [root for root in config.own_roots if any(issued_by(link, root) for link in chain)]
    return allowed_hosts(hosts, (*chain, *above)) or list(hosts)


def _operators_cross(
    state: State, cross: x509.Certificate, strangers: Sequence[Epoch], now: datetime
) -> x509.Certificate:
    """Returns the supplied cross-certificate if it lasts as long as the old leaves, since Citadel cannot renew it."""
    config, policy = SigningConfig(state.target.authority, cross), state.policy
    for epoch in strangers:
        lapse = acceptance_lapses(config, [epoch], policy, now)
        if lapse == now:
            raise NoCrossing(f"the supplied cross-certificate does not verify under the roots of epoch {epoch.number}")
        if lapse and (lapse < now + policy.reach or not (epoch.held or epoch.published)):
            raise NoCrossing(f"the supplied cross-certificate expires too early, at {format_time(lapse)}")
    return cross


def _trusts(epoch: Epoch, root: x509.Certificate) -> bool:
    return any(same_authority(root, trusted) for trusted in epoch.config.own_roots)


def _cross_need(state: State, authority: Authority, issuer: Authority, now: datetime, end: datetime) -> Reissue:
    """Returns the need for a cross-certificate, once it is sure to verify. The new root stands in for its copy."""
    check_dates((*authority.path, issuer.root), now)
    check_crossing((*authority.path, issuer.root), state.policy)
    for below in authority.intermediates[-1:]:
        named = extension(below, x509.AuthorityKeyIdentifier)
        if named and named.authority_cert_serial_number is not None:
            raise InvalidPath(f"{name_of(below)} names its root by serial number")
    return Reissue(authority.root, issuer.root, state.rotation.keys[issuer.key_id], state.surely_past(now), end)
