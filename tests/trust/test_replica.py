"""One replica's duties: the horizon, staleness, first starts, and a state that is lost or damaged."""

import asyncio
from dataclasses import replace

import pytest

from citadel.errors import CitadelError, Unavailable
from citadel.report.status import warnings
from citadel.server.tls import OwnCertificate
from citadel.store.base import Conflict
from citadel.trust.holds import with_policy
from citadel.trust.recovery import restored_state
from citadel.trust.state import Restore
from tests.testbed.authorities import pem
from tests.trust.world import DAY, HOUR, MINUTE, START, Mount


def refusal(world, **request):
    with pytest.raises(Unavailable) as caught:
        world.issue(**request)
    return caught.value.reason


def test_an_idle_replica_keeps_the_horizon_a_lifetime_ahead_with_few_writes(world):
    world.start()
    before = world.version
    for _ in range(60):
        world.wait(MINUTE)
        assert world.now + DAY < world.state.newest.horizon <= world.now + DAY + 10 * MINUTE
    assert world.version - before <= 12


def test_the_horizon_is_stored_before_a_long_leaf_is_issued(world):
    world.start()
    assert world.issue(ttl=30 * DAY).end == START + 30 * DAY
    assert world.state.newest.horizon == START + 30 * DAY + 10 * MINUTE


def test_a_replica_that_cannot_write_shortens_leaves_and_then_refuses(world):
    replica = world.start()
    horizon, world.links[0].fault = world.state.newest.horizon, "read only"
    assert world.issue(ttl=30 * DAY).end == horizon
    world.wait(horizon - world.now - 5 * MINUTE)
    assert world.issue().end == horizon
    world.wait(MINUTE)
    assert refusal(world) == "horizon_reached"
    assert "horizon" in replica.unready()
    assert world.issue(ttl=4 * MINUTE).end == horizon
    world.links[0].fault = None
    world.sync()
    assert world.issue().end == world.now + DAY


def test_a_replica_signs_nothing_once_its_last_read_is_too_old(world):
    replica = world.start()
    world.links[0].fault = "cut off"
    world.wait(10 * MINUTE)
    assert world.issue().end == world.now + DAY
    world.wait(MINUTE)
    assert refusal(world) == "state_stale"
    assert "11m ago: cut off" in replica.unready()


@pytest.mark.parametrize("skew", [6 * MINUTE, -6 * MINUTE])
def test_a_replica_whose_clock_is_wrong_neither_plans_nor_signs(world, skew):
    world.start()
    world.rotate()
    version, world.links[0].skew = world.version, skew
    world.sync()
    assert (world.version, refusal(world)) == (version, "clock_skew")
    world.links[0].skew = 5 * MINUTE
    world.sync()
    assert world.issue().chain


async def test_the_tls_certificate_renews_without_the_store_and_readiness_shows_its_expiry(world):
    await asyncio.to_thread(world.start)
    own, state = OwnCertificate(["ca.example"]), world.state
    await own.refresh(state, START)
    first = own.current
    await own.refresh(state, START + 11 * HOUR)
    assert own.current is first
    assert own.unready(START + DAY) == "the CA's TLS certificate expired at 2030-01-02T00:00:00Z"
    await own.refresh(state, START + 12 * HOUR)
    assert own.current.leaf.not_valid_after_utc == START + 36 * HOUR
    assert own.unready(START + DAY) is None


def test_a_published_root_with_no_material_stops_a_new_root(world):
    world.published = {"ConfigMap a/b": pem(world.ca("mesh").certificate)}
    replica = world.start()
    assert world.document is None
    assert "ConfigMap a/b shows that a mesh exists" in replica.unready()
    assert world.start(new_root=True).unready() is None


def test_material_is_adopted_only_if_it_matches_what_is_published(world):
    ours, theirs = world.intermediate("ours"), world.ca("theirs")
    for published, problem in (([theirs.certificate], "does not hold"), ([ours.path[-1], theirs.certificate], "also")):
        world.published = {"ConfigMap a/b": pem(*published)}
        assert problem in world.start(at=0, left_by_istiod=[Mount(), Mount(ours.files())]).unready()
        assert world.document is None
    world.published = {"ConfigMap a/b": pem(ours.path[-1])}
    world.sync()
    assert world.shape()[0] == ours.certificate
    assert world.state.newest.held


@pytest.mark.parametrize("source", ["cacerts", "left_by_istiod"])
def test_incomplete_files_never_lead_to_a_new_root(world, source):
    mount = Mount(world.intermediate("A").files())
    del mount.files["cert-chain.pem"]
    replica = world.start(**{source: mount if source == "cacerts" else [mount]})
    assert world.document is None
    assert "cert-chain.pem not found" in replica.unready()


def test_an_empty_cacerts_never_leads_to_a_new_root(world):
    assert "has no CA files" in world.start(cacerts=Mount()).unready()
    assert world.document is None


def test_a_deleted_state_is_written_back_with_its_epochs_held(world):
    world.start()
    world.rotate()
    world.sync()
    before, world.document = world.state, None
    world.sync()
    assert (world.state.id, world.state.rotation.keys) == (before.id, before.rotation.keys)
    assert world.state.generation > before.generation
    assert [epoch.held for epoch in world.state.rotation.epochs] == [True, True]


def test_an_older_copy_put_back_does_not_lose_the_new_key(world):
    world.start()
    older = world.state
    new = world.rotate()
    world.sync()
    world.state = older
    world.sync()
    assert world.shape()[0] == new


def test_a_stale_replica_cannot_undo_an_emergency_by_writing_back(world):
    fresh, stale = world.start(), world.start()
    world.state = replace(world.state, generation=10)
    world.sync()
    new = world.rotate(emergency=True)
    world.sync(fresh)
    world.document = None
    world.sync(stale)
    world.state = replace(world.state, generation=1000)
    world.sync(fresh, stale)
    assert world.shape() == (new, False, {new})
    assert world.issue(stale).bundle == (new,)


def test_another_state_in_its_place_is_neither_used_nor_overwritten(world):
    replica = world.start()
    ours = world.state.target.authority.root
    world.document = None
    world.start()
    theirs = world.document
    world.sync(replica)
    assert (world.document, world.issue(replica).bundle) == (theirs, (ours,))
    assert "another trust state" in replica.problem


def test_a_damaged_state_is_never_overwritten(world):
    running = world.start()
    damaged = world.document = world.document[:-100]
    starting = world.start(new_root=True)
    world.wait(HOUR)
    assert world.document == damaged
    assert "is not a whole trust state" in starting.unready()
    assert "is not a whole trust state" in running.unready()


def test_a_stale_write_back_or_a_restore_does_not_undo_a_rotation_that_a_replica_knows(world):
    fresh, stale = world.start(), world.start()
    backup = world.state
    new = world.rotate()
    world.sync(fresh)
    world.now, world.document = world.now + 6 * MINUTE, None
    world.sync(stale, stale, fresh, stale)
    assert world.shape()[0] == new
    world.state = restored_state(backup, {}, Restore(world.now))
    world.sync()
    assert world.shape()[0] == new


def test_a_restored_state_is_held_and_outranks_every_generation_since(world):
    world.start()
    restored = restored_state(world.state, {}, Restore(world.now))
    assert restored.newest.held
    assert restored.generation > world.state.generation + 10**9


@pytest.mark.parametrize("slow", [False, True])
def test_a_backup_from_a_rotation_that_has_since_ended_does_not_bring_the_old_root_back(world, slow):
    world.start(cacerts=Mount(world.intermediate("A").files()) if slow else None)
    new = world.rotate()
    world.sync()
    world.now += 200 * DAY
    world.state = restored_state(world.state, {"mesh": pem(new)}, Restore(world.now))
    world.start(at=0)
    assert (world.shape(), len(world.state.rotation.keys)) == ((new, False, {new}), 1)


def test_a_setting_that_was_empty_is_noted_in_words(world):
    world.start()
    changed = with_policy(world.state, replace(world.policy, upstream="vault:pki", server_names=("a", "b")), world.now)
    assert changed.journal.timeline[-1].text.endswith(
        "server names from none to a and b, upstream from none to vault:pki"
    )


def test_settings_that_a_stray_replica_stored_are_noted_and_put_back(make_world, tmp_path):
    world = make_world(hold=True)
    (tmp_path / "extra.pem").write_bytes(pem(world.ca("partner").certificate))
    replica = world.start(extra_roots=tmp_path / "extra.pem")
    ours, before = world.policy, world.shape()
    world.policy = replace(ours, hold=False)
    world.start()
    assert "A replica changed the settings: hold from on to off" in [
        event.text for event in world.state.journal.timeline
    ]
    for _ in range(5):
        world.sync(replica)
        assert not world.state.policy.hold, "this could be a rollout"
        world.now += MINUTE
    world.sync(replica)
    assert (world.state.policy, world.shape(), len(world.state.rotation.epochs)) == (ours, before, 1)


def test_a_signer_whose_key_a_replica_cannot_use_never_takes_over(world):
    world.start()
    old = world.shape()[0]
    world.rotate(
        world.intermediate("B"), **{"ca-key.pem": b"pkcs11:token=a;object=b?module-path=/none&pin-source=/none"}
    )
    world.sync()
    assert (world.shape()[0], world.issue().leaf.issuer) == (old, old.subject)


def test_status_warns_when_no_replica_keeps_the_horizon_up(world):
    world.start()
    assert warnings(world.state, START + 10 * MINUTE) == []
    assert "no replica has written the state" in warnings(world.state, START + 11 * MINUTE)[0]


def test_a_write_whose_reply_is_lost_is_found_on_the_next_pass(world):
    replica = world.start()
    new = world.rotate()
    world.links[0].fault = "replies lost"
    world.sync()
    cross = world.state.newest.config.cross
    world.sync()
    assert (world.issue().chain, world.issue().leaf.issuer) == ((cross,), new.subject)
    assert replica.unready() is None


def test_a_failing_key_stops_the_plan_but_not_the_horizon(world, monkeypatch):
    def broken(*_):
        raise CitadelError("the token is gone")

    world.start()
    world.rotate()
    monkeypatch.setattr("citadel.ca.signer._open", broken)
    world.wait(HOUR)
    assert (len(world.state.rotation.epochs), world.issue().end) == (1, world.now + DAY)


@pytest.mark.slow
def test_of_an_unforeseen_error_only_the_type_is_stored(world, monkeypatch):
    def leak(state, now):
        raise ValueError(state.signing_key)

    world.start()
    monkeypatch.setattr("citadel.trust.step.with_answer_taken", leak)
    world.sync()
    assert world.state.journal.planning_problem == "unexpected ValueError"


def test_writes_that_keep_conflicting_are_reported_and_tried_again(world, monkeypatch):
    async def overtaken(state, version):
        raise Conflict("conflict")

    replica = world.start()
    with monkeypatch.context() as patch:
        patch.setattr(world.links[0], "write", overtaken)
        world.wait(HOUR)
    assert "keeps changing under other writers" in replica.problem
    world.sync()
    assert (replica.problem, world.state.newest.horizon > world.now + DAY) == ("", True)
