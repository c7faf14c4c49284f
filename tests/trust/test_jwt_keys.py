import os
import random
from dataclasses import replace

import pytest

from citadel.errors import CitadelError, InvalidRequest, Unavailable
from citadel.pki.keys import describe_key
from citadel.trust.emergency import after_emergency
from citadel.trust.jwt_keys import jwt_terms
from citadel.trust.own_bundle import own_bundle
from citadel.trust.state import JoinKey, JwtPolicy
from tests.trust.world import DAY, HOUR, MINUTE

POLICY = JwtPolicy("https://ca.example", 5 * MINUTE, "P-256", 2 * HOUR)


@pytest.fixture
def world(world):
    world.policy = replace(world.policy, jwt=POLICY, refresh_hint=5 * MINUTE)
    return world


def signer(world):
    return jwt_terms(world.state, world.now)[0]


def test_a_mesh_without_jwts_has_no_key(world):
    world.policy = replace(world.policy, jwt=None)
    world.start()
    assert world.state.federation.jwt_keys == ()
    with pytest.raises(InvalidRequest, match="--jwt-issuer"):
        signer(world)


def test_the_first_key_signs_at_once(world):
    world.start()
    key, issuer, end = jwt_terms(world.state, world.now)
    assert (world.state.federation.jwt_keys, issuer, end) == ((key,), POLICY.issuer, world.now + POLICY.lifetime)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_token_has_a_key_that_was_published_in_time_and_stays_to_its_end(world, seed):
    draw, published, tokens = random.Random(seed), {}, []
    world.start(), world.start()
    first = signer(world).id
    for _ in range(200):
        for link in world.links:
            link.fault = draw.choice([link.fault] * 6 + [None, None, "cut off", "read only", "replies lost"])
        world.wait(draw.choice([1, 2, 4, 9, 200 * (draw.random() < 0.1)]) * MINUTE)
        keys = own_bundle(world.state).jwt_keys
        published = dict.fromkeys(keys, world.now) | published
        for replica in world.replicas:
            try:
                key, _, end = jwt_terms(replica.current(world.now).state, world.now)
            except Unavailable:
                continue
            assert key.id == first or world.now - published[key.id] >= world.policy.partner_wait
            tokens.append((key.id, end))
        assert all(name in keys for name, end in tokens if world.now < end)
        assert len(keys) <= 3
    assert len({name for name, _ in tokens}) >= 5


def test_tokens_go_on_through_rotations_and_after_a_long_stop(world):
    world.start()
    used = set()
    for minutes in [5] * 60 + [3000] + [5] * 10:
        world.wait(minutes * MINUTE)
        used.add(signer(world).id)
    assert len(used) == 4


def test_a_new_algorithm_takes_over_once_verifiers_have_had_its_key(world):
    world.start()
    world.policy = replace(world.policy, jwt=replace(POLICY, key_type="RSA-2048"))
    world.start(at=0)
    assert (describe_key(signer(world).public_key), len(world.state.federation.jwt_keys)) == ("P-256", 2)
    world.wait(world.policy.partner_wait)
    assert describe_key(signer(world).public_key) == "RSA-2048"


@pytest.mark.parametrize("change", [{"key_type": "RSA-2048"}, {"key_lifetime": DAY}, {"lifetime": HOUR}, None])
def test_a_key_that_is_replaced_early_outlasts_a_stale_replicas_tokens_and_then_goes(world, change):
    jwt = replace(POLICY, key_lifetime=30 * DAY)
    world.policy = replace(world.policy, jwt=jwt, margin=MINUTE)
    stale, old = world.start(max_staleness=HOUR), signer(world)
    world.links[0].fault = "cut off"
    world.policy = replace(world.policy, jwt=change and replace(jwt, **change))
    world.start(max_staleness=HOUR)
    world.wait(HOUR)
    key, _, end = jwt_terms(stale.current(world.now).state, world.now)
    world.wait(end - world.now)
    assert key.id == old.id in own_bundle(world.state).jwt_keys
    world.wait(HOUR)
    assert old.id not in own_bundle(world.state).jwt_keys


def test_an_emergency_drops_the_keys_without_waiting_for_an_upstream(world):
    world.add_upstream()
    world.start()
    world.settle()
    stolen, world.corporation.fault = signer(world), CitadelError("it is sealed")
    world.change(lambda state, now: after_emergency(state, None, JoinKey(os.urandom(32)), now))
    world.sync()
    assert list(own_bundle(world.state).jwt_keys) == [signer(world).id] != [stolen.id]


def test_an_emergency_drops_every_key_and_a_new_one_signs_at_once(world):
    world.start()
    stolen = signer(world)
    world.rotate(emergency=True)
    assert stolen.key.splitlines()[1] not in world.document.decode()
    world.sync()
    assert list(own_bundle(world.state).jwt_keys) == [signer(world).id] != [stolen.id]


def test_turning_jwts_off_keeps_the_key_until_its_last_token_ends(world):
    world.start()
    key = signer(world)
    world.policy = replace(world.policy, jwt=None)
    world.start(at=0)
    world.wait(POLICY.lifetime)
    assert key.id in own_bundle(world.state).jwt_keys
    world.wait(POLICY.lifetime + world.policy.reach - world.policy.lifetime)
    assert world.state.federation.jwt_keys == ()


def test_a_clock_that_jumps_ahead_neither_drops_a_key_nor_dates_a_new_one(world):
    world.store_has_clock = False
    world.start()
    before = world.state.federation.jwt_keys
    world.clock_error = 40 * DAY
    world.settle()
    assert world.state.federation.jwt_keys == before
