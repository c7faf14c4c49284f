"""The real renewer and catalog, under a clock and a CA that the test moves."""

import random
from collections import Counter
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest

from citadel.addresses import Address
from citadel.agent.catalog import Catalog
from citadel.agent.renewal import Renewer
from citadel.agent.schedule import LONGEST_RETRY, TICK, after_success
from citadel.agent.settings import AgentSettings
from citadel.durations import utc_now
from citadel.errors import CitadelError
from tests.agent.scripted_ca import DAY, Root

HOUR, MINUTE, SECOND = timedelta(hours=1), timedelta(minutes=1), timedelta(seconds=1)
ROOT = Root()


class World:
    """Stands in for the issuer, and holds the clock."""

    def __init__(self, seed=0, ttl=DAY, **changes):
        unused = Path("unused")
        settings = AgentSettings(
            ca_addr=Address("unused", 1), ca_root=unused, token_file=unused, socket=unused, **changes
        )
        self.now, self.ttl, self.last_day = utc_now(), ttl, None
        self.fault = None
        self.attempts, self.issued = [], []
        self.lapsed = timedelta(0)
        """Time spent running, with the CA up, and nothing valid to serve."""
        self.catalog = Catalog(settings, lambda: self.now)
        self.renewer = Renewer(settings, self, self._deliver, lambda: self.now, random.Random(seed).random)

    async def poll_token(self):
        return False

    async def poll_roots(self):
        return None

    async def stored(self):
        return None

    async def issue(self, current):
        self.attempts.append(self.now)
        if self.fault:
            raise self.fault
        self.issued.append(self.now)
        return ROOT.identity(now=self.now, ttl=min(self.ttl, self.last_day - self.now) if self.last_day else self.ttl)

    async def _deliver(self, identity):
        self.catalog.publish(identity)

    async def run(self, duration):
        end = self.now + duration
        while self.now < end:
            pause = await self.renewer.step()
            assert timedelta(0) < pause <= TICK
            expires = self.catalog.identity.expires if self.catalog.identity else self.now
            assert (self.catalog.secret("default") is not None) == (self.now < expires)
            # Steps at which nothing is due are skipped, all but one in each hour.
            wake = min(end, max(self.now + pause, min(self.renewer.plan.due - TICK, self.now + HOUR)))
            if not self.fault:
                self.lapsed += max(wake - max(self.now, expires), timedelta(0))
            self.now = wake

    async def outage(self, duration):
        self.fault = CitadelError("the CA is down")
        await self.run(duration)
        self.fault = None


def gaps(moments):
    return [later - earlier for earlier, later in pairwise(moments)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_a_year_of_renewals_suspends_and_outages_has_no_lapse_and_no_loop(seed):
    world, chance = World(seed), random.Random(seed)
    end, events = world.now + 365 * DAY, Counter()
    down = timedelta(0)
    while world.now < end:
        await world.run(chance.uniform(1, 8) * DAY)
        assert world.lapsed == timedelta(0)
        event = chance.choice(["suspend", "clock set back", "short outage", "short outage", "long outage"])
        events[event] += 1
        left = world.catalog.identity.expires - world.now
        if event == "suspend":
            world.now += chance.uniform(0, 3) * DAY
        elif event == "clock set back":
            world.now -= chance.uniform(0, 2) * DAY
        else:
            length = left - chance.uniform(1, 3600) * SECOND if event == "short outage" else left + HOUR
            down += length
            await world.outage(length)
        if event == "long outage":  # the one case with a wait: the CA is back, and the next retry is not yet due
            await world.run(LONGEST_RETRY)
            assert world.lapsed <= LONGEST_RETRY
            world.lapsed = timedelta(0)
    assert len(events) == 4
    assert 500 < len(world.issued) < 800
    assert len(world.attempts) - len(world.issued) < down / (0.8 * LONGEST_RETRY) + 30 * events.total()


async def test_a_jump_of_the_wall_clock_is_seen_within_a_second_and_later_renewals_are_on_time():
    world = World()
    await world.run(HOUR)
    assert await world.renewer.step() == SECOND
    world.now += 2 * DAY
    assert world.catalog.secret("default") is None
    woke = world.now
    await world.run(2 * DAY)
    assert world.issued[1] == woke
    assert [round(gap / HOUR) for gap in gaps(world.issued[1:])][:3] == [12, 12, 12]


async def test_a_clock_that_is_set_back_does_not_postpone_a_retry():
    world = World()
    await world.outage(HOUR)
    world.now -= 7 * DAY
    await world.run(SECOND)
    assert len(world.issued) == 1


async def test_the_leaf_is_served_through_an_outage_and_replaced_after_it():
    world = World()
    await world.run(HOUR)
    first = world.catalog.secret("default")
    await world.outage(20 * HOUR)
    assert world.catalog.secret("default") == first
    retries = gaps(world.attempts[1:8])
    assert all(later > 1.5 * earlier for earlier, later in pairwise(retries))
    await world.run(LONGEST_RETRY + TICK)
    assert world.catalog.secret("default") not in (first, None)


def test_agents_that_start_together_renew_evenly_over_a_window():
    now, chance = utc_now(), random.Random(5)
    plans = [after_success(now, now + DAY, 0.5, 0.01, chance.random()) for _ in range(1000)]
    by_minute = Counter((plan.due - now - 12 * HOUR) // MINUTE for plan in plans)
    assert (min(by_minute), max(by_minute)) == (-15, 14)
    assert max(by_minute.values()) < 60


@pytest.mark.parametrize("fault", [CitadelError("the CA is down"), RuntimeError("a fault of our own")])
async def test_retries_stay_at_the_cap_however_long_the_outage(fault):
    world = World()
    world.fault = fault
    await world.run(6 * HOUR)
    assert all(0.8 * LONGEST_RETRY <= gap <= LONGEST_RETRY for gap in gaps(world.attempts[8:]))
    assert world.now - world.attempts[-1] <= LONGEST_RETRY


@pytest.mark.parametrize(("ratio", "renewals"), [(1.0, 40), (0.0, 3)])
async def test_an_extreme_ratio_neither_loops_nor_lapses(ratio, renewals):
    world = World(grace_ratio=ratio, grace_jitter=0.0)
    await world.run(2 * DAY - MINUTE)
    assert (len(world.issued), world.lapsed) == (renewals, timedelta(0))


async def test_leaves_cut_short_by_an_expiring_signer_cause_no_loop():
    world = World()
    world.last_day = world.now.replace(microsecond=0) + DAY
    await world.run(DAY - 2 * SECOND)
    assert len(world.issued) < 20
    assert min(gaps(world.issued)) >= SECOND / 4
