"""One process's view of the shared state: it reads, plans and writes in one loop, and requests see only snapshots."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import structlog

from citadel.durations import format_duration, utc_now
from citadel.errors import CitadelError, Refusal, Unavailable
from citadel.trust.holds import hold_all, with_policy
from citadel.trust.inputs import Inputs
from citadel.trust.issuer import Issuer, prepare_issuer
from citadel.trust.origin import Origin
from citadel.trust.planner import plan
from citadel.trust.rules import allowed_lifetime, leaf_end, raise_horizon
from citadel.trust.state import Policy, State
from citadel.trust.store import Conflict, Store, Stored, update

log = structlog.get_logger()

_PASS_SECONDS = 1.0
_HORIZON_WAIT_SECONDS = 3.0
_KEY_WAIT_SECONDS = 10.0
_ROLLOUT = timedelta(minutes=5)
_TOKEN_TRIAL_INTERVAL = timedelta(seconds=10)


@dataclass(frozen=True, slots=True)
class Snapshot:
    state: State
    confirmed: datetime
    """When the store was last known to hold this state."""
    issuer: Issuer | Refusal


class Replica:
    def __init__(
        self,
        store: Store,
        origin: Origin,
        policy: Policy,
        max_staleness: timedelta,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._store, self._origin, self._policy = store, origin, policy
        self._max_staleness, self._clock = max_staleness, clock
        self.inputs = Inputs(origin.cacerts, origin.passphrase_file, origin.extra_roots, policy.trust_domain)
        self.snapshot: Snapshot | None = None
        self.problem = ""
        """Why the last pass failed."""
        self._planning_problem = ""
        self._clock_problem: str | None = None
        self._introduced = False
        self._overruled_since: datetime | None = None
        self._tried = clock()
        self._room_needed = timedelta(0)
        self._wake = asyncio.Event()
        self._next_pass_done = asyncio.Event()

    def current(self, now: datetime) -> Snapshot:
        """The snapshot, if it may be acted on."""
        snapshot = self.snapshot
        if snapshot is None:
            raise Unavailable("state_missing", self.problem or "the trust state has not been read yet")
        if self._clock_problem:
            raise Unavailable("clock_skew", self._clock_problem)
        if (age := abs(now - snapshot.confirmed)) > self._max_staleness:
            detail = f"the trust state was last read {format_duration(age)} ago"
            raise Unavailable("state_stale", detail, self.problem)
        return snapshot

    async def issuer_for(self, requested: timedelta) -> tuple[State, Issuer, datetime, datetime]:
        """One consistent state and issuer, the time, and when a leaf issued now ends."""
        now = self._clock()
        state = self.current(now).state
        short = now + allowed_lifetime(state, requested) > state.newest.horizon
        # While passes are failing, waiting for one would only delay the shorter leaf.
        if short and not self.problem and raise_horizon(state, requested, now) is not state:
            self._room_needed = max(self._room_needed, requested)
            self._wake.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_HORIZON_WAIT_SECONDS):
                    await self._next_pass_done.wait()
            now = self._clock()
        snapshot = self.current(now)
        end = leaf_end(snapshot.state, requested, now)
        issuer = snapshot.issuer
        if isinstance(issuer, Refusal):
            raise type(issuer)(issuer.reason, issuer.detail, issuer.fix)  # a copy, or its traceback would grow for ever
        return snapshot.state, issuer, now, end

    def unready(self) -> str | None:
        now = self._clock()
        try:
            snapshot = self.current(now)
            leaf_end(snapshot.state, min(self._policy.lifetime, snapshot.state.policy.lifetime) / 2, now)
        except Refusal as refusal:
            return str(refusal)
        return str(snapshot.issuer) if isinstance(snapshot.issuer, Refusal) else None

    async def update(self, change: Callable[[State], State]) -> None:
        await update(self._store, change)
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self.sync()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PASS_SECONDS):
                    await self._wake.wait()

    async def sync(self) -> None:
        """One pass. A failure leaves the last snapshot in use, and its cause in `problem`."""
        self._wake.clear()
        done, self._next_pass_done = self._next_pass_done, asyncio.Event()
        room, self._room_needed = self._room_needed, timedelta(0)
        try:
            for _ in range(5):
                with suppress(Conflict):
                    await self._pass(room)
                    break
            self.problem = _reported(self.problem, "", "the trust state is in step again")
        except CitadelError as error:
            self.problem = _reported(self.problem, str(error), "cannot keep the trust state in step")
        finally:
            done.set()

    async def _pass(self, room: timedelta) -> None:
        started = self._clock()
        reading = await self._store.read()
        self._clock_problem = reading.clock_problem(self._clock())
        if self._clock_problem:
            raise CitadelError(self._clock_problem)
        stored = await self._whole(reading.stored, started)
        await self._use(stored.state, started)

        await self.inputs.read(self._clock())
        now = self._clock()
        insist = not self._introduced or self._overruled(stored.state, now)
        state = with_policy(stored.state, self._policy, now) if insist else stored.state
        state = await self._planned(self.inputs.apply(state, now, insist=insist), now)
        state = raise_horizon(raise_horizon(state, state.policy.lifetime, now), room, now)
        if state != stored.state or not self._introduced:
            stored = await self._store.write(replace(state, generation=state.generation + 1), stored.version)
            await self._use(stored.state, started)
        self._introduced = True
        if insist:
            self._overruled_since = None
        self.inputs.stored()

    def _overruled(self, state: State, now: datetime) -> bool:
        """The replica that started last sets the policy. If this one is still here well after a rollout would have
        ended it, the other was a stray."""
        if state.policy == self._policy and not self.inputs.disagree_with(state):
            self._overruled_since = None
        elif self._overruled_since is None:
            self._overruled_since = now
            log.warning("another replica has stored other settings or extra roots; these return if this one stays")
        return self._overruled_since is not None and now - self._overruled_since >= _ROLLOUT

    async def _whole(self, stored: Stored | None, now: datetime) -> Stored:
        """Creates the state, or writes back what the store has lost."""
        known = self.snapshot.state if self.snapshot else None
        if known is None:
            return stored or await self._store.write(await self._origin.first_state(self._policy, now), None)
        if stored and stored.state.id != known.id:
            raise CitadelError(
                f"{self._store} now holds another trust state ({stored.state.id}, not {known.id}): if that is meant, "
                "restart this replica; if not, delete it, and this replica writes the old one back"
            )
        if stored and stored.state.progress >= known.progress:
            return stored
        recovered = hold_all(known, now, "The stored state was lost, and a replica wrote it back")
        generation = max(known.generation, stored.state.generation if stored else 0) + 1
        return await self._store.write(replace(recovered, generation=generation), stored.version if stored else None)

    async def _planned(self, state: State, now: datetime) -> State:
        """Whatever stops the next step, the present signer goes on and the horizon is still raised."""
        try:
            async with asyncio.timeout(_KEY_WAIT_SECONDS):
                state, problem = await asyncio.to_thread(_proven_plan, state, now), ""
        except (CitadelError, TimeoutError) as error:
            problem = str(error) or "a signing key did not answer in time"
        except Exception as error:
            problem = f"unexpected {error!r}"
        self._planning_problem = _reported(self._planning_problem, problem, "planning the next step")
        return state

    async def _use(self, state: State, confirmed: datetime) -> None:
        before, now = self.snapshot, self._clock()
        issuer = before.issuer if before and before.state.keys == state.keys else None
        if (
            not isinstance(issuer, Issuer)
            or issuer.answer != state.newest.answer
            or (issuer.in_token and now - self._tried > _TOKEN_TRIAL_INTERVAL)
        ):
            issuer, self._tried = await self._prepare(state, now), now
        self.snapshot = Snapshot(state, confirmed, issuer)
        known = before.state.history if before else state.history[:-1]
        for event in state.history if known != state.history else ():
            if event not in known:
                log.info("trust", step=event.text, state=state.id, generation=state.generation)

    async def _prepare(self, state: State, now: datetime) -> Issuer | Refusal:
        answer = state.newest.answer
        key = state.keys[answer.authority.key_id]
        try:
            async with asyncio.timeout(_KEY_WAIT_SECONDS):
                return await asyncio.to_thread(prepare_issuer, answer, key, self._policy.trust_domain, now)
        except Refusal as refusal:
            return refusal
        except (CitadelError, TimeoutError) as error:
            return Unavailable("signer_unavailable", str(error) or "the signing key did not answer in time")


def _proven_plan(state: State, now: datetime) -> State:
    """A signer takes over only once it has signed here: its key may be in a token that only the operator can reach."""
    planned = plan(state, now)
    answer = planned.newest.answer
    if planned.newest.number != state.newest.number:
        prepare_issuer(answer, planned.keys[answer.authority.key_id], planned.policy.trust_domain, now)
    return planned


def _reported(before: str, problem: str, event: str) -> str:
    """Logs a problem when it starts or ends, not on every pass. Times in the text are no news."""
    if _wording(problem) != _wording(before):
        (log.error if problem else log.info)(event, problem=problem)
    return problem


def _wording(text: str) -> str:
    return "".join(character for character in text if not character.isdigit())
