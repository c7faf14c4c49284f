"""The record of actions, and join tokens that have ended, as the state keeps them."""

import os
from dataclasses import replace

import pytest

from citadel.errors import CitadelError
from citadel.trust import join_tokens
from citadel.trust.actions import MAX_ACTIONS, count_missing, with_action, with_lost_actions
from citadel.trust.codec import decode, encode, format_of
from citadel.trust.state import Author
from tests.trust.world import HOUR, MINUTE

ALICE = Author("alice", "login", "why")


def token(expiry):
    return join_tokens.token_id(int(expiry.timestamp()), os.urandom(6))


@pytest.fixture
def state(world):
    world.start()
    return world.state


def test_the_record_stays_small_and_in_the_first_format_whatever_its_text(world, state):
    size = len(encode(state))
    for _ in range(2 * MAX_ACTIONS):
        state = with_action(state, "token", "\U0001f511\x1b" * 9000, replace(ALICE, actor="a\n" * 9000), world.now)
    assert (len(encode(state)) - size < 32 << 10, format_of(state)) == (True, 1)
    assert decode(encode(state), "").actions == state.actions
    assert all(action.what.isprintable() and action.author.actor.isprintable() for action in state.actions)
    assert count_missing(state.actions) == 2 * MAX_ACTIONS - len(state.actions)


def test_two_copies_of_the_state_keep_the_actions_of_both(world, state):
    one = with_action(state, "token", "First", ALICE, world.now)
    other = with_action(state, "backup", "Second", ALICE, world.now + MINUTE)
    assert [action.what for action in with_lost_actions(other, one).actions] == ["First", "Second"]


def test_a_replica_forgets_an_ended_token_an_hour_after_its_expiry_and_the_state_is_in_format_1_again(world, state):
    world.state = join_tokens.withdrawn(state, token(world.now + HOUR), world.now)
    world.wait(2 * HOUR - 2 * MINUTE)
    assert format_of(world.state) == 2
    world.wait(20 * MINUTE)
    assert (world.state.ended_tokens, format_of(world.state)) == ({}, 1)


def test_past_the_limit_no_token_is_spent_and_none_is_forgotten(world, state):
    ended = {token(world.now + HOUR): "0123456789abcdef" for _ in range(join_tokens.MAX_ENDED)}
    full = replace(state, ended_tokens=ended)
    assert join_tokens.spent(full, [join_tokens.Spend(next(iter(ended)), "another")]) is full
    with pytest.raises(CitadelError, match="which is the limit"):
        join_tokens.spent(full, [join_tokens.Spend(token(world.now + HOUR), "another")])
