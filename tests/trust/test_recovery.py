"""Copies of the state that have diverged, strays, and keys that move or are lost."""

import os
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from citadel.ca import signer as signing
from citadel.errors import Unavailable
from citadel.report import status
from citadel.trust.denials import denial_key, with_denial, without_denial
from citadel.trust.recovery import rank, recovered_state, restored_state
from citadel.trust.state import MAX_TIMELINE, Denial, Restore
from tests.testbed.authorities import pem
from tests.trust.world import DAY, HOUR, MINUTE, Mount

UNREACHABLE = b"pkcs11:token=a;object=b?module-path=/none&pin-source=/none"


def deny(world, node):
    world.change(lambda state, now: with_denial(state, Denial("node", node, "stolen", now), now))


def lift(world, node):
    world.change(lambda state, now: without_denial(state, denial_key("node", node), now))


def denied(world):
    return {denial.value for denial in world.state.access.denials}


def warnings(world):
    return " ".join(status.warnings(world.state, world.now))


@pytest.fixture
def lost_keys(monkeypatch):
    """The certificates whose keys are in an HSM that does not answer."""
    lost, open_key = set(), signing._open

    def open_unless_lost(reference, certificate):
        if certificate in lost:
            raise Unavailable("token_unavailable", "the HSM is gone")
        return open_key(reference, certificate)

    monkeypatch.setattr(signing, "_open", open_unless_lost)
    return lost


def test_a_write_back_keeps_a_denial_that_only_the_stored_copy_has(world):
    world.start()
    older = world.state
    deny(world, "known to the replica")
    world.wait(HOUR)
    world.state = older
    deny(world, "known to the store")
    world.sync()
    assert denied(world) == {"known to the replica", "known to the store"}
    assert "are kept: node known to the store" in world.state.journal.timeline[-1].text


def test_a_denial_survives_the_write_back_of_a_replica_that_never_saw_it(world):
    fresh, stale = world.start(), world.start()
    deny(world, "a")
    world.sync(fresh)
    world.now, world.document = world.now + 6 * MINUTE, None
    world.sync(stale, fresh, stale)
    assert denied(world) == {"a"}
    assert stale.snapshot.state.access.denials == world.state.access.denials


@pytest.mark.parametrize("older_copy_returns", [False, True])
def test_a_denial_that_was_lifted_stays_lifted(world, older_copy_returns):
    world.start()
    deny(world, "a")
    world.sync()
    older = world.state
    lift(world, "a")
    world.wait(HOUR)
    if older_copy_returns:
        world.state = older
    world.sync()
    assert denied(world) == set()


def test_a_replica_that_was_away_for_long_brings_no_denial_back(world):
    world.start()
    deny(world, "a")
    world.sync()
    world.now += MINUTE
    lift(world, "a")
    for number in range(MAX_TIMELINE):
        deny(world, f"other {number}")
    world.sync()
    assert "a" not in denied(world)


def test_a_stray_with_another_trust_domain_writes_nothing_and_signs_nothing(world):
    world.start()
    stored, world.policy = world.document, replace(world.policy, trust_domain="typo.example", hold=True)
    stray = world.start()
    world.now += 6 * MINUTE
    world.sync(stray)
    assert world.document == stored
    assert "also give --trust-domain-aliases cluster.local" in stray.unready()
    with pytest.raises(Unavailable):
        world.issue(stray)


def test_a_change_of_trust_domain_with_an_alias_takes_effect_and_can_be_rolled_back(world):
    old, first = world.start(), world.policy
    world.policy = replace(first, trust_domain="new.example", aliases=("cluster.local",))
    new = world.start()
    world.sync()
    assert (world.state.policy.trust_domain, old.unready(), new.unready()) == ("new.example", None, None)
    world.policy = first
    assert (world.start(at=1).unready(), world.state.policy) == (None, first)


def test_a_retired_root_that_comes_back_as_an_extra_root_is_reported(world, tmp_path):
    path, partner = tmp_path / "extra.pem", world.ca("partner").certificate
    path.write_bytes(pem(partner))
    world.start(extra_roots=path)
    old = world.shape()[0]
    path.write_bytes(pem(partner, old))
    world.settle()
    assert warnings(world) == ""
    with capture_logs() as lines:
        world.rotate()
        for _ in range(3):
            world.wait(DAY)
    assert (len(world.state.rotation.epochs), old in world.shape()[2]) == (1, True)
    assert "is a former root of this CA" in warnings(world)
    assert ["former root" in line["problem"] for line in lines if line["log_level"] == "warning"] == [True]
    path.write_bytes(pem(partner))
    world.settle()
    assert warnings(world) == ""


@pytest.mark.parametrize("at_start", [False, True])
def test_an_empty_file_of_extra_roots_is_a_warning_until_it_is_filled(world, tmp_path, at_start):
    path, roots = tmp_path / "extra.pem", pem(world.ca("partner").certificate)
    path.write_bytes(roots)
    world.start(extra_roots=path)
    path.write_bytes(b"\n")
    with capture_logs() as lines:
        world.start(at=0, extra_roots=path) if at_start else world.settle()
    assert "--extra-roots is empty" in warnings(world)
    logged = str([line for line in lines if line["log_level"] == "warning"])
    assert "is empty" in logged
    assert "CN=partner" in logged
    path.write_bytes(roots)
    world.settle()
    assert warnings(world) == ""


@pytest.mark.parametrize("renewed", [False, True])
def test_a_key_keeps_its_old_place_until_a_replica_has_signed_from_the_new_one(world, monkeypatch, renewed):
    root = world.ca("root")
    signer = world.ca("signer", root)
    world.start(cacerts=Mount(signer.files()))
    keys, same_key = world.state.rotation.keys, world.ca("signer", root, key=signer.key) if renewed else signer
    with monkeypatch.context() as patch:
        world.rotate(same_key, **{"ca-key.pem": UNREACHABLE})
        world.wait(2 * DAY)
        assert (world.state.rotation.keys, world.issue().end) == (keys, world.now + DAY)
        assert "its old one stays in use" in warnings(world)
        patch.setattr(signing, "_open", lambda reference, certificate: signer.key)
        world.sync()
    assert (list(world.state.rotation.keys.values()), "new place" in warnings(world)) == ([UNREACHABLE.decode()], False)


def test_with_the_signing_root_lost_a_rotation_says_that_only_an_emergency_is_left(world, lost_keys):
    world.start()
    lost_keys.add(world.shape()[0])
    world.rotate()
    world.sync()
    (blocker,) = status.blockers(world.state, world.now)
    assert "only `citadel root rotate --emergency` is left" in blocker.text
    lost_keys.clear()
    world.sync()
    assert (world.shape()[1], warnings(world)) == (True, "")


def test_with_an_earlier_root_lost_a_rotation_takes_the_path_that_needs_no_old_key(world, lost_keys):
    world.start()
    holders, first = [world.issue()], world.shape()[0]
    world.rotate()
    world.sync()
    lost_keys.add(first)
    third = world.rotate()
    for _ in range(8):
        world.wait(8 * HOUR)
        holders = [each for each in (*holders, world.issue()) if each.end > world.now]
        assert all(holders[-1].gets_on_with(other, world.now) for other in holders)
    assert (world.shape(), len(world.state.rotation.keys)) == ((third, False, {third}), 1)


def test_the_old_key_is_not_dropped_while_the_new_one_cannot_sign(world, lost_keys):
    root = world.ca("root")
    world.start(cacerts=Mount(world.ca("first", root).files()))
    world.change(lambda state, _: state.with_epoch(replace(state.newest, held=False)))
    second = world.ca("second", root)
    world.rotate(second)
    world.sync()
    lost_keys.add(second.certificate)
    world.wait(2 * DAY)
    assert (len(world.state.rotation.keys), "the HSM is gone" in warnings(world)) == (2, True)


def test_status_gives_the_date_on_which_a_cross_certificate_that_cannot_be_renewed_stops_signing(world, lost_keys):
    world.start()
    world.issue(ttl=30 * DAY)
    old = world.shape()[0]
    world.rotate()
    world.sync()
    lost_keys.add(old)
    world.wait(DAY)
    assert "signing stops" not in warnings(world)
    world.wait(DAY)
    assert "signing stops at 2030-01-03T23:50:00Z" in warnings(world)


def test_a_file_of_extra_roots_that_hangs_does_not_keep_a_denial_from_the_replica(world, tmp_path, monkeypatch):
    monkeypatch.setattr("citadel.replica.inputs._READ_SECONDS", 0.05)
    path = tmp_path / "extra.pem"
    path.write_bytes(pem(world.ca("partner").certificate))
    replica = world.start(extra_roots=path)
    path.unlink()
    os.mkfifo(path)
    with path.open("r+b", buffering=0):  # a writer that sends nothing
        world.sync()
        deny(world, "a")
        world.sync()
        assert (len(replica.snapshot.state.access.denials), len(world.state.inputs.extra_roots)) == (1, 1)
    world.settle()


def test_a_restore_stays_marked_so_that_one_time_tokens_from_before_it_stay_ended(world):
    world.start()
    backup = world.state
    world.wait(HOUR)
    cut_off, restored = world.state, restored_state(backup, {}, Restore(world.now))
    # A replica that was cut off has a later copy than the backup, yet may have missed a spend.
    assert rank(cut_off) > rank(restored)
    assert recovered_state(cut_off, restored, world.now).access.restored == restored.access.restored > 0
