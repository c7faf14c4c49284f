"""A wall clock that is wrong for a while does no lasting harm, and a machine that was off recovers by itself."""

from dataclasses import replace
from datetime import timedelta

import pytest

from citadel.errors import Unavailable
from citadel.report import status
from citadel.trust import holds, targets
from citadel.trust.clock import confirm_clock
from citadel.trust.denials import with_denial
from citadel.trust.state import Denial
from tests.testbed.authorities import YEAR
from tests.trust.world import DAY, HOUR, MINUTE, START, Mount

SECOND = timedelta(seconds=1)


@pytest.fixture
def world(make_world):
    world = make_world()
    world.store_has_clock = False
    world.start()
    return world


def rotating(world):
    """A leaf from before the rotation, and the two roots."""
    before, old = world.issue(), world.shape()[0]
    new = world.rotate()
    world.sync()
    return before, old, new


def refusal(world):
    with pytest.raises(Unavailable) as caught:
        world.issue()
    return caught.value.reason


@pytest.mark.slow
@pytest.mark.parametrize("error", [2 * DAY, YEAR, 9 * YEAR, 11 * YEAR, -2 * DAY], ids=str)
@pytest.mark.parametrize("restarted", [False, True])
def test_five_seconds_of_a_wrong_clock_leave_a_rotation_as_it_was(world, error, restarted):
    before, old, _ = rotating(world)
    stored = world.state
    world.clock_error = error
    if restarted:
        world.start(at=0)
    for _ in range(5):
        world.wait(SECOND)
    world.clock_error = timedelta(0)
    world.sync()
    assert (world.state.rotation.keys, world.state.target) == (stored.rotation.keys, stored.target)
    assert [(each.horizon, each.config.bundle) for each in world.state.rotation.epochs] == [
        (each.horizon, each.config.bundle) for each in stored.rotation.epochs
    ]
    assert world.issue().gets_on_with(before, world.now)
    world.change(targets.abort)
    world.sync()
    assert world.shape() == (old, False, {old})


@pytest.mark.parametrize("error", [YEAR, 9 * YEAR, 11 * YEAR], ids=str)
@pytest.mark.parametrize("restarted", [False, True])
def test_a_clock_that_is_years_ahead_moves_neither_the_horizon_nor_the_key(world, error, restarted):
    before, stored = world.issue(), world.state
    world.clock_error = error
    if restarted:
        world.start(at=0)
    world.wait(5 * SECOND)
    assert refusal(world) == "clock_skew"
    world.clock_error = timedelta(0)
    world.sync()
    assert (world.state.newest.horizon, world.state.rotation.keys) == (stored.newest.horizon, stored.rotation.keys)
    assert world.issue().gets_on_with(before, world.now)


@pytest.mark.parametrize("error", [2 * DAY, -2 * DAY], ids=str)
def test_a_replica_that_sees_its_clock_jump_signs_nothing_and_says_why(world, error):
    world.clock_error = error
    world.sync()
    assert refusal(world) == "clock_skew"
    assert f"set {'forward' if error > timedelta(0) else 'back'} by 48h" in world.replicas[0].unready()
    assert "confirm-clock" in status.warnings(world.state, world.wall())[0]


def test_a_clock_that_stays_ahead_signs_again_soon_and_drops_no_key_until_a_leaf_lifetime_has_really_passed(world):
    _, old, new = rotating(world)
    world.clock_error = 2 * DAY
    world.sync()
    world.wait(5 * MINUTE)
    assert world.issue().end == world.wall() + DAY
    world.wait(DAY)
    assert world.shape() == (new, True, {old, new})
    world.wait(15 * MINUTE)
    assert world.shape() == (new, False, {new})


def test_a_clock_that_stays_behind_the_state_signs_only_once_it_is_confirmed(world):
    world.clock_error = -30 * MINUTE
    world.start(at=0)
    world.wait(10 * MINUTE)
    assert "last written at 2030-01-01T00:00:00Z" in world.replicas[0].unready()
    world.change(confirm_clock)
    world.sync()
    assert world.issue().end == world.wall() + DAY


@pytest.mark.parametrize("confirmed", [False, True])
def test_a_machine_that_was_off_signs_at_once_and_finishes_its_rotation_within_the_hour(world, confirmed):
    _, old, new = rotating(world)
    world.now += 2 * DAY
    assert world.start(at=0).unready() is None
    assert (world.issue().end, world.shape()[2]) == (world.now + DAY, {old, new})
    if confirmed:
        world.change(confirm_clock)
    world.wait(SECOND if confirmed else HOUR)
    assert (world.shape(), status.warnings(world.state, world.now)) == ((new, False, {new}), [])


def test_a_root_that_expired_while_the_machine_was_off_is_renewed_within_minutes(world):
    old = world.shape()[0]
    world.now += 11 * YEAR
    replica = world.start(at=0)
    world.wait(5 * MINUTE)
    assert replica.unready() is None
    holder = world.issue()
    assert holder.gets_on_with(holder, world.now)
    assert holder.bundle[0].public_key() == old.public_key()


def test_a_rotation_that_is_asked_for_under_a_wrong_clock_works_and_ends_under_the_right_one(world):
    before = world.issue()
    world.clock_error = YEAR
    world.start(at=0)
    new = world.rotate()
    world.wait(5 * MINUTE)
    world.clock_error = timedelta(0)
    world.sync()
    assert world.shape()[0] == new
    assert world.issue().gets_on_with(before, world.now)
    world.wait(DAY + 20 * MINUTE)
    assert world.shape() == (new, False, {new})


def test_an_emergency_under_a_wrong_clock_makes_a_root_that_has_begun(world):
    world.clock_error = YEAR
    new = world.rotate(emergency=True)
    world.clock_error = timedelta(0)
    world.sync()
    assert world.issue().bundle == (new,)


def test_a_command_under_a_wrong_clock_shortens_no_wait_and_drops_no_denial(make_world):
    world = make_world()
    world.start(cacerts=Mount(world.ca("istiod").files()))
    world.rotate()
    world.sync()
    world.wait(5 * DAY)
    world.clock_error = -3 * DAY
    world.change(holds.release)
    assert world.state.rotation.epochs[0].horizon == START + 6 * DAY
    world.change(lambda state, now: with_denial(state, Denial("node", "a", "", now, world.now + DAY), now))
    world.clock_error = 3 * DAY
    world.change(lambda state, now: with_denial(state, Denial("node", "b", "", now), now))
    assert [denial.value for denial in world.state.access.denials] == ["a", "b"]


def test_a_state_without_a_time_of_writing_loses_no_key_to_a_wrong_clock_either(world):
    rotating(world)
    world.state = stored = replace(world.state, written=world.state.journal.timeline[-1].at)  # as it is upgraded
    world.clock_error, world.policy = 2 * DAY, replace(world.policy, aliases=("other.example",))
    world.start(at=0)
    world.change(lambda state, now: with_denial(state, Denial("node", "a", "", now), now))
    for _ in range(3):
        world.wait(SECOND)
    assert (world.state.rotation.keys, world.shape()[2]) == (stored.rotation.keys, set(stored.newest.config.bundle))


def test_after_days_off_a_client_with_the_old_root_is_served_and_a_new_rotation_starts(world):
    before, old, _ = rotating(world)
    world.now += 4 * DAY
    world.start(at=0)
    assert before.accepts(world.issue(), world.now)
    third = world.rotate()
    world.sync()
    assert (world.shape()[0], old in world.shape()[2]) == (third, True)
    assert not any(epoch.held for epoch in world.state.rotation.epochs)


def test_a_jump_during_the_doubt_after_a_start_stops_signing(world):
    world.now += 2 * DAY
    world.start(at=0)
    world.clock_error = 2 * DAY
    world.sync()
    assert refusal(world) == "clock_skew"


def test_replicas_whose_clocks_differ_a_little_do_not_take_turns_at_writing_the_time(make_world):
    world = make_world()
    world.start(), world.start()
    for _ in range(10):
        version = world.version
        for replica, error in zip(world.replicas, (3 * MINUTE, -3 * MINUTE), strict=True):
            world.clock_error = error
            world.sync(replica)
    assert world.version == version
