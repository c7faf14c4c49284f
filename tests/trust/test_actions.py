"""The record of actions, and join tokens that have ended, as the state keeps them."""

import os
from dataclasses import replace

import pytest

from citadel.errors import CitadelError
from citadel.trust import join_tokens
from citadel.trust.actions import MAX_ACTIONS, count_missing, with_action
from citadel.trust.codec import decode, encode
from citadel.trust.recovery import merged
from citadel.trust.state import Author
from tests.testbed.builders import with_fields
from tests.trust.world import HOUR, MINUTE

ALICE = Author("alice", "login", "why")


def token(expiry):
    return join_tokens.token_id(int(expiry.timestamp()), os.urandom(6))


@pytest.fixture
def state(world):
    world.start()
    return world.state


def test_the_record_stays_small_whatever_its_text(world, state):
    size = len(encode(state))
    for _ in range(2 * MAX_ACTIONS):
        state = with_action(state, "token", "\U0001f511\x1b" * 9000, replace(ALICE, actor="a\n" * 9000), world.now)
    assert len(encode(state)) - size < 32 << 10
    assert decode(encode(state), "").journal.history == state.journal.history
    assert all(action.what.isprintable() and action.author.actor.isprintable() for action in state.journal.history)
    assert count_missing(state.journal.history) == 2 * MAX_ACTIONS - len(state.journal.history)


def test_two_copies_of_the_state_keep_the_actions_of_both(world, state):
    one = with_action(state, "token", "First", ALICE, world.now)
    other = with_action(state, "backup", "Second", ALICE, world.now + MINUTE)
    assert [action.what for action in merged(other, one, world.now).journal.history] == ["First", "Second"]


def test_a_replica_forgets_an_ended_token_an_hour_after_its_expiry(world, state):
    world.state = join_tokens.withdrawn(state, token(world.now + HOUR), world.now)
    world.wait(2 * HOUR - 2 * MINUTE)
    world.wait(20 * MINUTE)
    assert world.state.access.ended_tokens == {}


def test_past_the_limit_no_token_is_spent_and_none_is_forgotten(world, state):
    ended = {token(world.now + HOUR): "0123456789abcdef" for _ in range(join_tokens.MAX_ENDED)}
    full = with_fields(state, ended_tokens=ended)
    assert join_tokens.spent(full, [join_tokens.Spend(next(iter(ended)), "another")]) is full
    with pytest.raises(CitadelError, match="which is the limit"):
        join_tokens.spent(full, [join_tokens.Spend(token(world.now + HOUR), "another")])
