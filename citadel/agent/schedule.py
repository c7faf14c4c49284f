"""When to ask the CA next. The time and the random draws, each from 0 to 1, are passed in."""

from dataclasses import dataclass
from datetime import datetime, timedelta

# The agent looks at the wall clock and its files this often. A timer would sleep through a suspend.
TICK = timedelta(seconds=1)
FIRST_RETRY = timedelta(milliseconds=250)
LONGEST_RETRY = timedelta(seconds=30)
SHORTEST_RENEWAL = timedelta(milliseconds=250)
# When the CA tells every agent to renew, they spread their calls over this long.
HURRY = timedelta(seconds=1)
# How often a CA that has no trust stream is asked again.
PROBE_INTERVAL = timedelta(minutes=5)
# Whatever the ratio, neither renew without pause nor leave it to the last moment.
_LEAST_GRACE, _MOST_GRACE = 0.05, 0.95


@dataclass(frozen=True, slots=True)
class Plan:
    """When the next attempt is due, and how many have failed in a row."""

    made: datetime
    due: datetime
    failures: int = 0

    def is_due(self, now: datetime) -> bool:
        """A plan that was made in the future is due at once, since the clock must have been set back."""
        return now >= self.due or now < self.made - TICK


def after_success(now: datetime, expires: datetime, ratio: float, jitter: float, draw: float) -> Plan:
    """Plans to renew with `ratio`, give or take `jitter`, of the certificate's remaining life still to run."""
    grace = min(max(ratio + jitter * (2 * draw - 1), _LEAST_GRACE), _MOST_GRACE)
    return Plan(now, now + max((expires - now) * (1 - grace), SHORTEST_RENEWAL))


def after_failure(plan: Plan, now: datetime, expires: datetime | None, draw: float) -> Plan:
    delay = backoff(plan.failures, draw)
    if expires and now < expires:
        # Never wait through the expiry: a CA that returns just in time must be found in time.
        delay = min(delay, max((expires - now) / 2, FIRST_RETRY))
    return Plan(now, now + delay, plan.failures + 1)


def hurried(plan: Plan, now: datetime, draw: float) -> Plan:
    return Plan(plan.made, min(plan.due, now + HURRY * draw), plan.failures)


def longest_silence(margin: timedelta | None) -> timedelta:
    """Returns the longest wait between two attempts to reach the trust stream, and between two pings on it.

    A new signer's CRL is sent one margin before its first leaf. A ping, its timeout and a retry must fit in that.
    """
    return min(max(margin / 4, FIRST_RETRY), LONGEST_RETRY) if margin is not None else LONGEST_RETRY


def reconnection_delay(earlier_failures: int, margin: timedelta, draw: float) -> timedelta:
    """The jitter is wide, as all the streams of a replica end together."""
    return min(backoff(earlier_failures + 2, 0), longest_silence(margin)) * (1 - draw * 0.9)


def backoff(earlier_failures: int, draw: float) -> timedelta:
    return min(FIRST_RETRY * (1 << min(earlier_failures, 16)), LONGEST_RETRY) * (1 - draw / 5)
