import asyncio

import pytest

from citadel.auth.bulkhead import Budget, Bulkhead
from citadel.errors import Overloaded, Unauthenticated, Unavailable
from tests.testbed.process import until


class Calls:
    """Outside calls that end when the test says so."""

    def __init__(self):
        self.started = self.cancelled = 0
        self.finish = asyncio.Event()

    async def __call__(self):
        self.started += 1
        try:
            await self.finish.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return "answer"


async def refuse():
    raise Unauthenticated("token_rejected", "no")


async def outcome(attempt):
    return type((await asyncio.gather(attempt, return_exceptions=True))[0])


async def test_equal_requests_share_a_call_that_outlives_the_first_of_them():
    bulkhead, calls = Bulkhead("a call", running=4, queue=4), Calls()
    first, second = (asyncio.create_task(bulkhead.run("key", "peer", calls)) for _ in range(2))
    await until(lambda: calls.started)
    first.cancel()
    await asyncio.wait([first])
    calls.finish.set()
    assert (await second, calls.started, calls.cancelled) == ("answer", 1, 0)


async def test_an_abandoned_call_is_dropped_and_frees_its_place():
    bulkhead, calls = Bulkhead("a call", running=1, queue=1), Calls()
    request = asyncio.create_task(bulkhead.run("key", "peer", calls))
    await until(lambda: calls.started)
    request.cancel()
    await until(lambda: calls.cancelled)
    calls.finish.set()
    assert await bulkhead.run("key", "peer", calls) == "answer"


async def test_calls_and_waiting_requests_are_bounded_even_when_merged():
    bulkhead, calls = Bulkhead("a call", running=2, queue=5), Calls()
    waiting = [asyncio.create_task(bulkhead.run(key, "peer", calls)) for key in "abccc"]
    await until(lambda: calls.started)
    assert calls.started == 2
    assert await outcome(bulkhead.run("c", "peer", calls)) is Overloaded
    calls.finish.set()
    assert await asyncio.gather(*waiting) == ["answer"] * 5


async def test_the_deadline_includes_the_queue(monkeypatch):
    monkeypatch.setattr("citadel.auth.bulkhead.DEADLINE_SECONDS", 0.05)
    bulkhead, calls = Bulkhead("a call", running=1, queue=5), Calls()
    assert await asyncio.gather(*(outcome(bulkhead.run(key, "peer", calls)) for key in "abc")) == [Unavailable] * 3


async def test_failures_use_up_their_own_senders_budget_and_successes_none():
    bulkhead, calls = Bulkhead("a call", running=1, queue=1), Calls()
    calls.finish.set()
    assert {await bulkhead.run(key, "good", calls) for key in range(100)} == {"answer"}
    outcomes = [await outcome(bulkhead.run(key, "bad", refuse)) for key in range(100)]
    assert outcomes[:20] == [Unauthenticated] * 20
    assert outcomes.count(Overloaded) > 50
    assert await bulkhead.run("key", "good", calls) == "answer"


@pytest.mark.parametrize("answered", [True, False], ids=["yes", "no"])
async def test_a_full_bulkhead_is_an_outage_only_until_a_call_is_answered(answered):
    async def fail():
        raise Unavailable("auth_unavailable", "no answer")

    bulkhead, calls = Bulkhead("a call", running=1, queue=1), Calls()
    calls.finish.set()
    rounds = [fail, calls if answered else refuse, calls]
    overflow = [
        (await asyncio.gather(*(outcome(bulkhead.run(key, "peer", call)) for key in "ab")))[1] for call in rounds
    ]
    assert overflow == [Overloaded, Unavailable, Overloaded]


async def test_many_senders_together_are_bounded_too():
    bulkhead = Bulkhead("a call", running=1, queue=1, failures=Budget(1, 3, clock=lambda: 1000))
    outcomes = [await outcome(bulkhead.run(sender, sender, refuse)) for sender in range(5)]
    assert outcomes == [Unauthenticated] * 3 + [Overloaded] * 2


@pytest.mark.parametrize(("seconds", "earned"), [(0, 0), (1, 5), (3600, 20)])
def test_a_budget_refills_at_its_rate_up_to_its_burst(seconds, earned):
    now = [1000]
    budget = Budget(per_second=5, burst=20, clock=lambda: now[0])

    def spend():
        count = 0
        while budget.allows("peer"):
            budget.charge("peer")
            count += 1
        return count

    assert spend() == 20
    now[0] += seconds
    assert spend() == earned
