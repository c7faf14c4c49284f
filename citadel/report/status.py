"""Where a rotation stands, derived from the state: nothing here is stored."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from cryptography import x509

from citadel.durations import format_time
from citadel.pki.certificates import name_of
from citadel.trust.admission import certificate_problems
from citadel.trust.clock import CONFIRM, MAX_CLOCK_SKEW, is_silent
from citadel.trust.crossing import ONLY_AN_EMERGENCY, can_bridge
from citadel.trust.extra_roots import extra_root_problems
from citadel.trust.holds import mark_published, release
from citadel.trust.partners import partner_problems
from citadel.trust.planner import advance
from citadel.trust.renewal import next_renewal, renewal_problems
from citadel.trust.revocation.entries import awaits_own_crl, dropped_signers, settled
from citadel.trust.revocation.problems import revocation_problems, stolen_signer_advice
from citadel.trust.revocation.supplied import awaits_crl, crl_cautions, crl_problems
from citadel.trust.rules import acceptance_lapses, accepts
from citadel.trust.state import Epoch, SigningConfig, State
from citadel.trust.stolen import to_revoke, unrevoked
from citadel.trust.targets import renewal_time, unfit_to_sign

Phase: TypeAlias = Literal["steady", "pending", "announcing", "overlapping", "draining"]
Obstacle: TypeAlias = Literal["leaves", "hold", "publication", "crl", "signer", "replica"]
Role: TypeAlias = Literal["root", "intermediate", "cross", "bridge", "retiring"]

_EXPIRY_WARNING = timedelta(days=30)
_IDLE = timedelta(seconds=10)
_MAX_STEPS = 100


@dataclass(frozen=True, slots=True)
class Blocker:
    """One thing that the next step of a rotation waits for."""

    obstacle: Obstacle
    text: str
    until: datetime | None = None
    command: str = ""


@dataclass(frozen=True, slots=True)
class Step:
    """One step of a forecast."""

    at: datetime
    text: str
    conditional: bool = False
    """The date is the earliest: it assumes that holds are released, and objects published, without delay."""


def phase(state: State, now: datetime) -> Phase:
    if state.newest.config.authority != state.wanted.authority:
        return "announcing" if state.newest.config.guests and _in_the_way(state, now) else "pending"
    if state.rotating:
        return "overlapping"
    signers = {epoch.config.authority.key_id for epoch in state.older_live(now)}
    return "draining" if signers - {state.wanted.authority.key_id} else "steady"


def blockers(state: State, now: datetime) -> list[Blocker]:
    """What the next step of a rotation waits for."""
    if not state.rotating:
        return []
    wanted = state.wanted
    if problem := unfit_to_sign(state, wanted.authority, now):
        return [Blocker("signer", f"the new signer is refused: {problem}", command="citadel root abort")]
    found = [_blocker(state, epoch) for epoch in _in_the_way(state, now)]
    unpublished = state.revocations and state.revocations.unpublished
    if awaits_crl(state, now) and (state.publication_problem or unpublished):
        cause = state.publication_problem or "the publishing replica has not finished"
        found.append(Blocker("publication", f"the new CRL is not everywhere: {cause}", command="citadel doctor"))
    elif awaits_crl(state, now):
        found.append(Blocker("crl", "proxies are given time to receive the new CRL", _crl_arrives(state, now)))
    if not found or (phase(state, now) == "pending" and not wanted.signs_from and not awaits_own_crl(state)):
        if state.planning_problem:
            return [Blocker("replica", f"a replica cannot take the next step: {state.planning_problem}")]
        return [Blocker("replica", "no replica has taken the next step yet: if that lasts, read their logs")]
    return found


def forecast(state: State, now: datetime) -> list[Step]:
    """Returns the steps to come, by running the planner ahead on a copy. Nothing is signed."""
    steps: list[Step] = []
    conditional, began = False, now
    for _ in range(_MAX_STEPS):
        moved = advance(state, now, None)
        if moved.newest.number != state.newest.number:
            steps.append(Step(now, moved.history[-1].text, conditional))
        state = moved
        waits = [blocker.obstacle for blocker in blockers(state, now)]
        if not waits or "signer" in waits:
            break
        if "hold" in waits or "publication" in waits:
            conditional = conditional or "hold" in waits
            state = release(state, now) if "hold" in waits else mark_published(state, state.newest.number, now)
            continue
        dates = [blocker.until for blocker in blockers(state, now) if blocker.until]
        if not dates:
            break
        now = min(dates)
        if awaits_own_crl(state) and now >= (_crl_arrives(state, began) or now):
            state = settled(state)
        horizon = max(state.newest.horizon, now + state.policy.lifetime + state.policy.slack)
        state = state.with_epoch(replace(state.newest, horizon=horizon))
    return steps


def certificates(state: State) -> list[tuple[Role, x509.Certificate]]:
    """Every CA certificate that is in use or wanted."""
    found: dict[x509.Certificate, Role] = {}
    for config in (SigningConfig(state.wanted.authority), state.newest.config):
        found |= dict.fromkeys(config.authority.intermediates, "intermediate")
        found |= dict.fromkeys(config.bundle, "root")
    for epoch in state.epochs:
        found |= {certificate: "retiring" for certificate in epoch.config.authority.path if certificate not in found}
    if cross := state.newest.config.signed_cross:
        found[cross] = "cross"
    found |= dict.fromkeys(state.bridges, "bridge")
    return [(role, certificate) for certificate, role in found.items()]


def warnings(state: State, now: datetime) -> list[str]:
    """Returns everything about the state that an operator should look into."""
    found = [
        *certificate_problems(state, now),
        *crl_problems(state, now),
        *crl_cautions(state),
        *dict.fromkeys((*revocation_problems(state, now), *stolen_signer_advice(state, now))),
        *extra_root_problems(state),
        *_ztunnel_restart(state, now),
        *renewal_problems(state, now),
        *partner_problems(state, now),
        *(
            f"proxies accept a stolen intermediate: {to_revoke(each)}; then supply that CRL"
            for each in unrevoked(state, now)
        ),
    ]
    wanted, newest = state.wanted.authority, state.newest
    if state.split_until and now < state.split_until:
        effect = "trust the old root and refuse the rest"
        if dropped_signers(state):
            effect = "hold certificates from the dropped signer"
        found.append(
            f"after the emergency, workloads that have not renewed or restarted {effect}, until "
            f"{format_time(state.split_until)} at the latest"
        )
    if state.written and (is_silent(state, now) or now < state.written - MAX_CLOCK_SKEW):
        found.append(
            f"no replica has written the state since {format_time(state.written)}, and this clock says "
            f"{format_time(now)}: check the clock, and that a replica runs and may write. One that doubts its clock "
            f"says so in its log; {CONFIRM}"
        )
    elif newest.opened + _IDLE < now and newest.horizon < min(
        now + state.policy.lifetime / 2, newest.config.authority.expiry
    ):
        found.append("no replica has written the state lately: check that one is running, and may write it")
    for certificate in dict.fromkeys((*wanted.path, *wanted.roots, *state.extra_roots)):
        expiry = certificate.not_valid_after_utc
        # A renewal that fails has a warning of its own, so an upstream's signer needs this one only if nobody asks.
        renews_itself = certificate == wanted.signer and (due := renews_at(state)) and (now < due or state.renewal)
        if expiry < now + _EXPIRY_WARNING and not renews_itself:
            found.append(f"{name_of(certificate)} {'expired' if expiry <= now else 'expires'} at {format_time(expiry)}")
    if state.offer and state.offer.problem:
        found.append(f"--cacerts is refused: {state.offer.problem}")
    elif state.offer and state.offer.digest != wanted.digest:
        found.append("the files at --cacerts differ from the chosen signer, and are not used: bring them up to date")
    lapse = acceptance_lapses(newest.config, state.older_live(now), state.policy, now)
    if newest.config.cross and lapse and lapse < now + state.policy.reach:
        deadline = format_time(lapse - state.policy.margin)
        found.append(
            f"the cross-certificate is not being renewed, so signing stops at {deadline}: "
            f"let a replica use the old root's key, or supply a new --cross-cert; {ONLY_AN_EMERGENCY}"
        )
    if state.moved_keys:
        found.append("a signing key has a new place, and its old one stays in use until a replica signs from there")
    if state.planning_problem:
        found.append(f"a replica reports: {state.planning_problem}")
    if state.publication_problem:
        found.append(f"publishing: {state.publication_problem}")
    return found


def renews_at(state: State) -> datetime | None:
    """Returns when the wanted signer is replaced or renewed unasked, if it ever is."""
    return next_renewal(state) or renewal_time(state.wanted, state.policy)


def _ztunnel_restart(state: State, now: datetime) -> list[str]:
    """Warns of a rotation after which a ztunnel that read the roots only at its start could not reach the CA."""
    if not (state.rotating and state.policy.node_proxies):
        return []
    leaving = {epoch.config.authority for epoch in state.live(now)} - {state.wanted.authority}
    if all(can_bridge(state, authority, now) for authority in leaving):
        return []
    deadline = "the new one signs"
    if state.wanted.cross:
        deadline += " without a cross-certificate"
    return [
        "the CA's own TLS certificate cannot be made to chain to the old root, and older ztunnels (up to 1.28.5, and "
        "1.29.0 and 1.29.1) read its roots only at start: restart them after both roots are published, and before "
        f"{deadline}. `citadel doctor` looks for them"
    ]


def _crl_arrives(state: State, now: datetime) -> datetime | None:
    """When the wanted signer's CRL will have had its time. Until a replica sets the date, this is the earliest."""
    if not (state.revocations and awaits_own_crl(state)):
        return state.wanted.signs_from
    return max(now, state.revocations.settles or now + state.policy.margin, state.wanted.signs_from or now)


def _in_the_way(state: State, now: datetime) -> list[Epoch]:
    """The live epochs that would refuse the wanted signer, or, once it signs, that need another root trusted."""
    goal, policy = SigningConfig(state.wanted.authority), state.policy
    signs = state.newest.config.authority == goal.authority
    return [
        epoch
        for epoch in state.older_live(now)
        if acceptance_lapses(goal, [epoch], policy, now) or (signs and not accepts(goal.own_roots, epoch, policy, now))
    ]


def _blocker(state: State, epoch: Epoch) -> Blocker:
    if epoch.held:
        text = f"epoch {epoch.number} is on hold, as istiod or another cluster may still sign as Citadel did then"
        return Blocker("hold", text, command="citadel root release")
    if epoch.published:
        cause = state.publication_problem or "the publishing replica has not finished"
        return Blocker(
            "publication", f"the cluster may still show epoch {epoch.number}: {cause}", command="citadel doctor"
        )
    text = f"workloads may still use certificates from epoch {epoch.number}"
    if state.policy.refresh_hint:
        text += ", or partners may not have fetched the new roots"
    return Blocker("leaves", text, epoch.live_until(state.policy.margin))
