"""Whether a replica may believe its wall clock.

Rotations end by dates, and a key that is dropped on a wrong date is gone. So the wall clock is compared with a clock
that cannot be set, and with the time of the state's last write. While they disagree, the clock is in doubt.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from citadel.durations import format_duration, format_time
from citadel.trust.state import State

MAX_CLOCK_SKEW = timedelta(minutes=5)
LONGEST_SILENCE = 2 * MAX_CLOCK_SKEW
"""Running replicas write the state at least twice in this time."""
CONFIRM = "if the clock is right, run `citadel root confirm-clock`"

# A clock that was set and stays set is most likely right, and workloads need certificates.
_SIGN_AGAIN_AFTER = timedelta(minutes=5)
_LONGEST_PLAUSIBLE_GAP = timedelta(days=90)
# A machine that starts with a wrong clock has had it corrected by then.
_BELIEVE_A_GAP_AFTER = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Doubt:
    """A reason not to believe the wall clock, and how long it has stood."""

    cause: str
    since: timedelta
    """The uptime at which the clock began to show this time."""
    boot: datetime
    """The wall clock less the uptime. It moves only when the clock is set."""
    written: datetime
    """The state's time of writing as the doubt began."""
    is_jump: bool
    """Whether the replica saw the clock being set, or found it so far ahead that no leaf can be left."""
    stops_signing: bool = True


@dataclass(frozen=True, slots=True)
class ClockCheck:
    """One replica's verdict on its wall clock."""

    boot: datetime | None = None
    """The wall clock less the uptime, when the clock was last believed."""
    doubt: Doubt | None = None

    def after(self, state: State, now: datetime, uptime: timedelta, *, vouched_for: bool) -> "ClockCheck":
        """Returns the verdict after one more reading. `vouched_for` means that the store's own clock agrees."""
        boot, doubt = now - uptime, self.doubt
        if self.boot and _agree(boot, self.boot):
            return ClockCheck(self.boot)
        behind = now < state.written - MAX_CLOCK_SKEW
        if self.boot is None and (vouched_for or not (behind or is_silent(state, now))):
            return ClockCheck(boot)
        if doubt is None or not _agree(boot, doubt.boot):
            is_jump = bool(self.boot or doubt) or now - state.written > _LONGEST_PLAUSIBLE_GAP
            doubt = Doubt(self._cause(state, now, boot), uptime, boot, state.written, is_jump)

        # Only an operator, or a replica that believes its clock, writes a new time into the state.
        confirmed = state.written != doubt.written and _agree(state.written, now)
        # After one reach, every ordinary leaf from before the step has ended, whichever time is right.
        patience = state.policy.reach if self.boot else min(state.policy.reach, _BELIEVE_A_GAP_AFTER)
        if confirmed or uptime - doubt.since >= patience:
            return ClockCheck(boot)
        just_set = doubt.is_jump and uptime - doubt.since < _SIGN_AGAIN_AFTER
        return replace(self, doubt=replace(doubt, stops_signing=behind or just_set))

    def _cause(self, state: State, now: datetime, boot: datetime) -> str:
        if self.boot:
            way = "forward" if boot > self.boot else "back"
            return f"the clock was set {way} by {format_duration(boot - self.boot)}, to {format_time(now)}"
        return f"the clock says {format_time(now)}, and the state was last written at {format_time(state.written)}"


def is_silent(state: State, now: datetime) -> bool:
    """Whether no replica has vouched for the time lately: none ran, or the clock has jumped."""
    return now - state.written > LONGEST_SILENCE


def confirm_clock(state: State, now: datetime) -> State:
    return replace(state, written=now).noting(now, "An operator confirmed the clock")


def stamped(before: State, after: State, now: datetime) -> State:
    """Records the time with each change, and every few minutes without one.

    The time is not lowered for a small difference, or replicas whose clocks differ would take turns at writing it.
    """
    behind_by = now - after.written
    if behind_by > MAX_CLOCK_SKEW or behind_by < -LONGEST_SILENCE:
        return replace(after, written=now)
    return after if after == before else replace(after, written=max(now, after.written))


def _agree(one: datetime, other: datetime) -> bool:
    return abs(one - other) <= MAX_CLOCK_SKEW
