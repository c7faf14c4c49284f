import asyncio

from citadel.server.batches import BATCH, Batches, next_step


async def call(batches, number, steps):
    batches.count_arrival()
    await batches.turn()
    steps.append(("first", number))
    await next_step()
    steps.append(("second", number))


async def test_calls_that_come_together_take_each_step_together():
    batches, steps = Batches(), []
    await asyncio.gather(*(call(batches, number, steps) for number in range(BATCH)))
    assert steps == [(step, number) for step in ("first", "second") for number in range(BATCH)]


async def test_a_backlog_is_served_in_order_and_so_is_a_call_that_comes_alone_afterwards():
    batches, steps, backlog = Batches(), [], 3 * BATCH + 1
    await asyncio.gather(*(call(batches, number, steps) for number in range(backlog)))
    await call(batches, backlog, steps)
    assert [number for step, number in steps if step == "second"] == list(range(backlog + 1))


async def test_a_caller_that_leaves_holds_up_nobody():
    batches, steps = Batches(), []
    leaving, staying = (asyncio.create_task(call(batches, number, steps)) for number in range(2))
    await asyncio.sleep(0)
    leaving.cancel()
    await staying
    assert steps == [("first", 1), ("second", 1)]
