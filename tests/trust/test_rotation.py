"""Each way of changing the root, step by step, on a clock that the test moves."""

from dataclasses import replace

import pytest
from cryptography import x509

from citadel.ca.signer import sign_server
from citadel.errors import CannotSign, CitadelError
from citadel.pki.certificates import extension
from citadel.report import status
from citadel.trust import holds, targets
from citadel.trust.crossing import MAX_BRIDGES, serving_chain
from tests.testbed.authorities import YEAR, cross_certificate, openssl_accepts, pem, rsa_key
from tests.trust.world import DAY, HOUR, MINUTE, START, Mount

STEP = DAY + 20 * MINUTE  # a lifetime, the slack and the margin


def generated(world):
    world.start()
    return world.state.target.authority.root


def adopt(world, ca, *, released=True):
    world.start(cacerts=Mount(ca.files()))
    if released:
        world.change(holds.release)
    return ca.path[-1]


def obstacles(world):
    return [blocker.obstacle for blocker in status.blockers(world.state, world.now)]


@pytest.mark.slow
def test_with_the_old_key_the_new_root_signs_at_once_and_the_old_leaves_after_one_lifetime(world):
    old, before = generated(world), world.issue()
    new = world.rotate()
    world.sync()
    assert world.shape() == (new, True, {old, new})
    during = world.issue()
    assert during.gets_on_with(before, world.now)
    for roots in ([old], [old, new], [new]):
        assert openssl_accepts(pem(during.leaf, *during.chain), pem(*roots), world.now)

    world.wait(STEP - MINUTE)
    assert world.shape() == (new, True, {old, new})
    world.wait(MINUTE)
    assert world.shape() == (new, False, {new})
    assert list(world.state.rotation.keys) == [world.state.target.authority.key_id]


@pytest.mark.slow
def test_the_cross_certificate_copies_the_new_root_and_is_short(world):
    old = generated(world)
    new = world.rotate()
    world.sync()
    cross = world.state.newest.config.cross
    assert cross.subject.public_bytes() == new.subject.public_bytes() != old.subject.public_bytes()
    assert extension(cross, x509.SubjectKeyIdentifier) == extension(new, x509.SubjectKeyIdentifier)
    old_identifier = extension(old, x509.SubjectKeyIdentifier).key_identifier
    assert extension(cross, x509.AuthorityKeyIdentifier).key_identifier == old_identifier
    assert (cross.not_valid_before_utc, cross.not_valid_after_utc) == (START - HOUR, START + 3 * DAY)
    assert openssl_accepts(pem(*[world.issue().leaf, cross]), pem(old), world.now)


@pytest.mark.slow
def test_between_offline_roots_each_step_waits_for_the_slowest_client(world):
    first, second = world.intermediate("A"), world.intermediate("B")
    old, new = adopt(world, first), second.path[-1]
    holders = [world.issue()]
    world.rotate(second)
    world.start(at=0)  # A restart in between changes nothing
    assert world.shape() == (first.certificate, False, {old, new})
    assert "slow path: Citadel does not have the key" in world.state.journal.timeline[-1].text
    (blocker,) = status.blockers(world.state, world.now)
    assert (blocker.obstacle, blocker.until) == ("leaves", START + STEP)

    shapes = {}
    while world.state.rotating:
        world.wait(20 * MINUTE)
        shapes.setdefault((world.shape()[0], len(world.shape()[2])), world.now)
        if world.now.minute == 0 and world.now.hour % 12 == 0:
            holders.append(world.issue())
            assert all(holders[-1].gets_on_with(other, world.now) for other in holders if other.end > world.now)
    assert shapes[second.certificate, 2] == START + STEP
    assert START + 2 * DAY < shapes[second.certificate, 1] <= START + 2 * STEP


@pytest.mark.parametrize("slow", [False, True])
def test_the_forecast_gives_the_dates_that_then_come_true(world, slow):
    adopt(world, world.intermediate("A")) if slow else generated(world)
    world.rotate(world.intermediate("B") if slow else None)
    steps = status.forecast(world.state, world.now)
    assert [step.at - START for step in steps] == [0 * STEP, STEP, 2 * STEP][: 3 if slow else 2]
    for step in steps:
        world.wait(step.at - world.now)
        assert step.text in [event.text for event in world.state.journal.timeline if event.at == step.at]
    assert not world.state.rotating


@pytest.mark.slow
def test_the_forecast_of_a_rotation_within_a_rotation_comes_true_too(world):
    generated(world)
    for span in (6 * HOUR, 0 * HOUR):
        world.rotate()
        world.sync()
        world.wait(span)
    steps, known = status.forecast(world.state, world.now), world.state.journal.timeline
    while world.state.rotating:
        world.wait(20 * MINUTE)
    taken = [
        event.text for event in world.state.journal.timeline if event not in known and event.text.startswith("Epoch")
    ]
    assert [step.text for step in steps] == taken


@pytest.mark.slow
def test_one_long_leaf_holds_the_rotation_and_the_cross_certificate_is_renewed_meanwhile(world):
    old = generated(world)
    long_lived = world.issue(ttl=90 * DAY)
    assert long_lived.end == START + 90 * DAY
    new = world.rotate()
    for _ in range(90):
        world.sync()
        holder = world.issue(ttl=90 * DAY)
        assert holder.end == world.now + DAY
        assert holder.gets_on_with(long_lived, world.now)
        assert len(world.state.rotation.epochs) == 2
        world.now += DAY
    assert world.shape() == (new, True, {old, new})
    world.wait(20 * MINUTE)
    assert world.shape() == (new, False, {new})


def test_a_new_intermediate_under_the_same_root_takes_one_step(world):
    root = world.ca("root")
    adopt(world, world.ca("first", root), released=False)
    second = world.ca("second", root)
    world.rotate(second)
    world.sync()
    assert world.shape() == (second.certificate, False, {root.certificate})
    assert world.issue().leaf.issuer == second.certificate.subject


def test_a_supplied_cross_certificate_gives_the_fast_path(world):
    first, second = world.intermediate("A"), world.intermediate("B")
    adopt(world, first)
    before = world.issue()
    world.rotate(second, cross=cross_certificate(second.parent, first.parent, now=START))
    world.sync()
    assert world.shape()[:2] == (second.certificate, True)
    assert world.issue().gets_on_with(before, world.now)


def test_a_cross_certificate_that_expires_early_means_the_slow_path_and_says_so(world):
    first, second = world.intermediate("A"), world.intermediate("B")
    adopt(world, first)
    world.rotate(second, cross=cross_certificate(second.parent, first.parent, now=START, life=12 * HOUR))
    world.sync()
    assert world.shape()[:2] == (first.certificate, False)
    assert "expires too early" in world.state.journal.timeline[-1].text


def test_a_cross_certificate_for_something_else_is_refused(world):
    first = world.intermediate("A")
    adopt(world, first)
    with pytest.raises(CitadelError, match="not for the name and key of"):
        world.rotate(world.intermediate("B"), cross=first.certificate)
    second = world.intermediate("B")
    for signer, cause in (
        (world.ca("A root"), "authority key identifier"),
        (world.ca("C"), "root that is trusted now"),
    ):
        with pytest.raises(CitadelError, match=cause):
            world.rotate(second, cross=cross_certificate(second.parent, signer, now=START))


def test_a_supplied_cross_certificate_that_is_too_short_gives_way_to_citadels_own(world):
    old, second = world.ca("old"), world.intermediate("B")
    adopt(world, old)
    world.rotate(second, cross=cross_certificate(second.parent, old, now=START, life=HOUR))
    world.sync()
    assert world.state.newest.config.cross.not_valid_after_utc == START + 3 * DAY


def test_the_old_key_is_dropped_without_a_bridge_if_the_new_root_has_expired_meanwhile(world):
    generated(world)
    world.rotate(world.ca("signer", world.ca("brief", life=5 * DAY)))
    world.sync()
    world.wait(6 * DAY)
    assert (world.state.rotation.bridges, len(world.state.rotation.keys)) == ((), 1)


def test_an_automatic_rotation_cannot_be_aborted_into_another(world):
    generated(world)
    world.wait(8 * YEAR)
    with pytest.raises(CitadelError, match="would be replaced again at once"):
        world.change(targets.abort)


def test_a_path_length_on_the_old_root_means_the_slow_path_and_says_so(world):
    old = adopt(world, world.ca("old", path_length=0))
    new = world.rotate()
    world.sync()
    assert world.shape() == (old, False, {old, new})
    assert "path length 0" in world.state.journal.timeline[-1].text


def test_abort_goes_back_at_once_and_a_second_abort_does_not_start_again(world):
    old = generated(world)
    world.rotate()
    world.sync()
    during = world.issue()
    world.change(targets.abort)
    world.sync()
    assert world.shape() == (old, False, {old})
    assert world.issue().gets_on_with(during, world.now)
    with pytest.raises(CitadelError, match="nothing to go back to"):
        world.change(targets.abort)


@pytest.mark.slow
def test_an_aborted_root_is_not_trusted_again_by_the_next_rotation(world):
    generated(world)
    aborted = world.rotate()
    world.wait(HOUR)
    world.change(targets.abort)
    world.wait(HOUR)
    world.rotate()
    for _ in range(160):
        world.wait(10 * MINUTE)
        assert aborted not in world.shape()[2]


def test_abort_skips_a_target_that_never_signed_and_ends_when_the_old_key_is_gone(world):
    first = world.intermediate("A")
    adopt(world, first)
    for name in "BC":
        world.rotate(world.intermediate(name))
        world.sync()
    assert world.state.rotation.previous.authority.signer == first.certificate
    for _ in range(3):
        world.wait(STEP)
    with pytest.raises(CitadelError, match="old key is already dropped"):
        world.change(targets.abort)


def test_an_adopted_epoch_is_held_until_released_and_then_lives_one_more_lifetime(world):
    old = adopt(world, world.ca("istiod", key=rsa_key()), released=False)
    new = world.rotate()
    for _ in range(10):
        world.wait(DAY)
    assert (world.shape(), obstacles(world)) == ((new, True, {old, new}), ["hold"])
    assert [step.conditional for step in status.forecast(world.state, world.now)] == [True]
    world.change(holds.release)
    world.wait(DAY + 9 * MINUTE)
    assert obstacles(world) == ["leaves"]
    world.wait(MINUTE)
    assert world.shape() == (new, False, {new})
    with pytest.raises(CitadelError, match="nothing is on hold"):
        world.change(holds.release)


def test_under_hold_rotations_every_step_of_the_slow_path_needs_a_release(make_world):
    world = make_world(hold=True)
    adopt(world, world.intermediate("A"), released=False)
    world.rotate(world.intermediate("B"))
    for expected in ("announcing", "overlapping"):
        world.sync()
        world.wait(5 * DAY)
        assert (status.phase(world.state, world.now), obstacles(world)) == (expected, ["hold"])
        world.change(holds.release)
        world.wait(STEP)
    assert not world.state.rotating


def test_a_root_stays_until_everything_published_has_been_current_for_the_margin(make_world):
    world = make_world(publishing=True)
    old = generated(world)
    new = world.rotate()
    world.sync()
    world.wait(2 * DAY)
    assert obstacles(world) == ["publication"]
    world.change(lambda state, now: holds.mark_published(state, state.newest.number, now))
    world.wait(9 * MINUTE)
    assert world.shape()[2] == {old, new}
    world.wait(MINUTE)
    assert world.shape()[2] == {new}


@pytest.mark.slow
def test_the_cas_own_chain_verifies_under_each_of_the_last_four_roots(world):
    roots = [generated(world)]
    for _ in range(MAX_BRIDGES + 1):
        roots.append(world.rotate())
        world.sync()
        own = sign_server(world.state, "ca-tls", ["localhost"], DAY, world.now)
        assert all(openssl_accepts(own.chain_pem, pem(root), world.now) for root in roots[-2:])
        world.wait(STEP)
    world.wait(YEAR)
    own = sign_server(world.state, "ca-tls", ["localhost"], DAY, world.now)
    assert [openssl_accepts(own.chain_pem, pem(root), world.now) for root in roots] == [False] + [True] * 5
    assert world.issue().chain == ()


def test_an_aborted_root_gets_no_long_lived_cross_certificate(world):
    generated(world)
    world.rotate()
    world.sync()
    world.change(targets.abort)
    world.sync()
    world.wait(2 * STEP)
    assert (world.state.rotation.bridges, serving_chain(world.state, world.now)) == ((), ())


def test_a_generated_root_rotates_by_itself_with_a_fifth_of_its_life_left(world):
    old = generated(world)
    world.wait(8 * YEAR - MINUTE)
    assert world.shape() == (old, False, {old})
    world.wait(MINUTE)
    signer, crossed, _ = world.shape()
    assert crossed
    assert signer.public_key() != old.public_key()


@pytest.mark.slow
def test_an_adopted_root_is_renewed_with_its_own_key_subject_and_identifier(world):
    subject = x509.Name(
        [x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "old", x509.name._ASN1Type.PrintableString)]
    )
    old = adopt(world, world.ca(subject), released=False)
    world.wait(8 * YEAR - HOUR)
    before = world.issue()
    world.wait(2 * HOUR)
    new, crossed, bundle = world.shape()
    assert (crossed, bundle) == (False, {new})
    assert new.not_valid_after_utc == world.now + 10 * YEAR
    assert (new.subject.public_bytes(), new.public_key()) == (old.subject.public_bytes(), old.public_key())
    assert extension(new, x509.SubjectKeyIdentifier) == extension(old, x509.SubjectKeyIdentifier)
    for leaf in (before.leaf, world.issue().leaf):
        assert all(openssl_accepts(pem(leaf), pem(root), world.now) for root in (old, new))


def test_an_intermediate_is_never_renewed_by_citadel(world):
    adopt(world, world.intermediate("A"))
    with pytest.raises(CitadelError, match="only its issuer can renew"):
        targets.renewal(world.state, world.now)


@pytest.mark.parametrize("origin", ["generated", "adopted", "expired before adoption"])
def test_a_root_that_expired_while_the_ca_was_off_is_renewed_with_its_key(world, origin):
    outside = world.ca("istiod")
    old = {"generated": generated, "adopted": lambda world: adopt(world, outside, released=False)}.get(
        origin, lambda _: outside.certificate
    )(world)
    world.now += 11 * YEAR
    replica = world.start(at=0, cacerts=None if origin == "generated" else Mount(outside.files()))
    new, _, bundle = world.shape()
    assert (new.public_key(), bundle, replica.unready()) == (old.public_key(), {new}, None)
    assert world.issue().end == world.now + DAY


@pytest.mark.parametrize("first_to_expire", ["signer", "root"])
def test_leaves_end_with_the_path_and_then_the_ca_refuses_naming_the_date(world, first_to_expire):
    short = {first_to_expire: 2 * HOUR}
    root = world.ca("root", life=short.get("root", YEAR))
    adopt(world, world.ca("signer", root, life=short.get("signer", YEAR)))
    assert world.issue().end == START + 2 * HOUR
    assert any("expires at 2030-01-01T02:00:00Z" in text for text in status.warnings(world.state, world.now))
    world.wait(2 * HOUR)
    message = f"'CN={first_to_expire},O=Example' expired at 2030-01-01T02:00:00Z"
    with pytest.raises(CannotSign, match=message):
        world.issue()
    assert message in world.replicas[0].unready()


def test_an_expired_ca_is_replaced_at_once(world):
    adopt(world, world.intermediate("A", life=DAY), released=False)
    world.wait(2 * DAY)
    second = world.intermediate("B")
    world.rotate(second)
    world.sync()
    assert world.shape() == (second.certificate, False, {second.path[-1]})
    assert world.issue().end == world.now + DAY


def test_a_signer_that_is_nearly_expired_when_its_turn_comes_is_refused(world):
    first = world.intermediate("A")
    adopt(world, first)
    world.rotate(world.intermediate("B", life=30 * HOUR))
    world.sync()
    world.wait(STEP)
    assert world.shape()[0] == first.certificate
    (blocker,) = status.blockers(world.state, world.now)
    assert "within one leaf lifetime" in blocker.text
    assert world.issue().end == world.now + DAY


def test_a_signer_from_the_future_is_refused_with_both_times(world):
    generated(world)
    with pytest.raises(CitadelError, match="until 2030-01-01T05:00:00Z, and it is now 2030-01-01T00:00:00Z"):
        world.rotate(world.intermediate("B", start=START + 5 * HOUR))


def test_an_emergency_drops_everything_and_bars_the_old_keys(world):
    first = world.ca("first")
    adopt(world, first, released=False)
    world.rotate()
    world.sync()
    join_key = world.state.access.join_key
    new = world.rotate(emergency=True)
    world.sync()
    state = world.state
    assert world.shape() == (new, False, {new})
    assert (
        len(state.rotation.epochs),
        len(state.rotation.keys),
        len(state.rotation.barred),
        state.rotation.previous,
    ) == (1, 1, 2, None)
    assert state.access.join_key != join_key
    assert "until 2030-01-02T00:10:00Z at the latest" in status.warnings(state, world.now)[0]
    assert serving_chain(state, world.now) == ()
    for comeback in (first, world.ca("below", first)):
        with pytest.raises(CitadelError, match="dropped in an emergency"):
            world.rotate(comeback)


def test_an_emergency_refuses_files_that_hold_a_key_it_drops(world):
    first = world.ca("first")
    adopt(world, first)
    with pytest.raises(CitadelError, match="use a new key"):
        world.rotate(first, emergency=True)


@pytest.mark.slow
def test_the_number_of_live_epochs_is_limited(world):
    generated(world)
    for _ in range(targets.MAX_EPOCHS - 1):
        world.rotate()
        world.sync()
    with pytest.raises(CitadelError, match="which is the limit"):
        world.rotate()
    world.change(targets.abort)


def test_export_is_refused_during_a_rotation_and_holds_the_epoch_otherwise(world):
    generated(world)
    assert holds.hold_for_export(world.state, world.now).newest == replace(world.state.newest, held=True)
    world.rotate()
    with pytest.raises(CitadelError, match="rotation is under way"):
        holds.hold_for_export(world.state, world.now)


def test_one_release_of_all_ends_the_holds_that_earlier_rotations_left(make_world):
    world = make_world(hold=True)
    world.start()
    for _ in range(2):
        world.rotate()
        world.settle()
    assert sum(epoch.held for epoch in world.state.rotation.epochs) == 2
    world.change(holds.release_all)
    assert not any(epoch.held for epoch in world.state.rotation.epochs)
