"""Where a rotation stands, derived from the state: nothing here is stored."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, TypeAlias

from cryptography import x509

from citadel.trust.holds import mark_published, release
from citadel.trust.planner import advance
from citadel.trust.revocation.entries import awaits_own_crl, settled
from citadel.trust.revocation.supplied import awaits_crl
from citadel.trust.rules import acceptance_lapses, accepts
from citadel.trust.sections import SECTIONS
from citadel.trust.state import Epoch, SigningConfig, State
from citadel.trust.targets import unfit_to_sign

Phase: TypeAlias = Literal["steady", "pending", "announcing", "overlapping", "draining"]
Obstacle: TypeAlias = Literal["leaves", "hold", "publication", "crl", "signer", "replica"]
Role: TypeAlias = Literal["root", "intermediate", "cross", "bridge", "retiring"]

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
    if state.newest.config.authority != state.target.authority:
        return "announcing" if state.newest.config.transition_roots and _in_the_way(state, now) else "pending"
    if state.rotating:
        return "overlapping"
    signers = {epoch.config.authority.key_id for epoch in state.older_live(now)}
    return "draining" if signers - {state.target.authority.key_id} else "steady"


def blockers(state: State, now: datetime) -> list[Blocker]:
    """What the next step of a rotation waits for."""
    if not state.rotating:
        return []
    wanted = state.target
    if problem := unfit_to_sign(state, wanted.authority, now):
        return [Blocker("signer", f"the new signer is refused: {problem}", command="citadel root abort")]
    found = [_blocker(state, epoch) for epoch in _in_the_way(state, now)]
    unpublished = state.revocation.own and state.revocation.own.unpublished
    if awaits_crl(state, now) and (state.journal.publication_problem or unpublished):
        cause = state.journal.publication_problem or "the publishing replica has not finished"
        found.append(Blocker("publication", f"the new CRL is not everywhere: {cause}", command="citadel doctor"))
    elif awaits_crl(state, now):
        found.append(Blocker("crl", "proxies are given time to receive the new CRL", _crl_arrives(state, now)))
    if not found or (phase(state, now) == "pending" and not wanted.signs_from and not awaits_own_crl(state)):
        if state.journal.planning_problem:
            return [Blocker("replica", f"a replica cannot take the next step: {state.journal.planning_problem}")]
        return [Blocker("replica", "no replica has taken the next step yet: if that lasts, read their logs")]
    return found


def forecast(state: State, now: datetime) -> list[Step]:
    """Returns the steps to come, by running the planner ahead on a copy. Nothing is signed."""
    steps: list[Step] = []
    conditional, began = False, now
    for _ in range(_MAX_STEPS):
        moved = advance(state, now, None)
        if moved.newest.number != state.newest.number:
            steps.append(Step(now, moved.journal.timeline[-1].text, conditional))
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
    for config in (SigningConfig(state.target.authority), state.newest.config):
        found |= dict.fromkeys(config.authority.intermediates, "intermediate")
        found |= dict.fromkeys(config.bundle, "root")
    for epoch in state.rotation.epochs:
        found |= {certificate: "retiring" for certificate in epoch.config.authority.path if certificate not in found}
    if cross := state.newest.config.signed_cross:
        found[cross] = "cross"
    found |= dict.fromkeys(state.rotation.bridges, "bridge")
    return [(role, certificate) for certificate, role in found.items()]


def warnings(state: State, now: datetime) -> list[str]:
    """Returns everything about the state that an operator should look into."""
    return [warning for section in SECTIONS for warning in section.warnings(state, now)]


def _crl_arrives(state: State, now: datetime) -> datetime | None:
    """When the wanted signer's CRL will have had its time. Until a replica sets the date, this is the earliest."""
    if not (state.revocation.own and awaits_own_crl(state)):
        return state.target.signs_from
    return max(now, state.revocation.own.propagated_at or now + state.policy.margin, state.target.signs_from or now)


def _in_the_way(state: State, now: datetime) -> list[Epoch]:
    """The live epochs that would refuse the wanted signer, or, once it signs, that need another root trusted."""
    goal, policy = SigningConfig(state.target.authority), state.policy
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
        cause = state.journal.publication_problem or "the publishing replica has not finished"
        return Blocker(
            "publication", f"the cluster may still show epoch {epoch.number}: {cause}", command="citadel doctor"
        )
    text = f"workloads may still use certificates from epoch {epoch.number}"
    if state.policy.refresh_hint:
        text += ", or partners may not have fetched the new roots"
    return Blocker("leaves", text, epoch.live_until(state.policy.margin))
