"""An emergency is final, whatever comes back later and by whichever way."""

import os
from bisect import bisect
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from citadel.auth.certificates import check_client_certificate
from citadel.auth.settings import AuthSettings
from citadel.errors import CitadelError, Unauthenticated
from citadel.pki.bundles import Bundle
from citadel.report.rotation import left_to_the_operator
from citadel.report.status import warnings
from citadel.trust import choosing, join_tokens, partners, targets
from citadel.trust.codec import encode
from citadel.trust.revocation.entries import with_revoked
from citadel.trust.state import JoinKey, JwtPolicy, NewSigner, Partner, RevokedLeaf
from tests.testbed.authorities import make_ca, pem, rsa_key
from tests.testbed.builders import new_target
from tests.trust.revoking import handed_out, revoke, serve_for, verdict
from tests.trust.world import DAY, HOUR, MINUTE, Mount


def settle(world, passes=6):
    for _ in range(passes):
        world.wait(timedelta(seconds=10))


def ask_upstream(world, *, emergency=False, resumes=False):
    key = JoinKey(os.urandom(32)) if emergency else None
    world.change(lambda state, now: choosing.ask_upstream(state, now, emergency_join_key=key, resumes=resumes))


def finish_rotation(world):
    for _ in range(4):
        world.wait(DAY)
    assert len(world.state.rotation.epochs) == 1


@pytest.fixture
def corporate(world):
    world.add_upstream()
    world.start()
    settle(world)
    return world


def test_replicas_stay_away_from_the_upstream_that_an_emergency_left_until_told_otherwise(corporate):
    world, thief = corporate, corporate.issue()
    own = world.rotate(emergency=True)
    asked = len(world.corporation.orders)
    world.start(at=0)
    settle(world)
    assert (len(world.corporation.orders), world.shape()[2]) == (asked, {own})
    assert not world.issue().accepts(thief, world.now)
    assert "--resume-upstream" in " ".join(warnings(world.state, world.now))
    with pytest.raises(CitadelError, match="no replica asks an upstream"):
        ask_upstream(world)

    ask_upstream(world, resumes=True)
    settle(world)
    assert world.state.target.authority.root == world.corporation.issuer.certificate


def test_an_upstream_that_is_named_only_later_is_paused_too(corporate):
    world = corporate
    world.policy = replace(world.policy, upstream="")
    world.start(at=0)
    own = world.rotate(emergency=True)
    world.add_upstream()
    world.start(at=0)
    settle(world)
    assert world.shape()[2] == {own}


def test_an_upstream_cannot_go_back_under_a_root_that_an_emergency_left(world):
    old, new = world.corporation.issuer, world.ca("second root")
    world.add_upstream(roots=world.pin(old, new))
    world.start()
    settle(world)
    world.corporation.issuer = new
    ask_upstream(world, emergency=True)
    settle(world)
    world.corporation.issuer = old
    ask_upstream(world)
    settle(world)
    assert (world.shape()[2], "was left in an emergency" in world.state.renewal.job.problem) == (
        {new.certificate},
        True,
    )


def test_an_emergency_outranks_a_copy_of_a_higher_generation(corporate):
    world = corporate
    world.corporation.fault = CitadelError("away")
    before = world.state
    world.state = replace(before, generation=before.generation + 50)
    world.sync()
    world.state = before
    ask_upstream(world, emergency=True)
    join_key = world.state.access.join_key
    settle(world)
    assert (world.state.access.join_key, world.state.renewal.is_emergency) == (join_key, True)


@pytest.mark.parametrize("by_files", [False, True])
def test_an_emergency_that_another_signer_has_replaced_never_fires_and_its_key_never_returns(corporate, by_files):
    world = corporate
    world.corporation.fault = CitadelError("away")
    ask_upstream(world, emergency=True)
    world.policy = replace(world.policy, upstream="")
    world.start(at=0, cacerts=Mount(world.ca("own").files()) if by_files else None)
    if not by_files:
        new = NewSigner(*new_target(world.state, world.now))
        world.change(lambda state, now: choosing.move_to(state, now, new=new, emergency_join_key=None))
    with pytest.raises(CitadelError, match="given up in an emergency"):
        world.change(targets.abort)
    finish_rotation(world)
    holder, world.corporation.fault = world.issue(), None
    world.add_upstream()
    world.start(at=0)
    settle(world)
    assert (world.issue().gets_on_with(holder, world.now), world.state.rotation.fresh_starts) == (True, 0)


def test_no_certificate_of_the_old_signer_is_believed_while_the_upstream_is_awaited(corporate):
    world, leaf = corporate, corporate.issue().leaf
    assert check_client_certificate(leaf, world.state, AuthSettings(), world.now)
    world.corporation.fault = CitadelError("away")
    ask_upstream(world, emergency=True)
    with pytest.raises(Unauthenticated):
        check_client_certificate(leaf, world.state, AuthSettings(), world.now)
    settle(world)
    assert world.issue().leaf.issuer == leaf.issuer, "the mesh goes on meanwhile"


def test_a_retired_root_does_not_outlast_an_emergency_as_an_extra_root(world, tmp_path):
    (extra := tmp_path / "extra.pem").write_bytes(pem(sibling := world.ca("sibling").certificate))
    world.start(extra_roots=extra)
    retired = world.shape()[0]
    extra.write_bytes(pem(sibling, retired))
    world.rotate()
    finish_rotation(world)
    assert retired in world.shape()[2]
    new = world.rotate(emergency=True)
    world.start(at=0, extra_roots=extra)
    world.settle()
    assert world.shape()[2] == {new, sibling}


def test_a_root_that_was_left_returns_by_no_file_and_a_key_that_a_backup_held_by_no_command(world):
    root = world.ca("corporate root")
    first, second, third = (world.ca(name, root) for name in ("first", "second", "third"))
    world.start(cacerts=(mount := Mount(first.files())))
    world.state = world.state.with_epoch(replace(world.state.newest, held=False))
    world.rotate(second)
    finish_rotation(world)
    own = world.rotate(emergency=True)
    assert [path[0] for path in world.state.rotation.stolen] == [first.certificate, second.certificate]
    mount.files = third.files()
    settle(world)
    assert (world.shape()[2], "was left in an emergency" in world.state.inputs.cacerts.problem) == ({own}, True)
    with pytest.raises(CitadelError, match="dropped in an emergency for good"):
        world.rotate(first)
    assert world.rotate(third) == root.certificate


@pytest.mark.slow
def test_a_revocation_holds_at_whoever_still_trusts_the_root_that_an_emergency_dropped(world):
    world.start()
    stolen, rightful = world.issue(), world.issue()
    revoke(world, stolen)
    world.rotate(emergency=True)
    world.sync()
    later = world.issue()
    pairs = (rightful, stolen), (rightful, rightful), (later, later)
    assert [verdict(handed_out(world), *pair, world.now) for pair in pairs] == ["revoked", "ok", "ok"]
    world.wait(DAY)
    serve_for(world, HOUR)
    assert (handed_out(world).crls, world.state.revocation.own) == ((), None)


@pytest.mark.slow
def test_no_input_uses_up_the_room_for_an_incident(world):
    world.start()
    state, now, expiry = world.state, world.now, int((world.now + DAY).timestamp())
    tokens = [join_tokens.token_id(expiry, os.urandom(6)) for _ in range(join_tokens.MAX_ENDED + 500)]
    spends = [join_tokens.Spend(token, "0" * 16, "0" * 32, now) for token in tokens[: join_tokens.MAX_ENDED]]
    state, root = join_tokens.spent(state, spends), world.ca("web").certificate

    def filled(count):
        return partners.with_partner(state, Partner("a.example", url="https://a/", web_roots=(root,) * count), now)

    def is_refused(count):
        with suppress(CitadelError):
            return not filled(count)
        return True

    state = filled(bisect(range(2000), False, key=is_refused) - 1)
    signer = state.newest.config.authority.key_id
    leaves = [RevokedLeaf(1 << 158 | number, signer, now, now + HOUR) for number in range(1400)]
    state = with_revoked(state, leaves, now, "Revoked")
    for token in tokens[join_tokens.MAX_ENDED :: 100]:
        state = join_tokens.withdrawn(state, token, now)
    world.state = replace(state, generation=state.generation + 1)
    world.sync()
    new = world.rotate(emergency=True)
    world.wait(MINUTE)
    assert (world.shape()[2], len(encode(world.state)) < 768 << 10) == ({new}, True)


def test_a_partner_with_ten_spire_servers_and_rsa_keys_fits(world):
    world.start()
    roots = tuple(make_ca(f"{number:050}", key=rsa_key(), now=world.now).certificate for number in range(50))
    bundle = Bundle(roots, {f"{number:032}": rsa_key().public_key() for number in range(50)})
    state = partners.with_partner(world.state, Partner("spire.example", bundle), world.now)
    assert len(partners.trusted_bundles(state)["spire.example"].roots) == 50


def test_the_operator_is_told_the_step_of_each_outside_party_that_this_mesh_has(make_world):
    def told(**policy):
        world = make_world(**policy)
        world.start()
        if policy:
            world.change(lambda state, now: partners.with_partner(state, Partner("a.example", url="https://a/"), now))
        before = world.state
        world.rotate(emergency=True)
        text = " ".join(left_to_the_operator(before, world.state, world.now))
        return [word in text for word in ("each VM", "Vault", "a.example", "databases")]

    assert told() == [True, False, False, False]
    jwt = JwtPolicy("https://mesh.example", key_type="P-256")
    assert told(jwt=jwt, name_templates=("{account}.{namespace}.mesh",)) == [True] * 4
