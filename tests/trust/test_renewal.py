"""Replicas under an upstream: when they ask, who asks, and what a bad answer changes."""

import asyncio
import os
from dataclasses import replace
from datetime import timedelta

import pytest
from cryptography import x509

from citadel.errors import CitadelError, Unavailable
from citadel.report import status
from citadel.trust import holds, renewal, targets
from citadel.trust.emergency import after_emergency
from citadel.trust.state import JoinKey, Unstarted
from citadel.upstream.base import Rejected, Undecided
from tests.testbed.authorities import pem, sign_request
from tests.testbed.builders import with_fields
from tests.trust.world import DAY, HOUR, MINUTE, Mount

SECOND = timedelta(seconds=1)


@pytest.fixture
def corporation(world):
    """Two replicas that started under the upstream."""
    world.add_upstream()
    world.start(), world.start()
    world.settle()
    return world.corporation


def signer(world):
    return world.state.newest.config.authority.signer


def live_through(world, span):
    for _ in range(span // (12 * HOUR)):
        world.wait(12 * HOUR)
    world.settle()


def warnings(world):
    return "\n".join(status.warnings(world.state, world.now))


def ask_now(world):
    world.change(renewal.ask)
    world.settle()


def test_the_first_signer_comes_from_the_upstream_and_no_root_is_generated(world, corporation):
    assert corporation.signed == [signer(world)]
    assert world.issue().bundle == (corporation.issuer.certificate,)
    assert (world.state.newest.held, world.state.renewal.request, world.state.renewal.job) == (False, None, None)
    assert warnings(world) == ""


def test_replicas_wait_without_a_root_while_the_upstream_is_away(world):
    world.add_upstream()
    world.corporation.fault = CitadelError("it is sealed")
    replica = world.start()
    world.wait(HOUR)
    assert isinstance(world.state, Unstarted)
    assert "asking exec:corporation failed: it is sealed" in replica.unready()
    world.corporation.fault = None
    world.wait(5 * MINUTE), world.settle()
    assert replica.unready() is None
    assert len({order.csr for order in world.corporation.orders}) == 1


def test_the_replica_that_started_last_mends_a_mistyped_upstream(world):
    world.add_upstream(name="exec:typo")
    world.corporation.fault = CitadelError("no such program")
    world.start()
    world.corporation.fault = None
    world.add_upstream(name="exec:right")
    world.start()
    world.settle()
    assert world.state.target.upstream == "exec:right"


def test_a_first_signer_that_the_mesh_does_not_trust_is_refused(world):
    world.add_upstream()
    world.published = {"the ConfigMap": pem(world.ca("the mesh's root").certificate)}
    replica = world.start()
    world.settle()
    assert "the ConfigMap does not hold" in replica.unready()
    assert len(world.corporation.signed) == 1


def test_a_first_signer_in_a_running_mesh_is_held_as_ca_files_are(world):
    world.add_upstream()
    world.published = {"the ConfigMap": pem(world.corporation.issuer.certificate)}
    world.start()
    world.settle()
    assert world.state.newest.held


def test_what_istiod_left_is_adopted_first_and_then_rotated_away_from(world):
    istiod = world.ca("istiod")
    world.add_upstream()
    world.start(left_by_istiod=[Mount(istiod.files())])
    before = world.issue()
    world.settle()
    assert before.leaf.issuer == istiod.certificate.subject
    assert world.corporation.signed == [signer(world)]
    assert before.gets_on_with(world.issue(), world.now)


def test_a_mesh_on_a_generated_root_moves_by_adding_the_flag(world):
    world.start()
    before = world.issue()
    world.add_upstream()
    world.start(at=0)
    world.settle()
    assert world.issue().gets_on_with(before, world.now)
    live_through(world, 3 * DAY)
    assert world.issue().bundle == (world.corporation.issuer.certificate,)
    assert len(world.corporation.signed) == len(world.state.rotation.keys) == 1


@pytest.mark.slow
def test_a_generated_root_near_its_end_gets_no_successor_while_the_upstream_is_away(world):
    world.policy = replace(world.policy, root_lifetime=10 * DAY)
    world.start()
    first = signer(world)
    world.add_upstream()
    world.corporation.fault = CitadelError("away")
    world.start(at=0)
    live_through(world, 12 * DAY)
    assert world.issue().leaf.issuer == first.subject


@pytest.mark.slow
def test_each_renewal_costs_one_signature_and_has_its_own_key_and_subject(world, corporation):
    live_through(world, 80 * DAY)
    assert len(corporation.orders) == 6
    assert len({each.subject for each in corporation.signed}) == 6
    assert len({each.public_key().public_numbers().x for each in corporation.signed}) == 6
    assert (signer(world), len(world.state.rotation.keys), warnings(world)) == (corporation.signed[-1], 1, "")


@pytest.mark.parametrize("cut_by", ["its limit", "its own end"])
def test_renewal_is_due_at_half_of_the_life_that_was_really_given(world, corporation, cut_by):
    if cut_by == "its limit":
        corporation.fault = lambda order: corporation.answer(order, life=10 * DAY, start=world.now - 365 * DAY)
    else:
        corporation.issuer = world.ca("issuing CA", corporation.issuer, life=10 * DAY)
    ask_now(world)
    assert renewal.next_renewal(world.state) == world.now + 5 * DAY


@pytest.fixture
def second_root(world, corporation):
    """The upstream moves to another root, and the replicas are given that."""
    corporation.issuer = world.ca("second root")
    world.add_upstream(roots=world.pin(corporation.issuer))
    world.start(at=0), world.start(at=1)


def test_a_new_root_upstream_is_a_safe_rotation(world, corporation, second_root):
    ask_now(world)
    assert status.phase(world.state, world.now) == "announcing"
    last = world.issue()
    for _ in range(8):
        world.wait(12 * HOUR)
        last, before = world.issue(), last
        assert last.gets_on_with(before, world.now)
    assert last.bundle == (corporation.issuer.certificate,)


def forbidding_the_mesh():
    return x509.NameConstraints([x509.UniformResourceIdentifier("other.example")], None)


BAD_ANSWERS = {
    "within one leaf lifetime": lambda corp, order: corp.answer(order, life=23 * HOUR),
    "other.example": lambda corp, order: corp.answer(order, more=[forbidding_the_mesh()]),
    "may not sign other certificates": lambda corp, order: corp.answer(order, ca=False),
    "holds no certificate for the pending key": lambda corp, order: corp.world.ca("other", corp.issuer).path,
    "check both clocks": lambda corp, order: corp.answer(order, start=corp.world.now + HOUR),
    "which is not among the roots": lambda corp, order: sign_request(
        order.csr, corp.world.ca("other"), now=corp.world.now
    )[:1],
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", BAD_ANSWERS)
def test_a_bad_answer_is_named_and_the_present_signer_goes_on(world, corporation, cause):
    before = world.state
    corporation.fault = lambda order: BAD_ANSWERS[cause](corporation, order)
    ask_now(world)
    assert cause in warnings(world)
    assert "the signer has 720h left" in warnings(world)
    assert (world.state.target, world.state.rotation.keys) == (before.target, before.rotation.keys)
    assert world.issue().leaf.issuer == signer(world).subject
    corporation.fault = None
    ask_now(world)
    assert (signer(world), warnings(world)) == (corporation.signed[-1], "")
    assert corporation.orders[-1].name != corporation.orders[-2].name


def test_a_first_answer_with_no_root_asks_for_one(world):
    world.corporation.fault = lambda order: world.corporation.answer(order)[:1]
    world.add_upstream()
    world.start()
    assert "has no root: supply that with --upstream-roots" in world.state.renewal.job.problem


def test_pinned_roots_supply_a_missing_root_and_refuse_any_other(world, tmp_path):
    corporation, pins = world.corporation, tmp_path / "roots.pem"
    pins.write_bytes(pem(world.ca("spare").certificate, corporation.issuer.certificate))
    corporation.fault = lambda order: corporation.answer(order)[:1]
    world.add_upstream(roots=pins)
    world.start()
    world.settle()
    assert world.issue().bundle == (corporation.issuer.certificate,)
    corporation.fault, corporation.issuer = None, world.ca("impostor")
    ask_now(world)
    assert "--upstream-roots" in warnings(world)
    assert not world.state.rotating
    pins.unlink()
    ask_now(world)
    assert (str(pins) in warnings(world), len(corporation.orders)) == (True, 2)


@pytest.mark.slow
def test_failures_back_off_and_keep_one_key(world, corporation):
    corporation.fault = CitadelError("it is sealed")
    ask_now(world)
    for _ in range(120):
        world.wait(10 * SECOND)
    attempts = corporation.orders[1:]
    assert 8 <= len(attempts) <= 13
    assert len(set(attempts)) == 1
    assert world.state.renewal.job.failures == len(attempts)


def test_a_restart_or_a_command_does_not_wait_out_the_pause(world, corporation):
    corporation.fault = CitadelError("it is sealed")
    ask_now(world)
    world.wait(SECOND)
    world.start(at=0)
    ask_now(world)
    assert world.state.renewal.job.failures == 3


@pytest.mark.slow
def test_a_wait_for_approval_is_no_failure_and_a_rejection_needs_a_new_order(world, corporation):
    corporation.fault = Undecided("it awaits approval")
    ask_now(world)
    live_through(world, 3 * DAY)
    assert (world.state.renewal.job.undecided, warnings(world)) == ("it awaits approval", "")
    corporation.fault = Rejected("denied")
    world.wait(MINUTE)
    assert len({order.name for order in corporation.orders[1:]}) == 1
    world.wait(MINUTE)
    assert len({order.name for order in corporation.orders[1:]}) == 2


def test_a_hang_ends_at_the_deadline(world, corporation):
    corporation.sign = lambda order: asyncio.Event().wait()
    world.add_upstream(timeout=SECOND / 2)
    world.start(at=0)
    ask_now(world)
    assert "raise --upstream-timeout" in warnings(world)


def test_the_text_of_an_unexpected_error_is_not_stored(world, corporation):
    corporation.fault = KeyError("hvs.secret")
    ask_now(world)
    assert "unexpected KeyError" in warnings(world)
    assert b"hvs.secret" not in world.document


def test_the_key_is_stored_before_anyone_is_asked_and_another_replica_carries_on(world, corporation):
    def dies(order):
        assert world.state.renewal.request.csr == order.csr
        world.links[0].fault = "cut off"
        return corporation.answer(order)

    corporation.fault = dies
    ask_now(world)
    corporation.fault = None
    world.wait(30 * SECOND)
    assert len(corporation.orders) == 2
    world.wait(30 * SECOND), world.settle()
    assert corporation.orders[1] == corporation.orders[2]
    assert signer(world) == corporation.signed[2]


def test_replicas_that_race_ask_once(world, corporation):
    world.change(renewal.ask)

    async def race():
        await asyncio.gather(*(replica.sync() for replica in world.replicas))
        await asyncio.gather(*(renewer.look() for renewer in world.renewers.values()))

    world.run(race())
    world.settle()
    assert len(corporation.orders) == 2


@pytest.mark.parametrize(("ahead", "times"), [(365 * DAY, ["claimed_until"]), (2 * DAY, ["failed_at"])])
def test_a_pause_that_was_stored_under_a_wrong_clock_holds_nothing_up(world, corporation, ahead, times):
    corporation.fault = CitadelError("away")
    ask_now(world)
    later = dict.fromkeys(["retry_at", *times], world.now + ahead)
    world.change(lambda state, _: with_fields(state, job=replace(state.renewal.job, **later)))
    corporation.fault = None
    world.settle()
    assert world.state.renewal.job is None


@pytest.mark.slow
def test_a_scheduled_intermediate_that_is_not_backdated_waits_for_slow_clocks(world, corporation):
    corporation.fault = lambda order: corporation.answer(order, start=world.now)
    live_through(world, 15 * DAY)
    assert [signer(world), world.state.renewal.request.signed.signer] == corporation.signed
    world.wait(2 * MINUTE)
    assert signer(world) == corporation.signed[1]


@pytest.mark.slow
def test_an_outage_that_outlasts_the_signer_ends_by_itself(world, corporation):
    corporation.fault = CitadelError("away")
    live_through(world, 31 * DAY)
    assert "the signer has expired" in warnings(world)
    corporation.fault = None
    world.wait(5 * MINUTE), world.settle()
    assert world.issue().leaf.issuer == corporation.signed[-1].subject


@pytest.mark.slow
def test_an_abort_is_not_undone_at_once(world, corporation, second_root):
    first = signer(world)
    live_through(world, 15 * DAY)
    world.change(targets.abort)
    live_through(world, 7 * DAY)
    assert (world.state.target.authority.signer, len(corporation.orders)) == (first, 2)


def test_a_move_to_the_upstream_cannot_be_aborted_while_replicas_have_the_flag(world):
    world.start()
    world.add_upstream()
    world.start(at=0)
    world.settle()
    with pytest.raises(CitadelError, match="first take --upstream off"):
        world.change(targets.abort)
    world.policy = replace(world.policy, upstream="")
    world.start(at=0)
    assert "nothing renews the intermediate" in warnings(world)
    world.change(targets.abort)
    assert world.state.target.generated


def emergency(world):
    world.change(lambda state, now: after_emergency(state, None, JoinKey(os.urandom(32)), now))


@pytest.mark.slow
def test_an_emergency_drops_a_pending_key_too_and_warns_until_the_stolen_signer_is_revoked(world, corporation):
    corporation.fault = Undecided("approval")
    ask_now(world)
    before, stolen, leaf = world.state, signer(world), world.issue()
    emergency(world)
    world.settle()
    assert world.state.access.join_key != before.access.join_key
    assert "the stolen signer signs until it answers" in warnings(world)
    corporation.fault = None
    world.wait(MINUTE), world.settle()
    assert set(world.state.rotation.barred) == {*before.rotation.keys, before.renewal.request.key_id}
    assert not world.state.rotation.keys.keys() & set(world.state.rotation.barred)
    assert world.issue().gets_on_with(leaf, world.now)
    serial = f"{stolen.serial_number:040x}".lstrip("0")
    assert serial in warnings(world).replace(":", "")
    listed = with_fields(world.state, supplied=(x509.load_pem_x509_crl(corporation.issuer.crl(stolen, now=world.now)),))
    assert not any("stolen" in warning for warning in status.warnings(listed, world.now))
    live_through(world, 30 * DAY)
    assert (world.state.rotation.stolen, warnings(world)) == ((), "")


def test_a_stolen_intermediate_is_remembered_when_replicas_move_back_under_its_root(world, corporation):
    stolen, corporation.fault = signer(world), CitadelError("it is sealed")
    world.rotate(emergency=True)
    world.settle()
    assert "stolen intermediate" not in warnings(world)
    assert "trust the old root and refuse the rest" in warnings(world)
    corporation.fault = None
    world.change(lambda state, now: renewal.ask(state, now, resumes=True))
    world.wait(MINUTE), world.settle()
    assert signer(world) == corporation.signed[1]
    assert f"{stolen.serial_number:x}" in warnings(world).replace(":", "")
    assert "citadel revoke --resume" in warnings(world)


def test_an_answer_for_a_key_from_before_the_emergency_is_not_used(world, corporation):
    def emergency_meanwhile(order):
        corporation.fault = None
        emergency(world)
        return sign_request(order.csr, corporation.issuer, now=world.now, life=order.lifetime)

    corporation.fault = emergency_meanwhile
    ask_now(world)
    world.settle()
    assert signer(world) == corporation.signed[2]


def test_a_held_epoch_does_not_stop_renewals_under_one_root(world, corporation):
    world.change(holds.hold_for_export)
    live_through(world, 20 * DAY)
    assert signer(world) == corporation.signed[1]


def test_a_replica_without_the_flag_generates_no_root_where_a_first_signer_is_awaited(world):
    world.add_upstream()
    world.corporation.fault = CitadelError("away")
    world.start()
    world.policy = replace(world.policy, upstream="")
    with pytest.raises(Unavailable, match="no signer yet"):
        world.start(new_root=True).current(world.now)
