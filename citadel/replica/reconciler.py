"""Keeps one replica in step with the stored trust state: it reads, plans, has the signer meet the plan's needs, and
writes, all in one loop. Requests see only its snapshots."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import structlog

from citadel.ca.signer import (
    Issuer,
    check_key_of,
    keep_jwt_key,
    make_jwt_key,
    meet,
    meet_if_possible,
    prove_files,
    sign_crl,
)
from citadel.ca.snapshot import Snapshot
from citadel.durations import format_duration, utc_now
from citadel.errors import CitadelError, Refusal, Unavailable, unexpected
from citadel.replica.changes import audit_changes
from citadel.replica.inputs import InputFiles
from citadel.replica.origin import Origin
from citadel.replica.spending import Spender
from citadel.store.base import Conflict, Reading, Store, Stored, update
from citadel.trust.actions import with_change_recorded
from citadel.trust.clock import CONFIRM, ClockCheck, stamped
from citadel.trust.crossing import ONLY_AN_EMERGENCY
from citadel.trust.denials import lost_denials
from citadel.trust.holds import check_same_mesh, with_policy
from citadel.trust.join_tokens import Spend, without_expired_tokens
from citadel.trust.jwt_keys import jwt_key_need, with_jwt_key, without_ended_jwt_keys
from citadel.trust.needs import until_met
from citadel.trust.own_bundle import with_bundle_marked
from citadel.trust.planner import plan
from citadel.trust.recovery import recovered_state
from citadel.trust.renewal import for_upstream, with_answer_taken
from citadel.trust.requests import waiting_for
from citadel.trust.revocation.planner import ReplicaView, plan_crls
from citadel.trust.revocation.supplied import with_crls_rejudged
from citadel.trust.rules import allowed_lifetime, leaf_end, raise_horizon
from citadel.trust.state import Author, SharedSettings, SigningConfig, State, Unstarted
from citadel.trust.targets import with_moved_key

log = structlog.get_logger()

_PASS_SECONDS = 1.0
_PASS_WAIT_SECONDS = 3.0
_KEY_WAIT_SECONDS = 10.0
_ROLLOUT = timedelta(minutes=5)
_SHORTEST_ABSENCE = timedelta(seconds=5)
_HSM_CHECK_INTERVAL = timedelta(seconds=10)


def _uptime() -> timedelta:
    """A clock that nobody can set, and that goes on while the machine is suspended."""
    return timedelta(seconds=time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)))


class Reconciler:
    """One replica's loop. Requests see it as a `Replica`."""

    def __init__(
        self,
        store: Store,
        origin: Origin,
        policy: SharedSettings,
        max_staleness: timedelta,
        clock: Callable[[], datetime] = utc_now,
        uptime: Callable[[], timedelta] = _uptime,
    ) -> None:
        self._store, self._origin, self._policy = store, origin, policy
        self._max_staleness, self._clock, self._uptime = max_staleness, clock, uptime
        self._prove = partial(prove_files, trust_domain=policy.trust_domain)
        self.inputs = InputFiles(
            origin.cacerts, origin.passphrase_file, origin.extra_roots, origin.crls, policy.trust_domain, self._prove
        )
        self.snapshot: Snapshot | None = None
        self.problem = ""
        """Why the last pass failed."""
        self._planning_problem = ""
        self._clock_problem: str | None = None
        self._clock_check = ClockCheck()
        self._introduced = False
        self._unstarted: Unstarted | None = None
        self._unstored_after: str | None = None
        self._overruled_since: datetime | None = None
        self._in_step_at: timedelta | None = None
        self._tried = clock()
        self._room_needed = timedelta(0)
        self._wake = asyncio.Event()
        self._next_pass_done = asyncio.Event()
        self._issuer_known = asyncio.Event()
        self._spender = Spender(self.update, self.next_pass)

    @property
    def document(self) -> State | Unstarted | None:
        """What the store held when it was last read, however long ago that was."""
        return self.snapshot.state if self.snapshot else self._unstarted

    def current(self, now: datetime) -> Snapshot:
        snapshot = self.snapshot
        if self._clock_problem:
            raise Unavailable("clock_skew", self._clock_problem)
        if snapshot is None:
            raise Unavailable("state_missing", self.problem or "the trust state has not been read yet")
        if (age := abs(now - snapshot.confirmed)) > self._max_staleness:
            detail = f"the trust state was last read {format_duration(age)} ago"
            raise Unavailable("state_stale", detail, self.problem)
        return snapshot

    async def make_room(self, requested: timedelta) -> bool:
        if waited := self.current(self._clock()).issuer is None:
            await self._issuer_known.wait()
        now = self._clock()
        state = self.current(now).state
        short = now + allowed_lifetime(state, requested) > state.newest.horizon
        # While passes are failing, waiting for one would only delay the shorter leaf.
        if not short or self.problem or raise_horizon(state, requested, now) is state:
            return waited
        self._room_needed = max(self._room_needed, requested)
        await self.next_pass()
        return True

    async def catch_up(self) -> None:
        asked = self._clock()
        await self.next_pass()
        if self.current(self._clock()).confirmed < asked:
            raise Unavailable("state_stale", "the request may depend on a change that cannot be read", self.problem)

    async def spend(self, spend: Spend) -> None:
        await self._spender.spend(spend)

    async def next_pass(self) -> None:
        """Asks for a pass, and waits a few seconds for it."""
        self._wake.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PASS_WAIT_SECONDS):
                await self._next_pass_done.wait()

    def unready(self) -> str | None:
        now = self._clock()
        try:
            snapshot = self.current(now)
            state, lifetime = snapshot.state, min(self._policy.lifetime, snapshot.state.policy.lifetime) / 2
            if self._clock_check.doubt and not self.problem:
                state = raise_horizon(state, lifetime, now)  # as the first request will
            leaf_end(state, lifetime, now)
        except Refusal as refusal:
            return str(refusal)
        return str(snapshot.issuer) if isinstance(snapshot.issuer, Refusal) else None

    async def update(self, change: Callable[[State], State]) -> State:
        state = await update(self._store, change)
        self._wake.set()
        return state

    async def run(self) -> None:
        while True:
            await self.sync()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PASS_SECONDS):
                    await self._wake.wait()

    async def sync(self) -> None:
        """Makes one pass. A failure leaves the last snapshot in use, and its cause in `problem`."""
        self._wake.clear()
        done, self._next_pass_done = self._next_pass_done, asyncio.Event()
        room, self._room_needed = self._room_needed, timedelta(0)
        try:
            for _ in range(5):
                with suppress(Conflict):
                    await self._pass(room)
                    break
            else:
                self._room_needed = max(self._room_needed, room)
                raise CitadelError(f"{self._store} keeps changing under other writers; this replica tries again")
            self.problem = _reported(self.problem, "", "the trust state is in step again")
        except CitadelError as error:
            self.problem = _reported(self.problem, str(error), "cannot keep the trust state in step")
        finally:
            done.set()

    async def _pass(self, room: timedelta) -> None:
        started = self._clock()
        reading = await self._store.read()
        if problem := reading.clock_problem(self._clock()):
            self._clock_problem = problem
            raise CitadelError(problem)
        stored = await (
            self._write_back(self.snapshot.state, reading, started) if self.snapshot else self._first(reading, started)
        )
        self._checked_time(stored.state, reading)
        await self._use(stored.state, started)

        if self._unstored_after == stored.version:
            # A step that cannot be stored would be signed again on every pass, so a plain write must succeed first.
            stored = await self._write(stored.state, stored)
        await self.inputs.read(self._clock())
        now = self._checked_time(stored.state, reading)
        store_own_settings = not self._introduced or self._overruled(stored.state, now)
        state = with_crls_rejudged(stored.state, now)
        state = with_policy(state, self._policy, now) if store_own_settings else state
        state = with_bundle_marked(
            await self._planned(self.inputs.apply(state, now, store_own_settings=store_own_settings), now)
        )
        if state.wanted.authority != stored.state.wanted.authority:
            state = with_change_recorded(stored.state, state, "rotation", Author(socket.gethostname(), "replica"), now)
        # A horizon never comes down, so under a doubtful clock only a request may raise it.
        if room:
            state = raise_horizon(state, room, now)
        if not self._clock_check.doubt:
            state = without_expired_tokens(state, now)
            state = stamped(stored.state, raise_horizon(state, state.policy.lifetime, now), now)
        if state != stored.state or not self._introduced:
            if _signed_parts(state) != _signed_parts(stored.state):
                self._unstored_after = stored.version
            stored = await self._write(state, stored)
            await self._use(stored.state, started)
        self._introduced = True
        if not self._clock_check.doubt:
            self._in_step_at = self._uptime()
        if store_own_settings:
            self._overruled_since = None
        self.inputs.stored()

    async def _write(self, state: State, over: Stored[State]) -> Stored[State]:
        return await self._store.write(replace(state, generation=state.generation + 1), over.version)

    def _checked_time(self, state: State, reading: Reading) -> datetime:
        """Returns the time, unless the clock is in such doubt that nothing may be done."""
        now, before = self._clock(), self._clock_check.doubt
        self._clock_check = self._clock_check.after(state, now, self._uptime(), vouched_for=reading.clock is not None)
        doubt = self._clock_check.doubt
        if doubt and not before:
            log.warning("the clock is in doubt; steps that cannot be undone wait", cause=doubt.cause, fix=CONFIRM)
        elif before and not doubt:
            log.info("the clock is believed again")
        self._clock_problem = f"{doubt.cause}: correct it; {CONFIRM}" if doubt and doubt.stops_signing else None
        if self._clock_problem:
            raise CitadelError(self._clock_problem)
        return now

    def _overruled(self, state: State, now: datetime) -> bool:
        """Whether to store this replica's settings again.

        The replica that started last sets them. If this one is still here well after a rollout would have ended it, the
        other was a stray.
        """
        if state.policy == self._policy and not self.inputs.disagree_with(state):
            self._overruled_since = None
        elif self._overruled_since is None:
            self._overruled_since = now
            log.warning("another replica has stored other settings or extra roots; these return if this one stays")
        return self._overruled_since is not None and now - self._overruled_since >= _ROLLOUT

    async def _first(self, reading: Reading, now: datetime) -> Stored[State]:
        """Returns the state that this replica starts from, and creates it if there is none."""
        if reading.stored:
            check_same_mesh(reading.stored.state.policy, self._policy)
            return reading.stored
        unstarted = reading.unstarted.state if reading.unstarted else None
        # The replica that started last chooses the upstream, so that one with a mistyped name can be replaced.
        if self._policy.upstream and not (unstarted and self._unstarted):
            unstarted = for_upstream(unstarted, self._policy)
        first = await self._origin.first_state(self._policy, unstarted, meet, self._prove, now)
        if isinstance(first, State):
            return await self._store.write(first, reading.version)
        if first != reading.document:
            await self._store.write(first, reading.version)
        self._unstarted = first
        raise CitadelError(f"there is no signer yet: {waiting_for(first)}")

    async def _write_back(self, known: State, reading: Reading, now: datetime) -> Stored[State]:
        """Writes back what the store has lost."""
        stored = reading.stored
        if stored and stored.state.id != known.id:
            raise CitadelError(
                f"{self._store} now holds another trust state ({stored.state.id}, not {known.id}): if that is meant, "
                "restart this replica; if not, delete it, and this replica writes the old one back"
            )
        if recovered := recovered_state(known, stored.state if stored else None, now):
            if reading.unstarted and not reading.unstarted.state.renewal:  # `root csr` ran while the state was gone.
                recovered = replace(recovered, request=reading.unstarted.state.request, renewal=None)
            return await self._store.write(recovered, reading.version)
        assert stored, "a state that is missing is always recovered"
        for denial in lost_denials(stored.state, known, now):
            log.warning("a denial went while this replica was away; check that it was lifted", denial=denial.value)
        return stored

    async def _planned(self, state: State, now: datetime) -> State:
        """Takes the steps that are due. If one fails, the present signer goes on and the cause is stored."""
        problem, in_doubt = "", bool(self._clock_check.doubt)
        absence = max(state.policy.margin / 2, _SHORTEST_ABSENCE)
        was_away = self._in_step_at is None or self._uptime() - self._in_step_at > absence
        for step in (
            _with_proven_keys,
            with_answer_taken,
            partial(_with_own_crls, view=ReplicaView(self._max_staleness, in_doubt, was_away)),
            partial(_proven_plan, clock_in_doubt=in_doubt),
            partial(_with_jwt_keys, max_staleness=self._max_staleness, clock_in_doubt=in_doubt),
        ):
            try:
                async with asyncio.timeout(_KEY_WAIT_SECONDS):
                    state = await asyncio.to_thread(step, state, now)
            except (CitadelError, TimeoutError) as error:
                problem = str(error) or "a signing key did not answer in time"
            except Exception as error:
                if (problem := unexpected(error)) != self._planning_problem:
                    log.error("unexpected failure", exc_info=error)
        # Replicas that fail in different words must not take turns at writing them.
        if not problem or not state.planning_problem or _wording(problem) != _wording(self._planning_problem):
            state = replace(state, planning_problem=problem)
        self._planning_problem = _reported(self._planning_problem, problem, "planning the next step")
        return state

    async def _use(self, state: State, confirmed: datetime) -> None:
        """Puts the state in force at once, as trying its signer can take seconds and a denial must not wait."""
        before, config, now = self.snapshot, state.newest.config, self._clock()
        is_same = before and (before.state.newest.config, before.state.signing_key) == (config, state.signing_key)
        issuer = before.issuer if before and is_same else None
        self.snapshot = Snapshot(state, confirmed, issuer)
        if not before or before.state is not state:
            audit_changes(before.state if before else None, state)
        if isinstance(issuer, Issuer) and not (issuer.in_hsm and abs(now - self._tried) > _HSM_CHECK_INTERVAL):
            return
        self._issuer_known.clear()
        try:
            async with asyncio.timeout(_KEY_WAIT_SECONDS):
                if isinstance(issuer, Issuer):
                    await asyncio.to_thread(check_key_of, config.authority.signer, state.signing_key)
                else:
                    issuer = await asyncio.to_thread(Issuer, config, state.signing_key, self._policy.trust_domain, now)
        except Refusal as refusal:
            issuer = refusal
        except (CitadelError, TimeoutError) as error:
            issuer = Unavailable("signer_unavailable", str(error) or "the signing key did not answer in time")
        self.snapshot, self._tried = Snapshot(state, confirmed, issuer), now
        self._issuer_known.set()


def _proven_plan(state: State, now: datetime, *, clock_in_doubt: bool) -> State:
    """Plans, but opens an epoch or drops a key only once the signer that is left has signed here.

    Its key may be in an HSM that only the operator can reach, or that has been lost since it took over.
    """
    planned = until_met(partial(plan, state, now, clock_in_doubt=clock_in_doubt), meet_if_possible)
    config = planned.newest.config
    drops_a_key = state.keys.keys() - planned.keys.keys() and now < config.authority.expiry
    if planned.newest.number != state.newest.number or drops_a_key:
        try:
            Issuer(config, planned.signing_key, planned.policy.trust_domain, now)
        except Unavailable as refusal:
            if refusal.reason == "token_unavailable" and planned.signing_key == state.signing_key and planned.rotating:
                raise CitadelError(f"it needs the signer's key: {refusal.detail}; {ONLY_AN_EMERGENCY}") from None
            raise
    return planned


def _with_own_crls(state: State, now: datetime, *, view: ReplicaView) -> State:
    return until_met(partial(plan_crls, state, now, view), sign_crl)


def _with_jwt_keys(state: State, now: datetime, *, max_staleness: timedelta, clock_in_doubt: bool) -> State:
    for key in state.jwt_keys:
        keep_jwt_key(key)
    if clock_in_doubt:  # A key would be dropped too soon, or given a turn that never comes.
        return state
    state = without_ended_jwt_keys(state, now, max_staleness)
    if need := jwt_key_need(state, now):
        return with_jwt_key(state, *make_jwt_key(need, state.policy.trust_domain, now), now, max_staleness)
    return state


def _signed_parts(state: State) -> object:
    return state.newest.config, state.keys, state.jwt_keys, state.revocations.crls if state.revocations else ()


def _with_proven_keys(state: State, now: datetime) -> State:
    """Takes the new reference of each key that has moved, once it has signed here."""
    for authority in (state.wanted.authority, *(epoch.config.authority for epoch in state.epochs)):
        if reference := state.moved_keys.get(authority.key_id):
            Issuer(SigningConfig(authority), reference, state.policy.trust_domain, now)
            state = with_moved_key(state, authority, now)
    return state


def _reported(before: str, problem: str, event: str) -> str:
    """Logs a problem when it starts or ends, not on every pass. Times in the text are no news."""
    if _wording(problem) != _wording(before):
        (log.error if problem else log.info)(event, problem=problem)
    return problem


def _wording(text: str) -> str:
    return "".join(character for character in text if not character.isdigit())
