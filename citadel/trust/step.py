"""One step of a replica, as a pure function: a state, the time and the needs met so far in; a state or a need out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

from citadel.errors import CitadelError
from citadel.trust.answers import with_answer_taken
from citadel.trust.crossing import ONLY_AN_EMERGENCY
from citadel.trust.jwt_keys import jwt_key_need, with_jwt_key, without_ended_jwt_keys
from citadel.trust.needs import KeptJwtKey, Need, NewCrl, NewJwtKey, Trial
from citadel.trust.own_bundle import with_bundle_marked
from citadel.trust.planner import plan
from citadel.trust.revocation.planner import ReplicaView, plan_crls
from citadel.trust.state import SigningConfig, State
from citadel.trust.targets import with_moved_key

AnyNeed: TypeAlias = Need | NewCrl | NewJwtKey | KeptJwtKey | Trial
Met: TypeAlias = Mapping[Any, Any]
"""What came of each need: its result, a `Refusal` that a planner may find a way round, or `Failed`."""


@dataclass(frozen=True, slots=True)
class Failed:
    """A need that could not even be tried. The stage that has it is left for a later step."""

    error: Exception


@dataclass(frozen=True, slots=True)
class Stepped:
    """The state after every stage that could be taken, and why the last that could not was left."""

    state: State
    failure: Exception | None


def step(state: State, now: datetime, view: ReplicaView, met: Met) -> Stepped | AnyNeed:
    """Takes the stages that are due. If one fails, the others still run, and the present signer goes on."""
    failure: Exception | None = None
    usable = {need: result for need, result in met.items() if not isinstance(result, Failed)}
    for stage in _STAGES:
        try:
            result = stage(state, now, view, usable)
        except Exception as error:
            failure = error
        else:
            if isinstance(result, State):
                state = result
            elif result in met:
                failure = met[result].error
            else:
                return result
    return Stepped(with_bundle_marked(state), failure)


def _with_moved_keys(state: State, now: datetime, view: ReplicaView, met: Met) -> State | Trial:
    """Takes the new reference of each key that has moved, once it has signed here."""
    for authority in state.rotation.authorities:
        if reference := state.rotation.moved_keys.get(authority.key_id):
            if (trial := Trial(SigningConfig(authority), reference)) not in met:
                return trial
            if refusal := met[trial]:
                raise refusal
            state = with_moved_key(state, authority, now)
    return state


def _with_answer(state: State, now: datetime, view: ReplicaView, met: Met) -> State:
    return with_answer_taken(state, now)


def _with_plan(state: State, now: datetime, view: ReplicaView, met: Met) -> State | Need | Trial:
    """Opens an epoch or drops a key only once the signer that is left has signed here.

    Its key may be in an HSM that only the operator can reach, or that has been lost since it took over.
    """
    if not isinstance(planned := plan(state, now, met, clock_in_doubt=view.clock_in_doubt), State):
        return planned
    config = planned.newest.config
    drops_a_key = state.rotation.keys.keys() - planned.rotation.keys.keys() and now < config.authority.expiry
    if planned.newest.number == state.newest.number and not drops_a_key:
        return planned
    if (trial := Trial(config, planned.signing_key)) not in met:
        return trial
    if (refusal := met[trial]) is None:
        return planned
    if refusal.reason == "token_unavailable" and planned.signing_key == state.signing_key and planned.rotating:
        raise CitadelError(f"it needs the signer's key: {refusal.detail}; {ONLY_AN_EMERGENCY}")
    raise refusal


def _with_jwt_keys(state: State, now: datetime, view: ReplicaView, met: Met) -> State | KeptJwtKey | NewJwtKey:
    for key in state.federation.jwt_keys:
        if key.key.in_hsm and (kept := KeptJwtKey(key.key, key.public_key)) not in met:
            return kept
    if view.clock_in_doubt:  # A key would be dropped too soon, or given a turn that never comes.
        return state
    state = without_ended_jwt_keys(state, now, view.max_staleness)
    if (need := jwt_key_need(state, now)) is None:
        return state
    if need not in met:
        return need
    reference, public_key = met[need]
    return with_jwt_key(state, reference, public_key, now, view.max_staleness)


_STAGES: tuple[Callable[[State, datetime, ReplicaView, Met], State | AnyNeed], ...] = (
    _with_moved_keys,
    _with_answer,
    plan_crls,
    _with_plan,
    _with_jwt_keys,
)
